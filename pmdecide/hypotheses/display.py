"""The printouts and figures of tests, and how Bayes factors and probabilities are put in words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.ndimage import gaussian_filter1d

from pmdecide.arguments import log_odds_of
from pmdecide.display.charts import Chart, Curve, Curves, Intervals, Mark, Series
from pmdecide.display.content import Cell, Check, Content, Estimate, Sentence, Table
from pmdecide.target import Array
from pmdecide.wording import listed

if TYPE_CHECKING:
    from pmdecide.hypotheses.averaging import ModelProbabilities
    from pmdecide.hypotheses.bounds import BayesFactorBound
    from pmdecide.hypotheses.curve import Grid, Point
    from pmdecide.hypotheses.factor import BayesFactor, BayesTest
    from pmdecide.hypotheses.family import Setting
    from pmdecide.hypotheses.spike_slab import SpikeAndSlab

NAMES = ("H0", "H1")
# The grades of Lee and Wagenmakers (2013), after Jeffreys.
GRADES = {100: "extreme", 30: "very strong", 10: "strong", 3: "moderate", 1: "weak"}
# Two numbers within this many standard errors of each other are too close to call.
TIE = 2.0
# About the log of the largest float.
MAX_LOG = 700.0
# Beyond this range of log Bayes factors, a figure shows the logs themselves.
WIDEST_LOG = 25.0
BINS = 300
# These keep a printout on one screen.
SHOWN_ROWS, SHOWN_FLIPS, SHOWN_MODELS, SHOWN_NAMES = 12, 3, 5, 6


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


def _posterior_series(probabilities: Any, errors: Any) -> Series:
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


def selection_content(result: SpikeAndSlab) -> Content:
    elements: list[list[Cell]] = [
        [name, Estimate(chance, error), prior, factor(log_bf10, log_error)]
        for name, chance, error, prior, log_bf10, log_error in _ranked_elements(result).itertuples()
    ]
    models: list[list[Cell]] = [
        [Estimate(chance, error), len(names), _brief(names)]
        for _, names, chance, error in result.top_models.head(SHOWN_MODELS).itertuples()
    ]
    return Content(
        title="Spike and slab",
        conclusion=_selection_conclusion(result),
        tables=[
            Table(["Element", "P(included)", "Prior", "Inclusion BF10"], elements),
            Table(["Probability", "Size", "Includes"], models, "Most probable sub-models"),
        ],
        assumptions=result.assumptions,
        checks=result.checks,
        would_change=["A wider slab, or a lower prior_inclusion, favours smaller sub-models."],
    )


def selection_chart(result: SpikeAndSlab) -> Intervals:
    table = _ranked_elements(result)
    prior = table["prior_inclusion"].to_numpy()
    series = [_posterior_series(table["inclusion"], table["mcse"])]
    is_common = np.ptp(prior) < 1e-12
    return Intervals(
        list(table.index),
        series if is_common else [*series, Series("Prior", prior)],
        "Probability of inclusion",
        "Spike and slab",
        marks=[Mark("Prior", prior[0])] * bool(is_common),
        linked=not is_common,
    )


def _ranked_elements(result: SpikeAndSlab) -> pd.DataFrame:
    return result.summary().sort_values(["inclusion", "log_inclusion_bf10"], ascending=False)


def _selection_conclusion(result: SpikeAndSlab) -> str:
    table = _ranked_elements(result)
    is_tied = (table["inclusion"] - 0.5).abs() <= TIE * table["mcse"]
    kept = list(table.index[(table["inclusion"] > 0.5) & ~is_tied])
    verb = "is" if len(kept) < 2 else "are"
    start = f"{len(kept) or 'None'} of {len(table)} elements {verb} more probably in than out"
    told = f"{start}: {some_of(kept)}." if kept else f"{start}."
    ties = list(table.index[is_tied])
    return f"{told} Too close to call: {some_of(ties)}." if ties else told


def some_of(names: Sequence[str]) -> str:
    return listed(names, SHOWN_NAMES, str)


def _brief(names: Sequence[str]) -> str:
    """The elements of one variable need only their labels."""
    stems = {name.partition("[")[0] for name in names}
    if len(stems) == 1 and all(name.endswith("]") and ", " not in name for name in names):
        return f"{stems.pop()}[{', '.join(name.partition('[')[2][:-1] for name in names)}]"
    return ", ".join(names) or "nothing"


def probabilities_content(result: ModelProbabilities) -> Content:
    table = _ranked_models(result)
    best, rows, tied = table.iloc[0], list[list[Cell]](), []
    for position, (name, own) in enumerate(table.iterrows()):
        error = np.hypot(own.log_marginal_likelihood_mcse, best.log_marginal_likelihood_mcse)
        log_bf = best.log_marginal_likelihood - own.log_marginal_likelihood
        if best.log_probability - own.log_probability <= TIE * error:
            tied.append(str(name))
        evidence = Estimate(own.log_marginal_likelihood, own.log_marginal_likelihood_mcse)
        against = factor(log_bf, error) if position else None
        rows.append([str(name), Estimate(own.probability, own.mcse), own.prior, evidence, against])
    verdict = f"{tied[0]} is the most probable model, at "
    if len(tied) > 1:
        verdict = f"Too close to call between {', '.join(tied[:-1])} and {tied[-1]}, at about "
    headings = ["Model", "Posterior", "Prior", "log evidence", "BF10 (H1: the first)"]
    return Content(
        title="Model probabilities",
        conclusion=[verdict, Estimate(best.probability, best.mcse), "."],
        tables=[Table(headings, rows)],
        assumptions=result.assumptions,
        checks=result.checks,
        would_change=["A model that is not on the list, or other widths for the priors."],
    )


def probabilities_chart(result: ModelProbabilities) -> Intervals:
    table = _ranked_models(result)
    series = [
        _posterior_series(table["probability"], table["mcse"]),
        Series("Prior", table["prior"].to_numpy()),
    ]
    labels = [str(name) for name in table.index]
    return Intervals(labels, series, "Probability", "Model probabilities", linked=True)


def _ranked_models(result: ModelProbabilities) -> pd.DataFrame:
    return result.summary().sort_values("log_probability", ascending=False, kind="stable")


@dataclass(frozen=True)
class SensitivityDisplay:
    """`prior_null` is None for a decision."""

    grid: Grid
    curve: xr.Dataset
    points: list[Point]
    flips: pd.DataFrame
    log_bound: float | None
    prior_null: float | None

    @property
    def _name(self) -> str:
        return next(iter(self.grid.values))

    @property
    def _score(self) -> str:
        return next(str(name) for name in self.curve if str(name).startswith("expected_"))

    @property
    def _has_units(self) -> bool:
        return "action" in self.curve and self.curve["action"].ndim > len(self.grid.values)

    def _action(self, numbers: xr.Dataset) -> Cell:
        if self._has_units:
            first = self.points[0].numbers["action"]
            if "action_mcse" in numbers:
                return (
                    f"{float(numbers['action'].min()):.3g} to {float(numbers['action'].max()):.3g}"
                )
            return (
                f"{int((numbers['action'] != first).sum())} of {first.size} differ from the first"
            )
        if "action_mcse" in numbers:
            return Estimate(float(numbers["action"]), float(numbers["action_mcse"]))
        return str(numbers["action"].item()) + " (a tie)" * bool(numbers["tied"])

    def _cells(self, numbers: xr.Dataset) -> list[Cell]:
        mcse = float(numbers["mcse"])
        if self.prior_null is None:
            return [self._action(numbers), Estimate(float(numbers[self._score]), mcse, True)]
        log_bf10 = float(numbers["log_bf10"])
        log_odds = log_odds_of("prior_null", self.prior_null) - log_bf10
        return [factor(log_bf10, mcse), probability(log_odds, mcse)]

    def _conclusion(self) -> list[Cell]:
        if self.prior_null is not None:
            ranked = sorted(self.points, key=lambda point: float(point.numbers["log_bf10"]))
            low, high = (self._cells(ranked[i].numbers)[0] for i in (0, -1))
            verdict = f"The more probable hypothesis {self._verdicts()}."
            return ["BF10 runs from ", low, " to ", high, f". {verdict}"]
        if self.points[0].verdict is not None:
            return [f"The best action {self._verdicts()}."]
        dims = list(self.grid.values)
        least, most = self.curve["action"].min(dims), self.curve["action"].max(dims)
        if self._has_units:
            return [f"No part of the best action moves by over {float((most - least).max()):.3g}."]
        return [f"The best action runs from {float(least):.3g} to {float(most):.3g}."]

    def _verdicts(self) -> str:
        if len(self.flips):
            changes = [self._flip(flip) for flip in self.flips.head(SHOWN_FLIPS).itertuples()]
            more = len(self.flips) - len(changes)
            return f"changes {'; '.join(changes)}" + f"; and {more} more times" * bool(more)
        clear = list(dict.fromkeys(point.verdict for point in self.points if not point.is_tied))
        if not clear:
            return "is too close to call at every value tried"
        if len(clear) > 1:
            return f"does not change with {self._name}, but does with the others"
        ties = sum(point.is_tied for point in self.points)
        but = f", but for {ties} at which it is too close to call" * bool(ties)
        return f"is {'the same' if self._has_units else clear[0]} at every value tried{but}"

    def _flip(self, flip: Any) -> str:
        change = "" if self._has_units else f"from {flip.before} to {flip.after} "
        given = f" (with {flip.given})" * bool(flip.given)
        if not self.grid.is_numeric(flip.name):
            return f"{change}after value {flip.lower:.0f} of {flip.name}{given}"
        return f"{change}near {flip.name} = {flip.at:.3g}{given}"

    def _shown_positions(self) -> Any:
        """Evenly spread, but with both sides of the first changes of verdict."""
        count = len(self.points)
        if count <= SHOWN_ROWS:
            return np.arange(count)
        verdicts = [point.verdict for point in self.points]
        changes = [i for i in range(1, count) if verdicts[i] != verdicts[i - 1]][:SHOWN_FLIPS]
        spread = np.linspace(0, count - 1, SHOWN_ROWS - 2 * len(changes)).round()
        return np.unique([*spread, *changes, *(i - 1 for i in changes)]).astype(int)

    def content(self, checks: Sequence[Check]) -> Content:
        positions = self._shown_positions()
        cells = np.unravel_index(positions, self.grid.shape)
        axes = [self.grid.axis(name)[i] for name, i in zip(self.grid.values, cells, strict=True)]
        rows: list[list[Cell]] = [
            [*(float(f"{x:.3g}") for x in values), *self._cells(self.points[position].numbers)]
            for position, *values in zip(positions, *axes, strict=True)
        ]
        headings = ["BF10", "P(H0)"]
        if self.prior_null is None:
            headings = ["Action", self._score.replace("_", " ").capitalize()]
        would_change: list[Sentence] = ["Values beyond those tried, or a prior of another shape."]
        if self.log_bound is not None:
            bound = factor(self.log_bound, 0.01)
            would_change.append(["No prior at all gives a BF10 above ", bound, "."])
        title = f"{len(rows)} of {len(self.points)} points" * (len(rows) < len(self.points))
        return Content(
            title="Prior sensitivity",
            conclusion=self._conclusion(),
            tables=[Table([*self.grid.values, *headings], rows, title)],
            assumptions=[f"The model as written has {describe_setting(self.grid.current)}."],
            checks=checks,
            would_change=would_change,
        )

    def chart(self) -> Curves:
        name, current = self._name, self.grid.current[self._name]
        is_placed = self.grid.is_numeric(name) and np.ptp(current) == 0
        x_marks = [Mark("As written", float(current.flat[0]))] * bool(is_placed)
        if len(self.grid.values) == 1:
            x_marks += [Mark("Conclusion flips", at) for at in self.flips["at"][:SHOWN_FLIPS]]
        common: dict[str, Any] = {
            "x_label": name if self.grid.is_numeric(name) else f"{name} (position in the list)",
            "title": "Prior sensitivity",
            "x_marks": x_marks,
            "log_x": self.grid.is_logarithmic(name),
        }
        if self.prior_null is not None:
            return self._factor_chart(log_odds_of("prior_null", self.prior_null), common)
        if "action_mcse" in self.curve:
            curves = self._curves("Best action", self.curve["action"], self.curve["action_mcse"])
            return Curves(curves, y_label="Best action", **common)
        label = self._score.replace("_", " ").capitalize()
        curves = self._curves(label, self.curve[self._score], self.curve["mcse"])
        if len(curves) == 1 and not self._has_units:
            actions, scores = (
                self.curve["action"].values.astype(str),
                self.curve[self._score].values,
            )
            curves += [
                Curve(
                    f"Best: {a}",
                    self.grid.axis(name)[actions == a],
                    scores[actions == a],
                    style="points",
                )
                for a in dict.fromkeys(actions)
            ]
        return Curves(curves, y_label=label, in_units=True, **common)

    def _factor_chart(self, log_even: float, common: dict[str, Any]) -> Curves:
        is_plain = float(np.abs(self.curve["log_bf10"]).max()) < WIDEST_LOG
        scale: Any = np.exp if is_plain else np.asarray
        marks = [Mark("H0 and H1 equally probable", float(scale(log_even)))]
        if self.log_bound is not None:
            marks.append(Mark("Bound over all priors", float(scale(self.log_bound))))
        label = "BF10" if is_plain else "log BF10"
        curves = self._curves(label, self.curve["log_bf10"], self.curve["mcse"], scale)
        return Curves(curves, y_label=label, y_marks=marks, log_y=is_plain, **common)

    def _curves(
        self, label: str, values: xr.DataArray, errors: xr.DataArray, scale: Any = np.asarray
    ) -> list[Curve]:
        """One for each unit, and for each combination of the other names."""
        axis = self.grid.axis(self._name)
        order, others = np.argsort(axis), [dim for dim in values.dims if dim != self._name]
        errors, curves = errors.broadcast_like(values), []
        for cell in np.ndindex(*(values.sizes[dim] for dim in others)):
            chosen = dict(zip(others, cell, strict=True))
            y, reach = values.isel(chosen).values[order], 2 * errors.isel(chosen).values[order]
            name = ", ".join(f"{dim} = {values[dim].values[i]}" for dim, i in chosen.items())
            curves.append(
                Curve(name or label, axis[order], scale(y), scale(y - reach), scale(y + reach))
            )
        return curves
