"""A decision as tables, words and a figure."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.decisions.actions import ACTION, Choices
from pmdecide.decisions.consequences import BASELINE, CHOSEN, Consequences, Spread
from pmdecide.decisions.losses.selection import Test
from pmdecide.decisions.parameters import is_uncertain
from pmdecide.decisions.solving import Solved
from pmdecide.display.charts import Chart, Curve, Curves, Intervals, Mark, Series
from pmdecide.display.content import Cell, Content, Estimate, Sentence, Table
from pmdecide.stats.comparison import picked
from pmdecide.wording import listed, plain

MOST_ROWS = 60
"""More than any display shows."""
WIDTH = 1.96
"""Of a 95% interval, in standard errors."""
MOST_BARS = 40
BARS = " (bars: Monte Carlo error)"


def score_sign(solved: Solved) -> float:
    """A regret is a loss, even if it is the regret of a utility."""
    return 1.0 if len(solved.problem.candidates) > 1 else solved.problem.sign


def score_name(solved: Solved) -> str:
    problem = solved.problem
    if len(problem.candidates) > 1:
        return "worst-case regret"
    within = f" {problem.criterion.description}" if problem.criterion else ""
    return f"expected {problem.noun}{within}"


def score_key(solved: Solved) -> str:
    return "expected_loss" if score_sign(solved) > 0 else "expected_utility"


def total(solved: Solved) -> Estimate:
    return replace(
        solved.solution.total, value=score_sign(solved) * solved.solution.total.value + 0.0
    )


def table(solved: Solved) -> xr.Dataset:
    found = solved.solution.table
    if "loss" not in found:
        return found
    return found.assign(loss=score_sign(solved) * found["loss"]).rename(loss=score_key(solved))


def is_list(solved: Solved) -> bool:
    """Whether one action was chosen from a list."""
    return ACTION in solved.solution.table.dims and not solved.solution.units.dims


def name_of(action: Any) -> str:
    return Choices([plain(action)]).label(np.zeros(1))


def numbers(solved: Solved) -> xr.Dataset:
    """The action and its errors, for each unit or component."""
    solution, units = solved.solution, solved.solution.units
    action = solution.action
    if is_list(solved) and not np.isscalar(action):
        action = name_of(action)
    found = {"action": action, "action_mcse": solution.action_mcse}
    if solution.as_good is not None:
        for side in ("lower", "upper"):
            found[f"as_good_{side}"] = solution.as_good.sel(bound=side, drop=True)
    found |= {k: v for k, v in solution.table.items() if set(v.dims) == set(units.dims)}  # type: ignore[misc]
    found[score_key(solved)] = units.array(score_sign(solved) * solution.value)
    found["mcse"] = units.array(solution.mcse)
    if units.dims and solution.table.sizes.get(ACTION, 0) > 1 and "prob_null" not in found:
        regret, errors = (
            solution.table[k].values.reshape(units.size, -1) for k in ("regret", "regret_mcse")
        )
        others = np.where(np.arange(regret.shape[1]) == solution.point[:, None], np.inf, regret)
        rival, behind = others.argmin(axis=1), picked(regret, solution.point)
        found["lead"] = units.array(picked(others, rival) - behind)
        # Errors are paired with the best action, which is one of the two.
        paired = np.maximum(picked(errors, rival), picked(errors, solution.point))
        found["lead_mcse"] = units.array(paired)
    found["tied"] = (
        solution.tied if isinstance(solution.tied, xr.DataArray) else bool(solution.tied)
    )
    return xr.Dataset({name: value for name, value in found.items() if value is not None})


def _columns(spread: Spread, noun: str) -> pd.DataFrame:
    """The intervals of an outcome and of its gain, and the chance of a gain."""
    found = spread.level[["lower", "upper"]].add_prefix(f"{noun}_")
    if spread.change is None:
        return found
    names = {"lower": "gain_lower", "upper": "gain_upper"}
    names |= {"above": "prob_gain", "above_mcse": "prob_gain_mcse"}
    return found.join(spread.change[list(names)].rename(columns=names))


def actions(consequences: Consequences) -> xr.Dataset:
    """The table, with the outcomes of a list's actions. The worst of a long list have none."""
    solved = consequences.solved
    if not is_list(solved):
        return table(solved)
    summaries, found = consequences.summaries, table(solved)
    columns = [_columns(summaries.outcome, solved.problem.noun)]
    for name, spread in summaries.metrics.items():
        own = spread.level[["mean", "mcse", "lower", "upper"]].add_prefix(f"{name}_")
        columns.append(own.rename(columns={f"{name}_mean": name}))
    rows = summaries.of_compared(pd.concat(columns, axis=1)).reindex(range(found.sizes[ACTION]))
    return found.assign({name: (ACTION, values.to_numpy()) for name, values in rows.items()})


