"""Whatever our interpreter makes of a model, the answer is PyTensor's."""

import cloudpickle
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.scalar as ps
import pytensor.sparse
import pytensor.tensor as pt
import pytest
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import wrap_py
from pytensor.graph import Op
from pytensor.tensor.math import Dot
from scipy import sparse, special, stats

import pmdecide as dec
from pmdecide.model.density import Density
from pmdecide.model.graph import elementwise, function, kernels
from pmdecide.model.graph.function import BatchedFunction
from pmdecide.model.space import Space
from tests.evidence.common import as_draws, assert_right, build, evidence

N, QUIET = pm.Normal, {"random_seed": 1, "progressbar": False}
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(12, 2)), RNG.normal(size=12)


def regression_draws(design, noise=1.0):
    """Exact draws and evidence for y ~ N(design @ b, noise) with b ~ N(0, 1)."""
    scaled = design / np.reshape(noise, (-1, 1))
    covariance = np.linalg.inv(scaled.T @ scaled + np.eye(design.shape[1]))
    mean = covariance @ scaled.T @ (Y / noise)
    b = np.random.default_rng(1).multivariate_normal(mean, covariance, (4, 250))
    marginal = design @ design.T + np.diag(np.ones(len(Y)) * noise**2)
    return as_draws(b=b), stats.multivariate_normal.logpdf(Y, cov=marginal)


def predicted(model, draws, name, **data):
    found = dec.decide(
        draws,
        utility=lambda d, a: d[name],
        actions=[0, 1],
        predict=dec.Predict(name, data=data),
        model=model,
        **QUIET,
    )
    return found.draws[name].values


def first_point_for_all(site):
    right = kernels._dot(site)
    return lambda a, b: right(a, np.broadcast_to(b[..., :1], b.shape))


def slightly_off(site):
    right = kernels._dot(site)
    return lambda a, b: right(a, b) * 1.0001


def wrong_away_from_the_start(site):
    right = kernels._dot(site)
    return lambda a, b: right(a, np.minimum(b, 0.8))


@pytest.mark.parametrize("planted", [first_point_for_all, slightly_off, wrong_away_from_the_start])
def test_a_wrong_kernel_changes_no_evidence(planted, monkeypatch, contradictions):
    monkeypatch.setitem(kernels.BUILDERS, Dot, planted)
    draws, exact = regression_draws(X / 4)
    assert_right(evidence(build(lambda: N("y", X / 4 @ N("b", shape=2), observed=Y)), draws), exact)
    assert contradictions
    contradictions.clear()


def test_a_kernel_that_is_wrong_for_one_action_changes_no_decision(monkeypatch, contradictions):
    monkeypatch.setitem(elementwise._BY_CLASS, ps.Clip, lambda x, low, high: np.maximum(x, low))
    model = build(lambda: pm.Deterministic("sold", pt.clip(pm.Data("stock", 1.0), 0, N("demand"))))
    demand = np.random.default_rng(1).uniform(20, 22, (2, 500))
    found = dec.decide(
        as_draws(demand=demand),
        utility=lambda d, stock: d["sold"] - stock / 2,
        actions=[1, 5, 10, 20, 40, 80],
        predict=dec.Predict("sold", data=lambda stock: {"stock": stock}),
        model=model,
        **QUIET,
    )
    assert (found.action, found.expected_utility) == (20, pytest.approx(10))
    assert contradictions
    contradictions.clear()


def test_a_wrong_kernel_on_a_long_array_is_not_confirmed_by_itself(monkeypatch, contradictions):
    monkeypatch.setitem(elementwise._BY_CLASS, ps.Softplus, lambda x: np.maximum(x, 0))
    x, data = pt.dscalar(), np.linspace(-3, 3, 100)
    (found,) = BatchedFunction([x], [pt.softplus(x * data)], [1.0])(np.array([1.0, 2.0]))
    np.testing.assert_allclose(found, np.logaddexp(0, np.outer([1, 2], data)))
    assert contradictions
    contradictions.clear()


@pytest.mark.usefixtures("interpreter_only")
def test_the_checks_survive_a_trip_to_another_process():
    density = Density(Space(build(lambda: pm.Dirichlet("w", np.ones(3), shape=(4, 3)))))
    points = RNG.normal(size=(600, 8))
    density.value_and_gradient(points[:1])
    travelled = cloudpickle.loads(cloudpickle.dumps(density))
    np.testing.assert_array_equal(
        travelled.value_and_gradient(points)[1], density.value_and_gradient(points)[1]
    )


def test_long_work_is_compiled(monkeypatch):
    x, k = pt.dscalar(), pt.lscalar()
    repeated = BatchedFunction([x, k], [pt.sin(x * pt.arange(k)).sum()], [1.0, 2])
    monkeypatch.setattr(function, "COMPILING_WORK", 0)
    monkeypatch.setattr(function, "stacked", lambda *_: pytest.fail("Python took over"))
    (found,) = repeated(np.ones(5), np.arange(1, 6))
    np.testing.assert_allclose(found, np.sin(np.arange(5)).cumsum())


