"""How an estimate is held to its true value: in units of its reported error, which has a cap."""

import numpy as np

# Exceeded by chance once in 16,000 estimates.
MAX_Z = 4


def assert_near(value, mcse, exact, *, cap, known_to=0.0, within=np.inf):
    """Elementwise. `known_to` is the error of `exact`, and `within` bounds the miss outright."""
    value, mcse, exact = (np.asarray(x, float) for x in (value, mcse, exact))
    assert (mcse <= cap).all(), f"the error {mcse} is above {cap}"
    allowed = np.minimum(MAX_Z * mcse + known_to, within)
    assert (np.abs(value - exact) <= allowed).all(), f"{value} ± {mcse} is not {exact}"


def assert_calibrated(values, mcses, exact, *, low=0.6, high=1.3):
    """Over independent runs, the root mean square of error over reported error is about 1."""
    z = (np.asarray(values, float) - exact) / np.asarray(mcses, float)
    assert low <= np.sqrt(np.mean(z**2)) <= high, f"errors over reported errors: {z.round(1)}"
    assert np.abs(z).max() <= MAX_Z
