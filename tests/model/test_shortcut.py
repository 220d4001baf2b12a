"""The shortcut of a large graph, against the graph as PyMC wrote it."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pmdecide.model.density import Density
from pmdecide.model.graph import arrays, interpreter, shortcut
from pmdecide.model.graph.function import BatchedFunction
from pmdecide.model.resolve import pymc_model
from pmdecide.model.space import Space
from tests.models import gallery

ROWS = 301
RNG = np.random.default_rng(0)
X, GROUP = RNG.normal(size=(ROWS, 2)), RNG.integers(5, size=ROWS)
REALS, COUNTS = RNG.normal(size=ROWS), RNG.binomial(5, 0.3, ROWS)

LIKELIHOODS = {
    "normal": lambda eta, s: pm.Normal("y", eta, s, observed=REALS),
    "scale that can be negative": lambda eta, s: pm.Normal("y", eta, s - 0.5, observed=REALS),
    "varying scale": lambda eta, s: pm.Normal("y", s, pt.exp(eta), observed=REALS),
    "student": lambda eta, s: pm.StudentT("y", nu=1 + s, mu=eta, sigma=s, observed=REALS),
    "laplace": lambda eta, s: pm.Laplace("y", eta, s, observed=REALS),
    "bernoulli": lambda eta, s: pm.Bernoulli("y", logit_p=eta, observed=COUNTS > 1),
    "probit": lambda eta, s: pm.Bernoulli("y", pm.math.invprobit(eta), observed=COUNTS > 1),
    "binomial": lambda eta, s: pm.Binomial("y", 5, logit_p=eta, observed=COUNTS),
    "poisson": lambda eta, s: pm.Poisson("y", pt.exp(eta), observed=pm.Data("n", COUNTS)),
    "clipped rate": lambda eta, s: pm.Poisson("y", pt.maximum(eta + 3, 0), observed=COUNTS),
    "overdispersed": lambda eta, s: pm.NegativeBinomial(
        "y", mu=pt.exp(eta), alpha=s, observed=COUNTS
    ),
    "zero-inflated": lambda eta, s: pm.ZeroInflatedPoisson(
        "y", 1 / (1 + s), pt.exp(eta), observed=COUNTS
    ),
    "gamma": lambda eta, s: pm.Gamma("y", s, s / pt.exp(eta), observed=np.exp(REALS)),
    "censored": lambda eta, s: pm.Censored(
        "y", pm.Normal.dist(eta, s), -1, 1, observed=REALS.clip(-1, 1)
    ),
    "item response": lambda eta, s: pm.Bernoulli(
        "y", logit_p=(eta[:, None] - [0, 1]) * pt.stack([s, s**2]), observed=X > 0
    ),
    "matrix": lambda eta, s: pm.Normal("y", eta[:, None] * [1, 2], s * np.r_[1, 3], observed=X),
}


@pytest.mark.parametrize("likelihood", LIKELIHOODS.values(), ids=LIKELIHOODS)
def test_a_likelihood_is_the_same_at_ordinary_and_extreme_points(likelihood, monkeypatch):
    with pm.Model() as model:
        eta = pm.Normal("a") + pm.Normal("z", shape=5)[GROUP] + X @ pm.Normal("b", shape=2)
        likelihood(eta, pm.HalfNormal("s"))
    space = Space(model)
    points = np.random.default_rng(1).normal(size=(60, 9)) * np.repeat([0.3, 3, 400], 20)[:, None]
    points[-2, 0], points[-1, -1] = np.nan, -np.inf
    fast = Density(space)
    found, work = fast.value_and_gradient(points), fast.work
    alone = fast.log_density(points)
    monkeypatch.setattr(interpreter, "WORTH_A_SHORTCUT", np.inf)
    plain = Density(space)
    value, gradient = plain.value_and_gradient(points)
    assert work < plain.work
    np.testing.assert_allclose(found[0], value, rtol=1e-9)
    np.testing.assert_allclose(alone, value, rtol=1e-9)
    usable = np.isfinite(gradient).all(axis=1) & (np.abs(value) < 1e12)
    np.testing.assert_allclose(found[1][usable], gradient[usable], rtol=1e-7, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("name", gallery.NAMES)
def test_ordinary_models_are_the_same(name, monkeypatch):
    space = Space(pymc_model(gallery.case(name)[0]))
    points = space.start + np.random.default_rng(1).normal(0, 0.3, (20, space.layout.size))
    monkeypatch.setattr(shortcut, "LARGE", 2)
    found = []
    for least in (2, np.inf):
        monkeypatch.setattr(interpreter, "WORTH_A_SHORTCUT", least)
        found.append(np.column_stack(Density(space).value_and_gradient(points)))
    np.testing.assert_allclose(*found, rtol=1e-7, atol=1e-7)


OPERATIONS = [
    *(pt.add, pt.sub, pt.mul),
    lambda a, b: a / (1 + b**2),
    lambda a, b: -a,
    lambda a, b: a**2,
    lambda a, b: pt.softplus(a),
    lambda a, b: pt.sigmoid(-a) * b,
    lambda a, b: pt.log1p(a**2),
    lambda a, b: pt.gammaln(COUNTS + 1 + a**2),
    lambda a, b: pt.switch(COUNTS > 1, a, b),
    lambda a, b: pt.switch(COUNTS > 1, pt.softplus(a), -2 * pt.softplus(-a)),
    lambda a, b: pt.switch(b.sum() > 0, a, 0.0),
    lambda a, b: pt.switch(pt.eq(pt.floor(b), 1), -1.0, a),
    lambda a, b: a - b.mean(),
    lambda a, b: a * np.c_[[1.0, -2.0]],
    lambda a, b: a + np.c_[[1.0, -2.0]] * b.mean(),
]
STEPS = st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 5), st.integers(0, 5))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(STEPS, min_size=2, max_size=6))
def test_any_arithmetic_is_the_same(steps):
    inputs = [pt.dscalar(), pt.tensor(shape=(ROWS,))]
    made = [pt.constant(COUNTS), pt.constant(-2.0), *inputs]
    for operation, first, second in steps:
        made.append(operation(made[-1 - first % len(made)], made[-1 - second % len(made)]))
    outputs = [made[-1], made[-2].sum(), inputs[1] * made[-1].sum()]
    rng = np.random.default_rng(2)
    values = [rng.normal(size=6), rng.normal(size=(6, ROWS)) * np.c_[[0, 0.1, 0.1, 1, 1, 1]]]
    examples = [value[1] for value in values]
    found = BatchedFunction(inputs, outputs, examples)(*values)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "WORTH_A_SHORTCUT", np.inf)
        expected = BatchedFunction(inputs, outputs, examples)(*values)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e20, -0.999999])
def test_a_folded_sum_of_logs_keeps_its_digits(scale):
    values = scale * np.random.default_rng(0).random((77, 3))
    np.testing.assert_allclose(arrays.total_of_log1p(values), np.log1p(values).sum(0), rtol=1e-13)
