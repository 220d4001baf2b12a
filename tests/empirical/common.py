import numpy as np

import pmdecide as dec
from tests.harness import assert_near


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
        error = row["standard_error"]
        assert_near(
            row["estimate"], row["mcse"], value, cap=0.01 * error, known_to=rounding * error
        )
    found = result.log_marginal_likelihood, result.log_marginal_likelihood_mcse
    assert_near(*found, log_maximum, cap=0.01, known_to=rounding)
