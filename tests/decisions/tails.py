"""Losses with tails of every weight, as functions of two standard normals, with their means."""

import numpy as np
from scipy import special

from pmdecide.decisions.assessment.checks import judge_tails
from pmdecide.errors import LossError
from pmdecide.stats.mcse import mean_error
from tests.decisions.common import autoregressive

GRID = np.linspace(-7, 7, 2801)


def student(nu):
    table = np.arcsinh(np.sign(-GRID) * special.stdtrit(nu, special.ndtr(-abs(GRID))))
    return lambda z, _=None: np.sinh(np.interp(z, GRID, table))


def lognormal(sigma):
    return lambda z, _: np.exp(sigma * z), np.exp(sigma**2 / 2)


cauchy, student_2 = student(1), student(2)
WITHOUT_MEAN = {
    "Cauchy": cauchy,
    "Absolute loss, Cauchy": lambda z, _: abs(cauchy(z) - 1),
    "Squared loss, t(2)": lambda z, _: student_2(z) ** 2,
    "Pareto(1)": lambda z, _: 1 / special.ndtr(z),
    "Ratio of normals": lambda z, y: (1 + y) / (1 + z),
}
WITH_MEAN = {
    "t(1.5)": (student(1.5), 0),
    "t(3)": (student(3), 0),
    "Pareto(1.5)": (lambda z, _: special.ndtr(z) ** (-1 / 1.5), 3),
    "Pareto(3)": (lambda z, _: special.ndtr(z) ** (-1 / 3), 1.5),
    "Lognormal(1)": lognormal(1),
    "Lognormal(1.5)": lognormal(1.5),
    "Lognormal(2)": lognormal(2),
    "Squared loss, normal": (lambda z, _: z**2, 1),
    "Squared loss, gamma(2)": (
        lambda z, y: (np.log(special.ndtr(z) * special.ndtr(y)) + 2) ** 2,
        2,
    ),
    "Cubic loss, exponential": (
        lambda z, _: abs(np.log(special.ndtr(z)) + 1) ** 3,
        12 / np.e - 2,
    ),
    "A disaster in 2%": (
        lambda z, y: z + 100 * np.exp(z) * (y > special.ndtri(0.98)),
        2 * np.exp(0.5),
    ),
}


def verdicts(loss, draws, rho, runs, truth=np.nan):
    """The shares of runs that are refused and flagged, and each answer's miss in errors."""
    rng, flagged, misses = np.random.default_rng(draws), 0, []
    for _ in range(runs):
        values = loss(*autoregressive(rng, (8, draws // 4), rho).reshape(2, 4, -1))
        try:
            (widening,), check = judge_tails(values[..., None], None, 1, str)
        except LossError:
            continue
        flagged += not check.passed
        misses.append(abs(values.mean() - truth) / (widening * mean_error(values)))
    return 1 - len(misses) / runs, flagged / runs, np.array(misses)
