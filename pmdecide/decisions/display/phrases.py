"""Words and cells that a decision's displays share with one another and with later results."""

import hashlib
from typing import Any

import numpy as np
import pandas as pd

from pmdecide.decisions.consequences import CHOSEN, PROB, Consequences
from pmdecide.decisions.display.frames import (
    baseline_name,
    is_list,
    is_mean,
    name_of,
    score_name,
    total,
)
from pmdecide.decisions.solving import Solved
from pmdecide.display.content import (
    Cell,
    Interval,
    Rounded,
)
from pmdecide.display.rounding import exact, rounded, whole
from pmdecide.wording import (
    ACTION_NAME,
    Phrase,
    listed,
    with_noun,
)

WIDTH = 1.96
"""Of a 95% interval, in standard errors."""
BARS = " (bars: Monte Carlo error)"

MOST_ROWS = 40
"""More than a report shows by default."""

NEIGHBOURLY = 0.2
"""The share of a number within which those that tie with it are much the same advice."""

INTERVAL = f"{PROB:.0%} interval"


def amount(value: float, mcse: float = 0.0) -> str:
    """An action that is a number, which a report may give units."""
    return Phrase((ACTION_NAME, rounded(value, mcse)))


def key_of(solved: Solved) -> str:
    """What a decision and the studies of it have in common, even once they are stored."""
    solution = solved.solution
    losses = solution.table.get("expected_loss", solution.value)
    numbers = np.r_[np.ravel(losses), solution.total.value, solution.total.mcse]
    return hashlib.sha256(numbers.tobytes() + repr(solution.gain).encode()).hexdigest()[:16]


def chance(value: float) -> str:
    """Draws can't show that something is certain."""
    if np.isnan(value):
        return ""
    return "<0.01" if value < 0.005 else ">0.99" if value >= 0.995 else f"{value:.2f}"


def chance_in_words(value: float) -> str:
    return chance(value).replace("<", "under ").replace(">", "over ")


def leaves_baseline(consequences: Consequences) -> bool:
    """Whether there is a baseline, and the chosen action can turn out otherwise."""
    gains = consequences.summaries.outcome.change
    return gains is not None and bool(gains[["above", "below"]].iloc[CHOSEN].any())


def mean_of(row: Any, in_units: bool = True) -> Rounded:
    return Rounded(row["mean"], row["mcse"], in_units)


def interval_of(row: Any, prefix: str = "", in_units: bool = True) -> Interval | None:
    lower, upper = row[f"{prefix}lower"], row[f"{prefix}upper"]
    return None if np.isnan(lower) else Interval(lower, upper, in_units)


def _within(row: pd.Series) -> list[Cell]:
    if row["lower"] != row["upper"]:
        return [f" ({INTERVAL} ", interval_of(row), ")"]
    return (
        [" (it is ", interval_of(row), f" in {PROB:.0%} of draws or more)"] if row["mcse"] else []
    )


def gain_in_words(consequences: Consequences) -> list[Cell]:
    """The chance of beating the baseline, the gain and its interval."""
    solved, gains = consequences.solved, consequences.summaries.outcome.change
    assert gains is not None
    assert solved.solution.gain is not None
    row, baseline = gains.iloc[CHOSEN], solved.problem.baseline
    named = " (" + baseline_name(solved) + ")" if is_list(solved) or np.isscalar(baseline) else ""
    odds = chance_in_words(row["above"])
    if len(solved.problem.candidates) > 1:
        return [
            with_noun(f"Under each {solved.problem.noun} it beats the baseline"),
            named,
            " with probability "
            f"{'at least ' * odds[0].isdigit()}{odds}, and the gain's {INTERVAL} lies within ",
            interval_of(row),
            ".",
        ]
    words: list[Cell] = ["It beats the baseline", named, f" with probability {odds}"]
    if row["above"] + row["below"] < 0.99:
        words.append(f", and does worse with {chance_in_words(row['below'])}")
    gain = solved.solution.gain
    mean = Rounded(gain.value, gain.mcse, True) if is_mean(solved) else mean_of(row)
    words += [". The expected gain is ", mean, *_within(row), "."]
    is_forced = gain.value < 0 and bool(solved.problem.subject_to)
    return [*["The baseline breaks a constraint. "] * is_forced, *words]


def outcome_in_words(consequences: Consequences) -> list[Cell]:
    """The expected loss or utility, and its interval."""
    solved, row = consequences.solved, consequences.summaries.outcome.level.iloc[CHOSEN]
    noun, summed = solved.problem.noun, " in total" * bool(solved.problem.units.dims)
    if len(solved.problem.candidates) > 1:
        return [with_noun(f"Each {noun}'s {INTERVAL} lies within "), interval_of(row), f"{summed}."]
    score = total(solved)
    mean = Rounded(score.value, score.mcse, True) if is_mean(solved) else mean_of(row)
    return [with_noun(f"The expected {noun} is "), mean, summed, *_within(row), "."]


def score_in_words(solved: Solved) -> list[Cell]:
    """A criterion or a regret, beside the baseline's."""
    score, gain = total(solved), solved.solution.gain
    words: list[Cell] = [
        with_noun(f"The {score_name(solved)} is "),
        Rounded(score.value, score.mcse, True),
    ]
    words.append(
        " in total" * (bool(solved.solution.units.dims) and not solved.problem.judges_total)
    )
    if gain is not None and gain.value:
        side = "better" if gain.value > 0 else "worse"
        words += [", which is ", Rounded(abs(gain.value), gain.mcse, True)]
        words.append(f" {side} than the baseline's")
    return [*words, "."]


def is_about(solved: Solved) -> bool:
    """Whether a number ties only with its neighbours, so that the advice stands."""
    solution = solved.solution
    if solution.as_good is None or solution.kept_baseline or not solution.tied:
        return False
    return bool(np.ptp(solution.as_good.values) <= NEIGHBOURLY * abs(solution.action))


def action_in_words(value: Any, mcse: float = 0.0) -> str:
    if isinstance(value, float):
        return amount(value, mcse)
    is_whole = isinstance(value, int | np.integer)
    return Phrase((ACTION_NAME, whole(int(value)))) if is_whole else name_of(value)


def gain_chance(row: Any) -> str:
    """Nothing for the baseline itself."""
    is_same = row["gain_lower"] == row["gain_upper"] == row["prob_gain"] == 0
    return "" if is_same else chance(row["prob_gain"])


def best_chance(row: Any) -> str:
    """Nothing for an action that is not feasible."""
    return chance(row["prob_best"]) if row.get("feasible", True) else ""


def fixed_parameters(solved: Solved) -> tuple[str, ...]:
    """An assumption of the decision, and so of any study of it."""
    given = solved.problem.parameters.items()
    fixed = [f"{name} = {exact(x)}" for name, x in given if isinstance(x, int | float)]
    return (f"With {listed(fixed, 4, str)}.",) if fixed else ()
