import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.link.c.op import COp

from pmdecide.errors import InputError
from pmdecide.model.density import WORTH_REWRITING, Density
from pmdecide.model.graph import arrays
from pmdecide.model.graph.function import BatchedFunction
from pmdecide.model.graph.interpreter import Interpreter
from pmdecide.model.graph.reference import Tolerance
from pmdecide.model.space import Space
from pmdecide.target import scouting
from tests.model import graphs

# A loop in the graph goes to the compiler, which takes longer than the rest together.
BUILDERS = [
    pytest.param(b, marks=pytest.mark.slow) if b is graphs.recursive_variance else b
    for b in graphs.BUILDERS
]


def scattered(space, count):
    rng = np.random.default_rng(1)
    points = space.start + 0.4 * rng.normal(size=(count, space.layout.size))
    for name in space.discrete_names:
        part = space.layout.slices[name]
        points[:, part] = rng.integers(2, size=points[:, part].shape)
    return points


def pymc_log_density(space, points):
    model = space.model
    mode = pytensor.compile.Mode("py", "fast_compile")
    with pytensor.config.change_flags(cxx=""):
        logp = model.compile_logp(mode=mode)
    arrays = space.layout.split(points)
    values = {rv.name: model.rvs_to_values[rv] for rv in model.free_RVs}
    return [
        logp({v.name: arrays[name][i, ...].astype(v.dtype) for name, v in values.items()})
        for i in range(len(points))
    ]


@pytest.mark.parametrize("builder", BUILDERS)
def test_batches_agree_with_pymc_point_by_point(builder):
    space = Space(graphs.build(builder))
    density = Density(space)
    points = scattered(space, 12)
    value, gradient = density.value_and_gradient(points)
    np.testing.assert_allclose(value, pymc_log_density(space, points), rtol=1e-7)

    step = 1e-6 * np.random.default_rng(2).normal(size=space.layout.size)
    for name in space.discrete_names:
        step[space.layout.slices[name]] = 0
    valid = points[np.isfinite(value)]
    change = (density.log_density(valid + step) - density.log_density(valid - step)) / 2
    np.testing.assert_allclose(gradient[np.isfinite(value)] @ step, change, rtol=1e-4)
    np.testing.assert_allclose(space.unconstrain(space.constrain(points)), points, atol=1e-9)


@pytest.mark.parametrize(
    "builder",
    [
        b if b is graphs.discrete_labels else pytest.param(b, marks=pytest.mark.slow)
        for b in graphs.BUILDERS
    ],
)
def test_a_shared_value_gives_what_its_repeats_give(builder):
    space = Space(graphs.build(builder))
    smooth = [x for name, x in space.inputs.items() if name not in space.discrete_names]
    total = sum(term.sum() for term in space.log_terms.values())
    arrays = list(space.layout.split(scattered(space, 3)).values())
    outputs = [total, *pt.grad(total, smooth)]
    function = BatchedFunction(list(space.inputs.values()), outputs, [a[0] for a in arrays])
    for varied in range(len(arrays)):
        shared = [a if i == varied else a[:1] for i, a in enumerate(arrays)]
        repeated = [np.broadcast_to(a, (3, *a.shape[1:])) for a in shared]
        for found, expected in zip(function(*shared), function(*repeated), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)


def test_an_invalid_point_spoils_only_itself():
    with pm.Model() as model:
        pm.Normal("y", 0, pm.Normal("scale"), observed=0.5)
    value = Density(Space(model)).log_density(np.array([[1.0], [-1.0], [2.0]]))
    assert np.isfinite(value).tolist() == [True, False, True]


def test_a_loop_in_a_starting_value_is_not_compiled(monkeypatch):
    with pm.Model() as model:
        pm.AR("x", [0.5], init_dist=pm.Normal.dist(1.0), shape=4)
    monkeypatch.setattr(COp, "make_c_thunk", lambda *_: pytest.fail("C code was compiled"))
    assert Space(model).start.shape == (1, 4)


def test_far_tails_stay_finite():
    with pm.Model() as model:
        pm.Beta("p", 0.05, 0.05)
        pm.Bernoulli("y", pm.math.sigmoid(pm.Normal("eta")), observed=[0, 1])
    value, gradient = Density(Space(model)).value_and_gradient(np.array([[60.0, 50], [-60, -50]]))
    assert value[0] == pytest.approx(value[1])
    np.testing.assert_allclose(gradient[:, 1], [-51, 51])


