"""Signs, orders and orientations of factors all count, though the chains saw one of each."""

from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pmdecide as dec
from pmdecide.model.audit.audited import audit
from pmdecide.model.symmetry.folding import fitted
from tests.evidence.common import as_draws, assert_right, build, evidence, folds_about

N = pm.Normal
NOISE = 0.7
SHAPE = 4, 1000
slow = pytest.mark.slow


def table(columns):
    return np.random.default_rng(1).normal(size=(20, columns)) @ (np.eye(columns) * 1.6 + 0.3)


@cache
def by_quadrature(size, prior, triangular=False):
    """The evidence of square loadings, and draws of them and of the scores in all modes.

    The loadings are a triangle with a positive diagonal, times signs or an orthogonal matrix. The
    likelihood sees only the triangle, and the Jacobian is that of the QR decomposition.
    """
    y, rng, lower = table(size), np.random.default_rng(0), np.tri(size, dtype=bool)
    near = stats.t(8, np.linalg.cholesky(y.T @ y / len(y) - NOISE**2 * np.eye(size))[lower], 0.4)
    values = near.ppf(stats.qmc.Sobol(lower.sum(), seed=0).random_base2(10 + 3 * size))
    w = np.zeros((len(values), size, size))
    w[:, lower] = values
    cov, diagonal = w @ w.mT + NOISE**2 * np.eye(size), w.diagonal(axis1=1, axis2=2)
    misfit = len(y) * np.linalg.slogdet(2 * np.pi * cov)[1] + (np.linalg.inv(cov) * (y.T @ y)).sum(
        (1, 2)
    )
    weight = np.where(diagonal.min(axis=1) > 0, -misfit / 2 - near.logpdf(values).sum(1), -np.inf)
    if triangular:
        w, weight = w * rng.choice([-1, 1], (len(w), 1, size)), weight + size * np.log(2)
    else:
        spheres = {2: 2 * 2 * np.pi, 3: 2 * 2 * np.pi * 4 * np.pi}[size]
        weight += np.log(spheres) + np.log(abs(diagonal)) @ np.arange(size)[::-1]
        w = w @ np.matmul(*np.linalg.svd(rng.normal(size=w.shape))[::2])
    weight += PRIORS[prior][1].logpdf(w)[:, lower | (not triangular)].sum(axis=1)
    w = rng.choice(w, SHAPE, p=special.softmax(weight))
    cov = np.linalg.inv(w.mT @ w / NOISE**2 + np.eye(size))
    z = y @ w @ cov / NOISE**2 + rng.normal(size=(*SHAPE, *y.shape)) @ np.linalg.cholesky(cov).mT
    return special.logsumexp(weight) - np.log(len(weight)), w, z


PRIORS = {
    "normal": (lambda shape: N("w", shape=shape), stats.norm()),
    "shifted": (lambda shape: N("w", 0.3, shape=shape), stats.norm(0.3)),
    "logistic": (lambda shape: pm.Logistic("w", 0, 0.5, shape=shape), stats.logistic(0, 0.5)),
}


def observe(w, size, scores):
    y = table(size)
    if scores:
        N("y", N("z", shape=y.shape) @ w.T, NOISE, observed=y)
    else:
        pm.MvNormal("y", np.zeros(size), w @ w.T + NOISE**2 * np.eye(size), observed=y)


@pytest.mark.parametrize(
    ("prior", "scores"),
    [
        ("normal", True),
        pytest.param("normal", False, marks=slow),
        pytest.param("shifted", True, marks=slow),
    ],
)
def test_triangular_loadings_with_free_signs(prior, scores):
    exact, w, z = by_quadrature(2, prior, triangular=True)
    signs, lower = np.sign(w[..., [0, 1], [0, 1]])[..., None, :], np.tril_indices(2)
    if prior == "shifted":
        w, z, signs = *(x[(signs > 0).all(axis=(2, 3))][None] for x in (w, z)), 1
    with pm.Model() as model:
        observe(pt.zeros((2, 2))[lower].set(PRIORS[prior][0](3)), 2, scores)
    result = evidence(model, as_draws(w=(w * signs)[..., *lower], z=z * signs))
    assert_right(result, exact, 1e-3 if prior == "normal" else 0.01)
    assert "2^2 choices" in repr(result)