def _chosen(spreads: Mapping[str, Spread], index: str, change: str) -> pd.DataFrame:
    """A row for each spread, at the chosen action."""
    keys, rows = ["mean", "mcse", "lower", "upper"], {}
    for name, spread in spreads.items():
        rows[name] = spread.level[keys].iloc[CHOSEN].to_dict()
        if spread.change is not None:
            own = spread.change.iloc[CHOSEN]
            rows[name] |= {"baseline": spread.level["mean"].iloc[BASELINE], change: own["mean"]}
            rows[name] |= {f"{change}_{key}": own[key] for key in keys[1:]}
            rows[name][f"prob_{'gain' if change == 'gain' else 'increase'}"] = own["above"]
    return pd.DataFrame(
        list(rows.values()), pd.Index(list(rows), name=index), None if rows else keys
    )


def metrics(consequences: Consequences) -> pd.DataFrame:
    spreads = consequences.summaries.metrics if consequences.metrics else {}
    return _chosen(spreads, "metric", "change")


def outcome_groups(consequences: Consequences) -> dict[str, xr.Dataset]:
    outcome = _chosen(consequences.summaries.candidates, "candidate", "gain").to_xarray()
    return {"outcome": outcome.squeeze(drop=True), "metrics": metrics(consequences).to_xarray()}


def summary(consequences: Consequences) -> pd.DataFrame:
    solved, summaries = consequences.solved, consequences.summaries
    if is_list(solved):
        return actions(consequences).to_dataframe().sort_values("regret", kind="stable")
    frame = _numbers_frame(solved)
    if summaries.units is not None and len(frame) == solved.solution.units.size:
        own = _columns(summaries.units, solved.problem.noun).reindex(range(len(frame)))
    elif not frame.index.names[0]:
        own = _columns(summaries.outcome, solved.problem.noun).iloc[[CHOSEN]]
    else:
        return frame
    return frame.assign(**{name: own[name].to_numpy() for name in own})


def _numbers_frame(solved: Solved) -> pd.DataFrame:
    if is_list(solved):
        return table(solved).to_dataframe().sort_values("regret", kind="stable")
    found = numbers(solved)
    if "bound" in found.dims:
        ends = {side: found.sel(bound=side, drop=True) for side in ("lower", "upper")}
        parts = {side: end["action"] for side, end in ends.items()}
        parts |= {f"{side}_mcse": end["action_mcse"] for side, end in ends.items()}
        found = xr.Dataset(parts).merge(found.drop_dims("bound"))
    if not found.dims:
        return pd.DataFrame([{name: value.item() for name, value in found.items()}])
    return found.reset_coords(drop=True).to_dataframe()


def row_labels(frame: pd.DataFrame) -> list[str]:
    return [", ".join(map(str, x)) if isinstance(x, tuple) else str(x) for x in frame.index]


def content(consequences: Consequences) -> Content:
    solved = consequences.solved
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
    solution, frame = solved.solution, _numbers_frame(solved)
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
    solution, frame = solved.solution, _numbers_frame(solved)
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
    solution, frame = solved.solution, _numbers_frame(solved)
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


def chart(consequences: Consequences) -> Chart:
    solved = consequences.solved
    found = solved.solution.table
    if is_list(solved):
        is_curve = found[ACTION].dtype.kind in "iuf" and found.sizes[ACTION] > MOST_BARS
        return _curve(solved) if is_curve else _differences(solved)
    if "tried" in found and found["tried"].ndim == 1:
        return _curve(solved)
    return _units(solved)


def _around(name: str, value: np.ndarray, mcse: np.ndarray) -> Series:
    return Series(name, value, value - WIDTH * mcse, value + WIDTH * mcse)


