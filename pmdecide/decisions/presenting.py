"""What a decision says in its text and HTML displays."""

import numpy as np
import pandas as pd

from pmdecide.decisions.actions import ACTION
from pmdecide.decisions.losses.selection import Test
from pmdecide.decisions.parameters import is_uncertain
from pmdecide.decisions.solving import Solved
from pmdecide.decisions.tabulating import (
    is_list,
    name_of,
    row_labels,
    score_key,
    score_name,
    score_sign,
    summary,
    total,
)
from pmdecide.display.content import Cell, Content, Estimate, Sentence, Table
from pmdecide.wording import listed

MOST_ROWS = 60
"""More than any display shows."""


def content(solved: Solved) -> Content:
    is_finite = is_list(solved)
    conclusion, rows = (_from_list if is_finite else _from_numbers)(solved)
    prices: list[list[Cell]] = [
        [p.name, p.binding, Estimate(p.value, p.mcse, True)] for p in solved.solution.prices
    ]
    return Content(
        title="Decision",
        conclusion=conclusion,
        tables=[rows, Table(["Constraint", "Binding", "Shadow price"], prices, "Constraints")],
        assumptions=_assumptions(solved),
        checks=solved.solution.checks,
        would_change=_rivals(solved) if is_finite else _slack(solved),
        is_recommendation=True,
    )


def _outcome(solved: Solved) -> list[Cell]:
    solution, baseline = solved.solution, solved.problem.baseline
    summed = " in total" * bool(solution.units.dims)
    words: list[Cell] = [f" The {score_name(solved)} is ", total(solved), summed]
    if solution.gain is not None and solution.gain.value > 0:
        named = f" ({name_of(baseline)})" * (is_list(solved) or np.isscalar(baseline))
        words += [", which is ", solution.gain, f" better than the baseline{named}"]
    return [*words, "."]


def _from_list(solved: Solved) -> tuple[Sentence, Table]:
    solution, frame = solved.solution, summary(solved)
    chosen = name_of(solution.action)
    headline = f"Choose {chosen}."
    if solution.tied:
        tied = listed(frame.index[frame["tied"]], 4, name_of)
        verdict = (
            f"Keep the baseline, {chosen}." if solution.kept_baseline else f"{chosen} is ahead."
        )
        headline = f"Too close to call between {tied}. {verdict}"
    elif solved.problem.baseline is not None and not solution.gain.value:  # type: ignore[union-attr]
        headline = f"Keep the baseline, {chosen}."
    rows = []
    for label, row in frame.head(MOST_ROWS).iterrows():
        cells: list[Cell] = [name_of(label), "ruled out", None]
        if np.isfinite(row["regret"]):
            cells[1] = Estimate(row[score_key(solved)], row["mcse"], True)
            cells[2] = Estimate(row["regret"], row["regret_mcse"], True)
        if "prob_best" in row:
            cells.append(Estimate(row["prob_best"], row["prob_best_mcse"]))
        rows.append(cells + [bool(row["tied"])] * bool(solution.tied))
    columns = ["Action", _heading(solved), "Regret"]
    columns += ["P(best)"] * ("prob_best" in frame) + ["Tied"] * bool(solution.tied)
    return [headline, *_outcome(solved)], Table(columns, rows, "Actions", len(frame) - len(rows))


def _heading(solved: Solved) -> str:
    problem = solved.problem
    if problem.criterion and len(problem.candidates) == 1:
        return f"{problem.noun.capitalize()} {problem.criterion.description.replace('the ', '')}"
    return score_name(solved).capitalize()


def _from_numbers(solved: Solved) -> tuple[Sentence, Table]:
    solution, frame = solved.solution, summary(solved)
    shown = frame.sort_values("tied", ascending=False, kind="stable").head(MOST_ROWS)
    is_whole = _is_whole(solved, frame)
    columns: dict[str, list[Cell]] = {}

    def add(heading: str, key: str, error: str, in_units: bool = False) -> None:
        if key in shown and error in shown and not (is_whole and key == "action"):
            pairs = zip(shown[key], shown[error], strict=True)
            columns[heading] = [Estimate(value, mcse, in_units) for value, mcse in pairs]
        elif key in shown:
            columns[heading] = [
                v if isinstance(v, int) else name_of(v) for v in shown[key].tolist()
            ]

    for key in ("action", "lower", "upper"):
        add(key.capitalize(), key, f"{key}_mcse")
    if "as_good_lower" in shown:
        ends = zip(shown["as_good_lower"], shown["as_good_upper"], strict=True)
        columns["As good"] = [_range(low, high, is_whole) for low, high in ends]
    add("P(null)", "prob_null", "prob_null_mcse")
    add("Expected rank", "expected_rank", "expected_rank_mcse")
    if not frame.index.names[0]:
        return _one_number(solved, columns), Table([], [])
    if solution.units.dims:
        add(_heading(solved), score_key(solved), "mcse", in_units=True)
        add("Lead over next", "lead", "lead_mcse", in_units=True)
        if frame["tied"].any():
            columns["Tied"] = shown["tied"].tolist()
    dims = ", ".join(map(str, frame.index.names))
    rows = list(zip(row_labels(shown), *columns.values(), strict=True))
    conclusion = [*_many_numbers(solved, frame, row_labels(frame), dims), *_outcome(solved)]
    return conclusion, Table([dims, *columns], rows, "Actions", len(frame) - len(shown))


def _range(low: float, high: float, is_whole: bool) -> str:
    """Both ends, to the second digit of the distance between them."""
    if high - low <= 1e-7 * abs(high):
        return f"{low:,.0f}" if is_whole else f"{low:.6g}"
    places = 0 if is_whole else int(max(0, 1 - np.floor(np.log10(high - low))))
    form = f",.{places}f" if places < 8 else ".6g"
    return f"{low:{form}} to {high:{form}}"