@pytest.mark.parametrize(
    ("size", "prior", "scores", "note"),
    [
        (2, "normal", True, "rotated"),
        pytest.param(2, "normal", False, "rotated", marks=slow),
        pytest.param(3, "normal", True, "rotated", marks=slow),
        pytest.param(2, "logistic", True, "2^2 choices", marks=slow),
        pytest.param(2, "shifted", True, "2^2 choices", marks=slow),
    ],
)
def test_free_loadings(size, prior, scores, note):
    """Chains can turn the factors, but can't reflect them."""
    exact, w, z = by_quadrature(size, prior)
    w, z = (x[np.linalg.det(w) > 0][None] for x in (w, z))
    model = build(lambda: observe(PRIORS[prior][0]((size, size)), size, scores))
    result = evidence(model, as_draws(w=w, z=z))
    assert_right(result, exact, 2e-3 if prior == "normal" else 0.01)
    assert note in repr(result)


def test_one_orientation_has_the_right_gradient_and_draws():
    (_, w, z), rng = by_quadrature(2, "normal"), np.random.default_rng(0)
    audited = audit(build(lambda: observe(N("w", shape=(2, 2)), 2, True)))
    fit = fitted(audited, audited.unconstrain({"w": w[0], "z": z[0]}))
    points, step = fit.points[:5], 1e-6 * rng.normal(size=audited.layout.size)
    change = fit.target.log_density(points + step) - fit.target.log_density(points - step)
    np.testing.assert_allclose(fit.target.value_and_gradient(points)[1] @ step, change / 2, 1e-5)
    restored = audited.constrain(fit.restored(fit.points, rng))["w"]
    np.testing.assert_allclose(restored @ restored.mT, w[0] @ w[0].mT, atol=1e-9)
    assert (np.linalg.det(restored) > 0).mean() == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("mean", [0, pytest.param(0.4, marks=slow)])
def test_products_each_have_a_sign(mean):
    y, b, rng = np.array([3.0, -4, 5]), np.linspace(-8, 8, 16_001), np.random.default_rng(0)
    density = stats.norm.pdf(y[:, None], 0, np.hypot(b, 0.5)) * stats.norm.pdf(b, mean)
    drawn = np.dstack([rng.choice(b, SHAPE, p=p / p.sum()) for p in density * (b > 0)])
    precision = 1 + (drawn / 0.5) ** 2
    a = rng.normal(drawn * y / 0.25 / precision, precision**-0.5)
    model = build(lambda: N("y", N("a", shape=3) * N("b", mean, shape=3), 0.5, observed=y))
    assert_right(evidence(model, as_draws(a=a, b=drawn)), np.log(np.trapezoid(density, b)).sum())


@pytest.mark.parametrize("side", [1, pytest.param(-1, marks=slow)], ids=["major", "minor"])
def test_a_sign_that_a_weak_positive_loading_barely_fixes(side):
    y, rng = np.random.default_rng(0).normal(size=(30, 2)) * [1, 3], np.random.default_rng(0)
    y[:, 0] += (0.03 - y[:, 0] @ y[:, 1] / (y[:, 1] @ y[:, 1])) * y[:, 1]
    axes = np.arange(0.001, 1.5, 0.002), np.arange(-5.995, 6, 0.01)
    w = np.stack(np.meshgrid(*axes), axis=2).reshape(-1, 2)
    size = 1 + (w**2).sum(axis=1)
    fit = np.einsum("pi,ij,pj->p", w, y.T @ y, w) / size / 2 - len(y) / 2 * np.log(size)
    weight = fit + stats.norm.logpdf(y).sum() + stats.norm.logpdf(w, 0, 2).sum(axis=1) + np.log(2)
    is_seen = np.sign(w[:, 1]) == side
    drawn = rng.choice(w[is_seen], SHAPE, p=special.softmax(weight[is_seen]))
    drawn += rng.uniform(-0.5, 0.5, drawn.shape) * [0.002, 0.01]
    with pm.Model() as model:
        loadings = pt.stack([pm.HalfNormal("a", 2), N("b", 0, 2)])
        pm.MvNormal("y", np.zeros(2), pt.outer(loadings, loadings) + np.eye(2), observed=y)
    exact = special.logsumexp(weight) + np.log(0.002 * 0.01)
    assert special.softmax(weight)[is_seen].sum() < 0.95
    assert_right(evidence(model, as_draws(a=drawn[..., 0], b=drawn[..., 1])), exact)


X = np.random.default_rng(0).normal(size=(40, 2))
W = np.array([[1.0, 0.8], [1.5, -1], [-2, 0.5]])


def hidden_units():
    mode = {"w": W.T, "b": [0.5, -1, 1], "v": [2, 1, -1.5], "c": 1}
    w, b, v, c = (N(name, shape=np.shape(value)) for name, value in mode.items())
    y = np.tanh(X @ W.T + mode["b"]) @ mode["v"] + 1
    N("y", pt.tanh(X @ w + b) @ v + c, 0.1, observed=y)
    return mode, 6 * 2**3


