"""The search for other modes leaves ordinary models alone, and costs them a few evaluations."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pmdecide.inference.sampler import sample
from pmdecide.model.audit.audited import audit
from pmdecide.model.symmetry.folding import fitted
from tests.evidence.common import build
from tests.models.gallery import G, W, X, Y

N = pm.Normal
COLUMNS = np.random.default_rng(0).normal(size=(12, len(Y)))


def many_scalars():
    line = sum(N(f"b{i}") * x for i, x in enumerate(COLUMNS))
    N("y", N("a") + line, pm.HalfNormal("s"), observed=(Y - Y.mean()) / Y.std())


def many_vectors():
    slopes = [N(f"m{i}") + N(f"z{i}", shape=12) * pm.HalfNormal(f"t{i}") for i in range(4)]
    N("y", sum(b[G] * x for b, x in zip(slopes, COLUMNS, strict=False)), observed=Y)


def dose_response():
    low, high, dose = N("low", 0, 5), N("high", 0, 5), 3 * abs(X)
    curve = low + (high - low) * dose / (dose + pm.LogNormal("half"))
    N("y", curve, pm.HalfNormal("s"), observed=1 + 3 * dose / (dose + 1) + 0.3 * W)


def item_response():
    odds = pm.LogNormal("a", 0, 0.5, shape=6) * (N("ability", shape=(20, 1)) - N("b", shape=6))
    pm.Bernoulli("y", logit_p=odds, observed=W.reshape(20, 6) + COLUMNS[0, :20, None] > 0)


def mediation():
    a = N("a")
    N("m", a * X, observed=W + X)
    N("y", a * N("b") * X, observed=Y)


def outliers():
    line, p = N("a") + N("b") * X, pm.Beta("p", 1, 9)
    parts = [N.dist(line, pm.HalfNormal("s")), N.dist(line, 10)]
    pm.Mixture("y", [1 - p, p], parts, observed=Y + 10 * (G == 0) * W)


def equal_groups():
    pm.Binomial("y", 100, pm.Beta("p", 1, 1, shape=2), observed=[30, 30])


def season():
    wave = pm.HalfNormal("a") * pt.sin(np.arange(120) / 8 + pm.Uniform("phase", -np.pi, np.pi))
    N("y", wave + N("c"), pm.HalfNormal("s"), observed=np.sin(np.arange(120) / 8) + 0.4 * W)


SLOW = many_vectors, dose_response, item_response, mediation, outliers, equal_groups, season


@pytest.mark.parametrize(
    "builder", [many_scalars, *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW)]
)
def test_the_search_is_short_and_finds_nothing(builder, monkeypatch):
    audited, counts = audit(build(builder)), []
    points = sample(audited.target, audited.start, np.random.default_rng(0), draws=400).points

    def counted(method):
        return lambda points: counts.append(len(points)) or method(points)

    for name in ("log_density", "value_and_gradient"):
        monkeypatch.setattr(audited.target, name, counted(getattr(audited.target, name)))
    assert not fitted(audited, points).folds
    assert 0 < sum(counts) <= (100 if builder in (equal_groups, season) else 25)
