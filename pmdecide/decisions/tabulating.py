"""A decision's numbers, as labelled arrays and tables in the user's own sign."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.decisions.actions import ACTION, Choices
from pmdecide.decisions.solving import Solved
from pmdecide.display.content import Estimate
from pmdecide.numerics.comparison import picked
from pmdecide.wording import plain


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


def summary(solved: Solved) -> pd.DataFrame:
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