def _one_number(solved: Solved, columns: dict[str, list[Cell]]) -> Sentence:
    solution = solved.solution
    words: list[Cell] = ["Choose ", *columns.get("Action", [])]
    if "Lower" in columns:
        words = ["Choose the interval from ", *columns["Lower"], " to ", *columns["Upper"]]
    if solution.kept_baseline:
        words = [f"Too close to call. Keep the baseline, {name_of(solution.action)}"]
    elif solution.tied:
        words = ["Too close to call. The best so far is ", *words[1:]]
    words.append(".")
    if " to " in str(as_good := columns.get("As good", [""])[0]):
        words.append(f" Within Monte Carlo error, the best lies anywhere from {as_good}.")
    return [*words, *_outcome(solved)]


def _many_numbers(solved: Solved, frame: pd.DataFrame, labels: list[str], dims: str) -> list[Cell]:
    solution, ties = solved.solution, int(frame["tied"].sum())
    words: list[Cell] = [_plan(solved, frame, labels, dims)]
    for name, fact in solution.facts.items():
        words += [f" The {name} is ", fact, "."]
    verdict = "it is too close to call" + ", so the baseline is kept" * solution.kept_baseline
    if _is_whole(solved, frame) and not solution.kept_baseline:
        verdict = "a neighbouring number is tied, within Monte Carlo error"
    if ties and solution.units.dims:
        words.append(f" For {ties:,} of {len(frame):,} {verdict}.")
    elif ties:
        words.append(f" Against another action, {verdict}.")
    return words


def _is_whole(solved: Solved, frame: pd.DataFrame) -> bool:
    is_listed = ACTION in solved.solution.table.dims
    return "action" in frame and frame["action"].dtype.kind in "iu" and not is_listed


def _plan(solved: Solved, frame: pd.DataFrame, labels: list[str], dims: str) -> str:
    """The actions of all units in one sentence, which may be shown without its table."""
    count = len(frame)
    if "action" not in frame:
        return f"Choose an interval for each {dims}, {count:,} in all."
    actions = frame["action"]
    if isinstance(solved.problem.ready_made, Test):
        rejected = [label for label, a in zip(labels, actions, strict=True) if a == "reject"]
        which = f": {listed(rejected, 4, str)}" if rejected else ""
        return f"Reject the null hypothesis for {len(rejected):,} of {count:,} ({dims}){which}."
    if "expected_rank" in frame and frame.index.nlevels == 1:
        return f"Rank them in this order: {listed([labels[i] for i in actions.argsort()], 6, str)}."
    if ACTION in solved.solution.table.dims:
        names = actions.map(name_of).to_numpy()
        groups = [
            f"{name} for {size:,}"
            + f" ({', '.join(np.array(labels)[names == name])})" * (size <= 5)
            for name, size in pd.Series(names).value_counts().items()
        ]
        return f"By {dims}, choose {listed(groups, 4, str)}."
    form = ",d" if _is_whole(solved, frame) else ".3g"
    shown = [f"{a:{',.0f' if abs(a) >= 100 else form}}" for a in actions[:6].tolist()]
    labels = [f"({label})" if ", " in label else label for label in labels[:6]]
    pairs = [f"{a} for {label}" for a, label in zip(shown, labels, strict=False)]
    if count <= 6:
        return f"Choose {listed(pairs, 6, str)}."
    return f"Choose {', '.join(pairs[:3])} and so on, for {count:,} labels of {dims}."


def _assumptions(solved: Solved) -> list[Sentence]:
    problem, solution = solved.problem, solved.solution
    chains, draws = (problem.stored.sizes[dim] for dim in ("chain", "draw"))
    weighted = " weighted" * (problem.weights is not None)
    found = [f"From {chains * draws:,}{weighted} draws in {chains:,} chain{'s' * (chains > 1)}."]
    found.append(f"The optimum is {solution.optimum}. {solution.method}")
    if solution.is_corrected:
        found.append("The best of close rivals gains by chance on these draws. That is taken out.")
    if len(problem.candidates) > 1:
        found.append(f"The {problem.noun} is one of {listed(problem.candidates, 4, str)}.")
    if uncertain := [name for name, value in problem.parameters.items() if is_uncertain(value)]:
        found.append(f"Averaged over the uncertain {listed(uncertain, 4, str)}.")
    if problem.outcomes is not None:
        found += problem.outcomes.assumptions
    return list(found)


def _rivals(solved: Solved) -> list[Sentence]:
    solution, frame = solved.solution, summary(solved)
    if solution.tied:
        close = frame[frame["tied"] & (frame["regret_mcse"] > 0)]
        if close.empty:
            return ["The tied actions score the same in every draw, so more draws cannot help."]
        return ["More draws would separate the tied actions, unless they are equally good."]
    rivals = frame[np.isfinite(frame["regret"])].iloc[1:2]
    better = "higher" if score_sign(solved) < 0 else "lower"
    return [
        [
            f"{name_of(label)} would win if its {score_name(solved)} were ",
            Estimate(row["regret"], row["regret_mcse"], True),
            f" {better}.",
        ]
        for label, row in rivals.iterrows()
    ]


def _slack(solved: Solved) -> list[Sentence]:
    return [
        [
            f"One more unit of {p.name} would {'gain' if p.value > 0 else 'lose'} ",
            Estimate(abs(p.value), p.mcse, True),
            ".",
        ]
        for p in solved.solution.prices
        if p.binding and p.value
    ]
