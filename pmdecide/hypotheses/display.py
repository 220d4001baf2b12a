"""The printouts and figures of tests, and how Bayes factors and probabilities are put in words."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.ndimage import gaussian_filter1d

from pmdecide.arguments import log_odds_of
from pmdecide.display.charts import Chart, Curve, Curves, Intervals, Mark, Series
from pmdecide.display.content import Cell, Content, Estimate, Sentence, Table
from pmdecide.target import Array

if TYPE_CHECKING:
    from pmdecide.hypotheses.bounds import BayesFactorBound
    from pmdecide.hypotheses.factor import BayesFactor, BayesTest
    from pmdecide.hypotheses.family import Setting

NAMES = ("H0", "H1")
# The grades of Lee and Wagenmakers (2013), after Jeffreys.
GRADES = {100: "extreme", 30: "very strong", 10: "strong", 3: "moderate", 1: "weak"}
# Two numbers within this many standard errors of each other are too close to call.
TIE = 2.0
# About the log of the largest float.
MAX_LOG = 700.0
# Beyond this range of log Bayes factors, a figure shows the logs themselves.
WIDEST_LOG = 25.0
# Of a figure's density. They are finer than its smoothing, and no estimate depends on them.
BINS = 300


def exp(log_value: float) -> float:
    """Infinite beyond the range of a float, with no warning."""
    with np.errstate(over="ignore"):
        return float(np.exp(log_value))


def factor(log_value: float, mcse: float) -> Cell:
    """A ratio with its error. One that no float can hold is written as a power of ten."""
    if abs(log_value) > MAX_LOG:
        return f"10^{log_value / np.log(10):.1f}"
    return Estimate(exp(log_value), exp(log_value) * mcse)


def _grade(log_value: float) -> str:
    return next(word for least, word in GRADES.items() if abs(log_value) >= np.log(least))


def probability(log_odds: float, mcse: float) -> Estimate:
    value, rest = np.exp(-np.logaddexp(0, [-log_odds, log_odds]))
    return Estimate(float(value), float(value * rest * mcse))


def probability_of_null(prior_null: float, log_bf10: float, mcse: float) -> Estimate:
    return probability(log_odds_of("prior_null", prior_null) - log_bf10, mcse)


def posterior_series(probabilities: Any, errors: Any) -> Series:
    chance, reach = np.asarray(probabilities), TIE * np.asarray(errors)
    return Series("Posterior", chance, (chance - reach).clip(0), (chance + reach).clip(max=1))


def describe_setting(setting: Setting) -> str:
    return ", ".join(
        f"{name} = {value.flat[0]:.3g}"
        if np.ptp(value) == 0
        else f"{name} = {np.round(value, 3).tolist()}"
        for name, value in setting.items()
    )


def factor_content(result: BayesFactor) -> Content:
    prior = result.prior_null
    log_odds = log_odds_of("prior_null", prior) - result.log_bf10
    hypotheses: list[list[Cell]] = [
        [f"H0: {result.null}", prior, probability(log_odds, result.mcse)],
        [f"H1: {result.alternative}", 1 - prior, probability(-log_odds, result.mcse)],
    ]
    factors = [
        factor(result.log_bf10, result.mcse),
        factor(-result.log_bf10, result.mcse),
        Estimate(result.log_bf10, result.mcse),
    ]
    even = probability(-abs(result.log_bf10), result.mcse)
    favoured = NAMES[result.log_bf10 > 0]
    would_change: list[Sentence] = [
        [
            f"{favoured} would be the less probable if its prior probability were below ",
            even,
            ".",
        ],
        "A wider or narrower prior on the tested variable would change the Bayes factor, even "
        "if the posterior hardly moved. prior_sensitivity shows by how much.",
    ]
    return Content(
        title="Bayes factor",
        conclusion=_factor_conclusion(result),
        tables=[
            Table(["Hypothesis", "Prior", "Posterior"], hypotheses),
            Table(["BF10", "BF01", "log BF10"], [factors]),
        ],
        assumptions=result.assumptions,
        checks=result.checks,
        would_change=would_change,
    )


def _factor_conclusion(result: BayesFactor) -> list[Cell]:
    null, other = f"H0 ({result.null})", f"H1 ({result.alternative})"
    if abs(result.log_bf10) <= TIE * result.mcse:
        start = f"The data favour neither {null} nor {other}: BF10 = "
        return [start, factor(result.log_bf10, result.mcse), "."]
    first, second, label = (other, null, "BF10") if result.log_bf10 > 0 else (null, other, "BF01")
    start = f"The data give {_grade(result.log_bf10)} evidence for {first} over {second}"
    return [f"{start}: {label} = ", factor(abs(result.log_bf10), result.mcse), "."]


@dataclass(frozen=True)
class Picture:
    """For each side, draws of the tested elements shaped (draws, elements). An atom has one.

    `priors` has None where they could not be drawn, or would not be shown.
    """

    labels: list[str]
    posteriors: list[Array]
    priors: list[Array | None]

    def chart(self, prior_null: float, posterior_null: float) -> Chart:
        if len(self.labels) > 1:
            series = [_series(name, x) for name, x in zip(NAMES, self.posteriors, strict=True)]
            title = f"P(H0) goes from {prior_null:.2g} to {posterior_null:.2g}"
            return Intervals(self.labels, series[::-1], "Posterior median and 94% interval", title)
        edges = self._edges()
        curves = [
            *_curves("Posterior", self.posteriors, posterior_null, edges, "filled"),
            *_curves("Prior", self.priors, prior_null, edges, "dashed"),
        ]
        return Curves(curves, self.labels[0], "Density", "Prior and posterior")

    def _edges(self) -> Array:
        """Wide enough for every posterior and atom, and for the prior's middle if it is near."""
        ends = np.concatenate([np.quantile(x, [0.002, 0.995]) for x in self.posteriors])
        margin = np.ptp(ends) or 1.0
        low, high = ends.min() - 0.15 * margin, ends.max() + 0.15 * margin
        for x in self.priors:
            if x is not None:
                first, last = np.quantile(x, [0.1, 0.9])
                low = min(low, max(first, ends.min() - margin))
                high = max(high, min(last, ends.max() + margin))
        return np.linspace(low, high, BINS + 1)


