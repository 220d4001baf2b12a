import numpy as np
from scipy import optimize, stats

import pmdecide as dec


def fit(model, names, **options):
    """Few draws and few profiles, unless a test asks for more."""
    options = {"draws": 100, "profile": False, "random_seed": 0} | options
    return dec.empirical_bayes(names, model=model, **options)


def assert_matches(result, estimate, log_maximum, rounding=1e-3):
    """Within 4 reported errors, themselves capped, and the `rounding` of the reference."""
    table = result.summary()
    for name, value in estimate.items():
        row = table.loc[name]
        assert row["at_boundary"] == (value == 0 or np.isinf(value)), name
        if row["at_boundary"]:
            assert row["estimate"] == value, name
            continue
        assert row["mcse"] < 0.01 * row["standard_error"], name
        assert abs(row["estimate"] - value) < 4 * row["mcse"] + rounding * row["standard_error"], (
            name
        )
    error = result.log_marginal_likelihood_mcse
    assert error < 0.01
    assert abs(result.log_marginal_likelihood - log_maximum) < 4 * error + rounding


def maximum_of(log_marginal, **start):
    """The estimate by name and the maximum, from a plain function of the values."""
    options = {"xatol": 1e-7, "fatol": 1e-10, "maxiter": 5000}
    found = optimize.minimize(
        lambda h: -log_marginal(*h), list(start.values()), method="Nelder-Mead", options=options
    )
    return dict(zip(start, found.x, strict=True)), -found.fun


def normal_marginal(y, errors):
    return lambda mu, tau: stats.norm.logpdf(y, mu, np.hypot(tau, errors)).sum()
