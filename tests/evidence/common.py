"""What the tests of evidence share."""

import numpy as np
import pymc as pm
import xarray as xr

import pmdecide as dec
from pmdecide.inference.sampler import sample
from pmdecide.model.audit.audited import audit
from pmdecide.model.symmetry.folding import fitted
from tests.harness import assert_near


def build(builder, **options):
    with pm.Model(**options) as model:
        builder()
    return model


def as_draws(**arrays):
    """A Dataset from arrays shaped (chain, draw, ...), with ArviZ's default dimension names."""
    return xr.Dataset(
        {
            name: (("chain", "draw", *(f"{name}_dim_{i}" for i in range(x.ndim - 2))), x)
            for name, x in arrays.items()
        }
    )


def sampled(model, potentials=None, draws=2000):
    """Posterior draws from the library's own sampler, which needs no compiler."""
    audited, rng = audit(model, potentials=potentials), np.random.default_rng(0)
    return audited.dataset(sample(audited.target, audited.start, rng, draws=draws).points, rng)


def evidence(model, draws=None, potentials=None, **options):
    draws = sampled(model, potentials) if draws is None else draws
    return dec.marginal_likelihood(
        draws, model=model, potentials=potentials, random_seed=1, progressbar=False, **options
    )


def folds_about(model, mode):
    """The audit, and its fit to a tight cloud of points about one mode."""
    audited = audit(model, potentials={p.name: "likelihood" for p in model.potentials})
    point = audited.unconstrain({name: np.array([value], float) for name, value in mode.items()})
    return audited, fitted(audited, np.random.default_rng(0).normal(point, 0.01, (50, point.size)))


def assert_right(result, exact, known_to=1e-5):
    assert_near(result.log_marginal_likelihood, result.mcse, exact, cap=0.01, known_to=known_to)