def _series(name: str, draws: Array) -> Series:
    lower, middle, upper = np.quantile(draws, [0.03, 0.5, 0.97], axis=0)
    return Series(f"Under {name}", middle, lower, upper)


def _curves(name: str, samples: Any, null_share: float, edges: Array, style: Any) -> list[Curve]:
    curves, density = [], np.zeros(BINS)
    for draws, share in zip(samples, (null_share, 1 - null_share), strict=True):
        if draws is not None and (len(draws) == 1 or not (draws % 1).any()):
            values, counts = np.unique(draws, return_counts=True)
            shown = (edges[0] <= values) & (values <= edges[-1])
            curves.append(
                Curve(name, values[shown], share * counts[shown] / len(draws), style="mass")
            )
        elif draws is not None:
            density += share * _density(draws.ravel(), edges)
    if density.any():
        curves.insert(0, Curve(name, (edges[1:] + edges[:-1]) / 2, density, style=style))
    return curves


def _density(draws: Array, edges: Array) -> Array:
    """Smoothed only within the range of the draws, so that a bound stays a sharp edge."""
    width = edges[1] - edges[0]
    heights = np.histogram(draws, edges)[0] / (len(draws) * width)
    first, last = np.clip(np.searchsorted(edges, [draws.min(), draws.max()]) - 1, 0, BINS - 1)
    spread = min(np.subtract(*np.quantile(draws, [0.75, 0.25])), BINS * width)
    bandwidth = max(0.8 * spread * len(draws) ** -0.2 / width, 0.5)
    heights[first : last + 1] = gaussian_filter1d(heights[first : last + 1], bandwidth)
    return heights


def bayes_test_content(result: BayesTest) -> Content:
    verdict = f"{result.action.capitalize()} H0 ({result.null})"
    side = "above" if result.action == "accept" else "below"
    if result.is_tied:
        verdict, side = (
            f"Too close to call between accepting and rejecting H0 ({result.null})",
            "at",
        )
    rows = result.summary().sort_values("expected_loss").itertuples()
    odds = result.log_prior_odds - result.log_bf10
    would_change: list[Sentence] = [
        ["The action turns at BF10 = ", factor(result.log_critical_bf10, 0.0), "."],
        [
            "It also turns if a false acceptance costs ",
            factor(odds, result.log_bf10_mcse),
            " times as much as a false rejection.",
        ],
    ]
    return Content(
        title="Bayes test",
        conclusion=[
            f"{verdict}. Its posterior probability is ",
            result.probability(),
            f", {side} the threshold of {result.threshold:.3g}.",
        ],
        tables=[
            Table(
                ["Action", "Expected loss"],
                [[f"{name} H0", Estimate(loss, error, True)] for name, loss, error in rows],
            )
        ],
        assumptions=[
            [
                "A false rejection costs ",
                Estimate(result.false_rejection, in_units=True),
                ", and a false acceptance ",
                Estimate(result.false_acceptance, in_units=True),
                ".",
            ]
        ],
        checks=result.checks,
        would_change=would_change,
        is_recommendation=True,
    )


def bayes_test_chart(result: BayesTest) -> Curves:
    curves = [
        Curve("Accept H0", [0, 1], [result.false_acceptance, 0]),
        Curve("Reject H0", [0, 1], [0, result.false_rejection]),
    ]
    marks = [Mark("After the data", result.probability().value)]
    return Curves(curves, "P(H0)", "Expected loss", "Bayes test", marks, in_units=True)


def bound_content(result: BayesFactorBound) -> Content:
    rows: list[list[Cell]] = [
        [
            str(name),
            factor(-value, error),
            factor(value, error),
            probability_of_null(result.prior_null, value, error),
        ]
        for name, value, error in result.summary()[["log_bf10", "mcse"]].itertuples()
    ]
    return Content(
        title="Bayes factor bound",
        conclusion=[
            f"No prior takes the probability of H0 ({result.null}) from {result.prior_null:g} to "
            "less than ",
            rows[0][3],
            ", and no symmetric unimodal one to less than ",
            rows[2][3],
            f". The p-value is {result.p_value:.2g}.",
        ],
        tables=[Table(["Priors", "Least BF01", "Greatest BF10", "Least P(H0)"], rows)],
        assumptions=result.assumptions,
        checks=result.checks,
        would_change=["A prior chosen before the data gives H0 more: see bayes_factor."],
    )


def bound_chart(result: BayesFactorBound) -> Intervals:
    marks = [Mark("p-value", result.p_value), Mark("Before the data", result.prior_null)]
    series = [Series("Bound", result.posterior_null.values)]
    labels = result.log_bf10["priors"].values.tolist()
    return Intervals(labels, series, "Least posterior probability of H0", "Bounds", marks)