def _differences(solved: Solved) -> Intervals:
    solution, baseline = solved.solution, solved.problem.baseline
    found = solution.table
    gain, mcse = -found["regret"].values, found["regret_mcse"].values
    reference, change = "the best", "Saving" if score_key(solved) == "expected_loss" else "Gain"
    if baseline is not None:
        reference = name_of(baseline)
        gain, mcse = found["gain"].values, found["gain_mcse"].values
    order = np.argsort(-gain, kind="stable")
    chosen = found[ACTION].values[found["tied"].values] if solution.tied else [solution.action]
    return Intervals(
        [name_of(label) for label in found[ACTION].values[order]],
        [_around("Gain", gain[order], mcse[order])],
        f"{change} in {score_name(solved)} over {reference}{BARS}",
        "Too close to call" if solution.tied else f"Choose {name_of(solution.action)}",
        marks=[Mark("Baseline" if baseline is not None else "", 0.0)],
        highlight=[name_of(label) for label in chosen],
        in_units=True,
    )


def _curve(solved: Solved) -> Curves:
    """The band is the error of the difference from the best, which is what decides."""
    solution, found = solved.solution, table(solved)
    x = found["tried" if "tried" in found else ACTION].values
    x, first = np.unique(x, return_index=True)
    y, mcse = (found[key].values[first] for key in (score_key(solved), "regret_mcse"))
    ends = (
        solution.as_good.values
        if solution.as_good is not None
        else [*solution.tied, solution.action]
    )
    low, high = min(ends), max(ends)
    shown = np.isfinite(y)
    if solution.as_good is not None:
        region = solved.problem.space.region  # type: ignore[union-attr]
        if not np.isfinite(region.upper - region.lower).all():
            # An open side is searched much farther than is worth seeing.
            reach = 12 * (high - low) if high - low > 1e-6 * abs(high) else max(abs(high), 1.0)
            shown &= (x >= low - reach) & (x <= high + reach)
    marks = [Mark("Chosen", float(solution.action))] + [Mark("As good", low, high)] * bool(
        high > low
    )
    if solved.problem.baseline is not None and not solution.kept_baseline:
        marks.append(Mark("Baseline", float(solved.problem.baseline)))
    x, y, mcse = x[shown], y[shown], mcse[shown]
    name = score_name(solved).capitalize()
    return Curves(
        [Curve(name, x, y, y - WIDTH * mcse, y + WIDTH * mcse)],
        "Action",
        name,
        "Too close to call" if solution.tied else f"Choose {solution.action:.4g}",
        x_marks=marks,
        in_units=True,
    )


def _units(solved: Solved) -> Intervals:
    solution, frame = solved.solution, _numbers_frame(solved)
    labels = row_labels(frame)
    if not frame.index.names[0]:
        labels = [getattr(solved.problem.ready_made, "subject", "action")]
    tied = [label for label, is_tied in zip(labels, frame["tied"], strict=True) if is_tied]
    title, axis, in_units = "Chosen actions", "Action", False
    if "lower" in frame:
        middle = (frame["lower"] + frame["upper"]) / 2
        series, axis = [Series("Interval", middle, frame["lower"], frame["upper"])], "Interval"
    elif "prob_null" in frame:
        series, axis = _by_action(frame, "prob_null"), "Probability of the null hypothesis"
    elif "expected_rank" in frame:
        series = [_around("Expected rank", frame["expected_rank"], frame["expected_rank_mcse"])]
        series, axis = [Series("Rank", frame["action"]), *series], "Rank"
    elif "as_good_lower" in frame:
        series = [Series("Action", frame["action"], frame["as_good_lower"], frame["as_good_upper"])]
        axis = "Action, and the range that is as good"
    elif "action_mcse" in frame:
        series = [_around("Action", frame["action"], frame["action_mcse"])]
    elif frame["action"].dtype.kind in "iuf":
        series = [Series("Action", frame["action"])]
    else:
        series = _by_action(frame, score_key(solved), "mcse")
        axis, in_units = score_name(solved).capitalize(), True
    if tied:
        title += f" ({len(tied):,} tied)" if solution.units.dims else " (tied)"
    axis += BARS * (
        "lower" not in frame and "as_good_lower" not in frame and series[-1].lower is not None
    )
    return Intervals(
        labels, series, axis, title, highlight=tied * (len(tied) < len(labels)), in_units=in_units
    )


def _by_action(frame: pd.DataFrame, key: str, error_key: str = "") -> list[Series]:
    """A series for each action that is taken, so that colour shows the action."""
    names = frame["action"].map(name_of)
    return [
        _around(name, frame[key].where(names == name), frame[error_key or f"{key}_mcse"])
        for name in frame[key].groupby(names.to_numpy()).mean().sort_values(ascending=False).index
    ]