class Buffered(Op):
    itypes, otypes, buffer = (pt.dscalar,), (pt.dvector,), np.empty(3)

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.multiply(inputs[0], [1, 2, 3], out=self.buffer)


class Split(Buffered):
    """It has the name of one of PyTensor's."""


class ThunkOnly(Buffered):
    def make_thunk(self, node, storage, computed, no_recycling, impl=None):
        def thunk():
            storage[node.outputs[0]][0] = storage[node.inputs[0]][0] * np.arange(1.0, 4)

        return thunk

    def perform(self, *_):
        raise NotImplementedError


class Halved(Dot):
    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0] @ inputs[1] / 2


def halved(x):
    return Halved()(x * np.ones((2, 2)), np.array([[1.0, 2, 3]] * 2)).max(axis=0)


@pytest.mark.parametrize(
    "multiples",
    [Buffered(), Split(), ThunkOnly(), halved],
)
@pytest.mark.usefixtures("interpreter_only")
def test_a_users_operation_runs_its_own_code(multiples):
    x = pt.dscalar()
    (found,) = BatchedFunction([x], [multiples(x)], [1.0])(Y)
    np.testing.assert_allclose(found, np.outer(Y, [1, 2, 3]))


def test_a_switch_point_written_with_repeat():
    counts = np.r_[8, 9, 7, 10, np.ones(6, int)]
    with pm.Model() as model:
        tau = pm.DiscreteUniform("tau", 1, 9)
        rates = pt.concatenate([pt.repeat(8.0, tau), pt.repeat(1.0, 10 - tau)])
        pm.Poisson("y", rates, observed=counts)
    each = stats.poisson.logpmf(counts, np.where(np.tri(9, 10), 8, 1)).sum(axis=1)
    assert_right(dec.marginal_likelihood(None, model=model), special.logsumexp(each) - np.log(9))


def test_a_random_number_of_draws():
    with pm.Model() as model:
        pm.Deterministic("total", pm.Gamma.dist(10, 1, size=pm.Poisson("claims", N("rate"))).sum())
    total = predicted(model, as_draws(rate=np.full((2, 2000), 5.0)), "total")
    assert total.mean() == pytest.approx(50, abs=4 * np.sqrt(550 / 4000))
    assert total.var() == pytest.approx(550, rel=0.1)


def test_a_named_variable_of_changing_length_is_refused():
    with pm.Model() as model:
        pm.Deterministic("weeks", pt.ones(pm.Poisson("count", N("rate"))))
    with pytest.raises(dec.ModelError, match=r"'weeks'.*has the shape"):
        predicted(model, as_draws(rate=np.full((2, 50), 5.0)), "weeks")


@pytest.mark.parametrize("index", [3, -4])
def test_an_index_out_of_range_is_refused(index):
    model = build(lambda: pm.Deterministic("mu", N("level", shape=3)[pm.Data("store", [0])]))
    draws = as_draws(level=RNG.normal(size=(2, 50, 3)))
    np.testing.assert_allclose(
        predicted(model, draws, "mu", store=[-1]),
        draws["level"][..., 2:].sum("level_dim_0", keepdims=True),
    )
    with pytest.raises(dec.ModelError, match=r"'store'.*IndexError"):
        predicted(model, draws, "mu", store=[index])


def test_a_state_that_is_no_index_is_refused():
    model = build(lambda: N("y", pt.arange(3.0)[pm.DiscreteUniform("k", 1, 3)], observed=1.0))
    with pytest.raises(dec.ModelError, match=r"'k'.*IndexError"):
        dec.marginal_likelihood(None, model=model)


@wrap_py(itypes=[pt.dscalar], otypes=[pt.dscalar])
def solver(x):
    if abs(x) > 3:
        raise RuntimeError("no convergence")
    return x


def test_a_black_box_may_fail_in_the_tails_of_a_fit_but_not_in_a_prediction():
    model = build(lambda: N("y", pm.Deterministic("solved", solver(N("mu"))), observed=Y))
    fit = dec.empirical_bayes("mu", model=model, **QUIET)
    assert float(fit.estimate["mu"]) == pytest.approx(Y.mean(), abs=1e-4)
    with pytest.raises(dec.ModelError, match=r"'mu'.*RuntimeError.*no convergence"):
        predicted(model, as_draws(mu=np.linspace(0, 4, 100).reshape(2, 50)), "solved")


