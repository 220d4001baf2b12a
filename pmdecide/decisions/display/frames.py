"""A decision as labelled numbers, from which `printout` and `charts` work."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.decisions.consequences import BASELINE, CHOSEN, Consequences, Spread, ranked
from pmdecide.decisions.inputs.actions import ACTION, Choices
from pmdecide.decisions.solving import Solved
from pmdecide.display.content import (
    Estimate,
)
from pmdecide.stats.comparison import picked
from pmdecide.wording import (
    ACTION_NAME,
    LABEL,
    OURS,
    Phrase,
    plain,
)


def score_sign(solved: Solved) -> float:
    """A regret is a loss, even if it is the regret of a utility."""
    return 1.0 if len(solved.problem.candidates) > 1 else solved.problem.sign


def score_name(solved: Solved) -> str:
    problem = solved.problem
    if len(problem.candidates) > 1:
        return "worst-case regret"
    return problem.criterion.name(problem.noun) if problem.criterion else f"expected {problem.noun}"


def score_key(solved: Solved) -> str:
    return "expected_loss" if score_sign(solved) > 0 else "expected_utility"


def total(solved: Solved) -> Estimate:
    return replace(
        solved.solution.total, value=score_sign(solved) * solved.solution.total.value + 0.0
    )


def table(solved: Solved) -> xr.Dataset:
    found = solved.solution.table
    if "expected_loss" not in found:
        return found
    found = found.assign(expected_loss=score_sign(solved) * found["expected_loss"])
    return found.rename(expected_loss=score_key(solved))


def is_list(solved: Solved) -> bool:
    """Whether one action was chosen from a list."""
    return ACTION in solved.solution.table.dims and not solved.solution.units.dims


def name_of(action: Any) -> str:
    return Phrase((ACTION_NAME, _shown(Choices([plain(action)]).label(np.zeros(1)))))


def chosen_name(solved: Solved) -> str:
    """As in the table, which tells apart the actions of a list that print alike."""
    solution = solved.solution
    if not is_list(solved):
        return name_of(solution.action)
    return name_of(solution.table[ACTION].values[solution.point[0]])


def baseline_name(solved: Solved) -> str:
    if not is_list(solved):
        return name_of(solved.problem.baseline)
    (position,) = solved.scorer.baseline_positions(_space(solved))
    return name_of(solved.solution.table[ACTION].values[position])


def _shown(label: str) -> str:
    """A date without its midnight."""
    return label.removesuffix(" 00:00:00")


def numbers(solved: Solved) -> xr.Dataset:
    """The action and its errors, for each unit or component."""
    solution, units = solved.solution, solved.solution.units
    action = solution.action
    if is_list(solved) and not np.isscalar(action):
        action = str(chosen_name(solved))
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
        found[units.free_name("lead")] = units.array(picked(others, rival) - behind)
        # Errors are paired with the best action, which is one of the two.
        paired = np.maximum(picked(errors, rival), picked(errors, solution.point))
        found["lead_mcse"] = units.array(paired)
    found["tied"] = (
        solution.tied if isinstance(solution.tied, xr.DataArray) else bool(solution.tied)
    )
    return xr.Dataset({name: value for name, value in found.items() if value is not None})


def outcome_columns(spread: Spread, noun: str) -> pd.DataFrame:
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
    columns = [outcome_columns(summaries.outcome, solved.problem.noun)]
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
        frame = actions(consequences).drop_dims("constraint", errors="ignore").to_dataframe()
        return frame.iloc[ranked(solved)]
    found, units = numbers(solved), solved.solution.units
    if "bound" in found.dims:
        ends = {side: found.sel(bound=side, drop=True) for side in ("lower", "upper")}
        parts = {side: end["action"] for side, end in ends.items()}
        parts |= {f"{side}_mcse": end["action_mcse"] for side, end in ends.items()}
        found = xr.Dataset(parts).merge(found.drop_dims("bound"))
    if solved.problem.baseline is not None:
        found["baseline"] = _baseline(solved)
    tables = []
    if summaries.estimated is not None:
        tables.append(summaries.estimated[["lower", "upper"]].add_prefix("posterior_"))
    if summaries.units is not None or not found.dims:
        spread = summaries.units or summaries.outcome
        tables.append(outcome_columns(spread, solved.problem.noun))
        if spread.change is not None and solved.problem.criterion is None:
            tables.append(spread.change[["mean", "mcse"]].set_axis(["gain", "gain_mcse"], axis=1))
    for own in tables:
        found.update({k: units.array(v) for k, v in own.reindex(range(units.size)).items()})
    if summaries.unit_chances is not None:
        found["prob_gain"] = found["prob_gain"].fillna(units.array(summaries.unit_chances))
    if "gain_mcse" in found and "gain_mcse" in solved.solution.table:
        for key in ("gain", "gain_mcse"):
            listed = solved.solution.table[key].values.reshape(units.size, -1)
            found[key] = found[key].fillna(units.array(picked(listed, solved.solution.point)))
    if not found.dims:
        return pd.DataFrame([{name: value.item() for name, value in found.items()}])
    return found.reset_coords(drop=True).to_dataframe()


def _space(solved: Solved) -> Any:
    """The set of actions. An estimate by a ready-made loss has none."""
    if solved.goal is not None:
        return solved.goal.space
    return Choices(solved.solution.table[ACTION].values.tolist()) if has_items(solved) else None


def _baseline(solved: Solved) -> xr.DataArray:
    """With the labels and in the form of the action."""
    space, layout = _space(solved), solved.solution.units
    if isinstance(space, Choices):
        return layout.array(space.values[solved.scorer.baseline_positions(space)])
    layout = layout if space is None else space.layout
    return layout.array(layout.flat(solved.problem.baseline, "the baseline"))


def row_labels(frame: pd.DataFrame) -> list[str]:
    def label(row: Any) -> str:
        levels = row if isinstance(row, tuple) else (row,)
        return Phrase(
            *[part for x in levels for part in ((OURS, ", "), (LABEL, _shown(str(x))))][1:]
        )

    return [*map(label, frame.index)]


def is_mean(solved: Solved) -> bool:
    """Whether the score is the mean of the outcome."""
    return solved.problem.criterion is None and len(solved.problem.candidates) == 1


def has_items(solved: Solved) -> bool:
    return ACTION in solved.solution.table.dims


def is_selection(solved: Solved, frame: pd.DataFrame) -> bool:
    """Whether each component is either taken or left."""
    if solved.goal is None or frame["action"].dtype.kind not in "biu":
        return False
    space: Any = solved.goal.space
    if has_items(solved):
        return set(space.items) == {0, 1}
    return bool((space.region.lower >= 0).all() and (space.stated_upper <= 1).all())