def rectified_units():
    w, v, y = N("w", shape=(2, 3)), N("v", shape=3), np.maximum(X @ W.T, 0) @ [2, 1, -1.5]
    N("y", pt.maximum(X @ w, 0) @ v, 0.1, observed=y)
    return {"w": W.T, "v": [2, 1, -1.5]}, 6


def two_layers():
    mode = {"u": W.T, "w": W, "v": [2, -1]}
    u, w, v = (N(name, shape=np.shape(value)) for name, value in mode.items())
    y = np.tanh(np.tanh(X @ W.T) @ W) @ mode["v"]
    N("y", pt.tanh(pt.tanh(X @ u) @ w) @ v, 0.05, observed=y)
    return mode, 6 * 2**3 * 2 * 2**2


def a_scale_for_each_factor():
    w, z, scale = N("w", shape=(3, 2)), N("z", shape=(40, 2)), N("log_scale", shape=2)
    N("y", z @ (w * pt.exp(scale)).T, 0.1, observed=X @ (W * np.exp([0.3, -0.2])).T)
    return {"w": W, "z": X, "log_scale": [0.3, -0.2]}, 2 * 2**2


def correlated_factors():
    rho, first, second = pm.Uniform("rho", -1, 1), N("first", shape=3), N("second", shape=2)
    z = pm.MvNormal("z", np.zeros(2), pt.eye(2) + rho * (1 - pt.eye(2)), shape=(40, 2))
    N("y", z[:, :1] * first + N("c"), 0.1, observed=X[:, :1] * W[:, 0] + 1)
    N("x", z[:, 1:] * second, 0.1, observed=X[:, 1:] * W[0])
    return {"rho": 0.3, "first": W[:, 0], "second": W[0], "z": X, "c": 1}, 2**2


def item_response():
    mean = N("mean")
    odds = N("a", mean, 1, shape=3) * N("ability", shape=(40, 1)) - N("b", shape=3)
    counts = np.round(50 * special.expit(X[:, :1] * W[:, 0] - W[:, 1]))
    pm.Binomial("y", 50, logit_p=odds, observed=counts)
    return {"mean": 0.4, "a": W[:, 0], "ability": X[:, :1], "b": W[:, 1]}, 2


def scales_with_signs():
    N("y", N("mu"), abs(N("s", shape=2)), observed=X)
    return {"mu": 0.1, "s": [1, -1.1]}, 2**2


def one_direction():
    w = N("w", shape=2)
    N("y", N("b") * (X @ w) / pt.sqrt((w**2).sum()), 0.1, observed=X @ [1.2, 1.6])
    return {"w": [0.6, 0.8], "b": 2}, 2


def anchored_factor():
    w = pt.concatenate([pm.HalfNormal("anchor", shape=1), N("w", shape=2)])
    N("y", N("z", shape=(40, 1)) * w, 0.1, observed=X[:, :1] * W[:, 0])
    return {"anchor": [1], "w": W[1:, 0], "z": X[:, :1]}, 1


@pytest.mark.parametrize(
    "builder",
    [
        hidden_units,
        scales_with_signs,
        *(
            pytest.param(each, marks=slow)
            for each in (
                rectified_units,
                two_layers,
                a_scale_for_each_factor,
                correlated_factors,
                item_response,
                one_direction,
                anchored_factor,
            )
        ),
    ],
)
def test_every_equal_mode_is_counted_once(builder):
    with pm.Model() as model:
        mode, count = builder()
    audited, fit = folds_about(model, mode)
    gain = fit.target.log_density(fit.points) - audited.target.log_density(fit.points)
    np.testing.assert_allclose(gain, np.log(count), atol=1e-9)
    # Draws from all the modes come back to one.
    scattered = fitted(audited, fit.restored(fit.points, np.random.default_rng(0)))
    assert scattered.points.std(axis=0).max() < 0.02


@pytest.mark.parametrize(("size", "mean"), [(70, 0), (11, 0.2)], ids=["equal", "unequal"])
@slow
def test_too_many_signs_are_refused(size, mean):
    y = np.linspace(4, 9, size)
    model = build(lambda: N("y", N("x", mean, 3, shape=size) ** 2, 0.1, observed=y))
    with pytest.raises(dec.ModelError, match=r"signs (of|in) 'x'.*HalfNormal"):
        folds_about(model, {"x": np.sqrt(y)})