def test_latent_values_may_pass_through_a_black_box():
    with pm.Model() as model:
        x = N("x", 0, pm.HalfNormal("s"), shape=2)
        N("y", solver(x[0]) + x[1], observed=Y - Y.mean() + 0.5)
    fit = dec.empirical_bayes("s", model=model, **QUIET)
    assert float(fit.estimate["s"]) == pytest.approx(np.sqrt((0.25 - 1 / 12) / 2), abs=0.01)


def naive_softplus(x):
    return pt.log(1 + pt.exp(x))


def in_a_loop(x):
    return pytensor.scan(naive_softplus, [x], return_updates=False)


def in_a_graph(x):
    inner = pt.dvector()
    return OpFromGraph([inner], [naive_softplus(inner)])(x)


@pytest.mark.parametrize("nested", [in_a_loop, in_a_graph])
@pytest.mark.usefixtures("interpreter_only")
def test_an_inner_graph_is_stabilised(nested):
    x, points = pt.tensor(shape=(2,)), np.array([[900.0, 1.0], [-1.0, 2000.0]])
    (found,) = BatchedFunction([x], [nested(x)], [points[0]])(points)
    np.testing.assert_allclose(found, np.logaddexp(0, points))


def test_a_loop_whose_gradient_is_nan():
    def step(x):
        return pt.log(pt.exp(x - [900, 901]).sum()) + 900 - np.log1p(np.exp(-1))

    with pm.Model() as model:
        N("y", X @ pytensor.scan(step, [N("b", shape=2)], return_updates=False), observed=Y)
    draws, exact = regression_draws(X)
    assert_right(evidence(model, draws), exact)


def test_a_marginal_gaussian_process():
    inputs, lengths = X[:6, :1], np.exp(np.linspace(-4, 4, 401))
    with pm.Model() as model:
        kernel = pm.gp.cov.ExpQuad(1, pm.LogNormal("length"))
        pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", inputs, Y[:6], sigma=1.0)
    covariances = np.exp(-0.5 * (inputs - inputs.T) ** 2 / lengths[:, None, None] ** 2) + np.eye(6)
    each = [stats.multivariate_normal.logpdf(Y[:6], cov=covariance) for covariance in covariances]
    exact = special.logsumexp(each + stats.norm.logpdf(np.log(lengths))) + np.log(0.02)
    assert_right(evidence(model), exact, known_to=1e-4)


def test_jax_does_not_clamp_an_index():
    x, k = pt.tensor(shape=(3,)), pt.lscalar()
    picked = BatchedFunction([x, k], [x[k]], [np.ones(3), 0], "jax")
    with pytest.raises(dec.ModelError, match="IndexError"):
        picked(np.ones((1, 3)), np.where(np.arange(500) == 77, 3, 1))


def test_a_gradient_that_fails_when_it_is_run_gives_way_to_differences():
    @wrap_py(itypes=[pt.dvector], otypes=[pt.dvector])
    def broken(gradient):
        raise ValueError("shapes do not match")

    class Copy(Op):
        itypes, otypes = (pt.dvector,), (pt.dvector,)

        def perform(self, node, inputs, outputs):
            outputs[0][0] = inputs[0].copy()

        def L_op(self, inputs, outputs, gradients):
            return [broken(gradients[0])]

    draws, exact = regression_draws(X)
    assert_right(
        evidence(build(lambda: N("y", X @ Copy()(N("b", shape=2)), observed=Y)), draws), exact
    )


def test_a_sparse_design():
    design = X * (np.abs(X) > 0.5)
    matrix = pytensor.sparse.as_sparse_variable(sparse.csr_matrix(design))
    draws, exact = regression_draws(design)
    model = build(lambda: N("y", pytensor.sparse.dot(matrix, N("b", shape=2)), observed=Y))
    assert_right(evidence(model, draws), exact)


@pytest.mark.usefixtures("interpreter_only")
def test_scalar_data_with_named_dimensions():
    with pm.Model(coords={"row": range(12)}) as model:
        z = pmd.Normal("z", 0, pmd.Data("width", 1.0, dims=()), dims="row")
        pmd.Normal("y", z, 0.5, observed=pmd.as_xtensor(Y, dims=("row",)))
    fit = dec.empirical_bayes("width", model=model, **QUIET)
    assert float(fit.estimate["width"]) == pytest.approx(np.sqrt(np.mean(Y**2) - 0.25), abs=1e-4)
    assert_right(evidence(model), stats.norm.logpdf(Y, 0, 1.25**0.5).sum())


@pytest.mark.parametrize("shape", [(12,), ()])
def test_an_array_that_is_edited_in_place_is_noticed(shape):
    noise, design = np.full(shape, 1.5), X.copy()
    model = build(lambda: N("y", design @ N("b", shape=2), noise, observed=Y))
    for array in (noise, design, noise):
        array.flat[0] += 2
        draws, exact = regression_draws(design, noise)
        assert_right(evidence(model, draws), exact)