def test_data_can_be_a_coordinate_and_a_prior_can_be_left_out():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 9), pm.Data("noise", 2.0), observed=1.0)
    density = Density(Space(model, ["noise"]), without=["mu"])
    value, gradient = density.value_and_gradient(np.array([[0.0, 1.0]]))
    assert value[0] == pytest.approx(-0.5 - 0.5 * np.log(2 * np.pi))
    np.testing.assert_allclose(gradient, [[1.0, 0.0]], atol=1e-12)


def test_many_batches_on_threads_equal_one():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), pt.exp(pm.Normal("s")), observed=np.linspace(0, 1, 5000))
    density = Density(Space(model))
    points = scattered(density.space, 100)
    singly = [density.log_density(point[None])[0] for point in points]
    np.testing.assert_allclose(density.log_density(points), singly, rtol=1e-12)


@pytest.mark.parametrize("backend", ["jax", pytest.param("numba", marks=pytest.mark.slow)])
def test_compiled_backends_give_the_same_values(backend):
    space = Space(graphs.build(graphs.hierarchical_glm))
    points = scattered(space, 7)
    compiled = Density(space, backend=backend).value_and_gradient(points)
    for found, expected in zip(compiled, Density(space).value_and_gradient(points), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-9)


def test_a_compiled_backend_sizes_its_batches_by_the_data():
    x = pt.dscalar()
    function = BatchedFunction([x], [pt.sin(x * np.arange(5000.0)).sum()], [1.0], backend="jax")
    assert function.widest == 5000


def test_an_unknown_backend_is_named():
    with pytest.raises(InputError, match="'cuda' is unknown"):
        Density(Space(graphs.build(graphs.discrete_labels)), backend="cuda")


def test_the_work_on_a_shared_value_is_done_once_for_each_value(monkeypatch):
    scale, latent = pt.dscalar(), pt.tensor(shape=(40,))
    output = pt.linalg.cholesky(np.eye(40) + scale) @ latent
    function = BatchedFunction([scale, latent], [output], [1.0, np.zeros(40)])
    calls, cholesky = [], arrays.cholesky
    monkeypatch.setattr(arrays, "cholesky", lambda *a: calls.append(1) or cholesky(*a))
    given, values = np.ones(1), np.random.default_rng(0).normal(size=(20_000, 40))
    for value in (2.0, 2.0, 3.0):
        given[0] = value
        expected = values @ np.linalg.cholesky(np.eye(40) + value).T
        np.testing.assert_allclose(function(given, values)[0], expected, atol=1e-12)
    np.testing.assert_allclose(function(given, values[:1])[0], expected[:1], atol=1e-12)
    assert len(calls) == 2
    np.testing.assert_allclose(function(0 * given, values[:1])[0], values[:1], atol=1e-12)


@pytest.mark.parametrize("count", [5, 1000])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_running_totals_are_numpys_on_short_and_long_batches(axis, count):
    x, values = pt.tensor(shape=(3, 4)), np.random.default_rng(0).normal(size=(count, 3, 4))
    outputs = [pt.cumsum(x, axis), pt.cumprod(x, axis)]
    found = Interpreter([x], outputs, [values[0]], Tolerance())([values], count)
    for result, accumulate in zip(found, (np.cumsum, np.cumprod), strict=True):
        np.testing.assert_array_equal(result, [accumulate(each, axis) for each in values])


def test_a_long_batch_of_probes_gets_no_graph_of_its_own():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x"), observed=np.zeros(100))
    density = Density(Space(model))
    points = np.ones((2 * WORTH_REWRITING // density.work, 1))
    with scouting():
        np.testing.assert_allclose(density.value_and_gradient(points)[1], -101)
    assert "_stable_gradient" not in vars(density)


def test_a_search_recovers_a_lost_gradient_without_another_graph():
    with pm.Model() as model:
        pm.Potential("fit", -1 / (2 + pt.exp(pm.Normal("x"))))
    # At the second point the plain gradient divides one overflow by another.
    density, points = Density(Space(model)), np.array([[0.0], [800.0]])
    assert np.isnan(density._plain_gradient(points)[1][1])
    with scouting():
        np.testing.assert_allclose(density.value_and_gradient(points)[1], [[1 / 9], [-800]], 1e-5)
    assert "_stable_gradient" not in vars(density)
