"""Where along a curve the conclusion changes."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import pandas as pd

from pmdecide.hypotheses.grid import Grid, Setting, describe
from pmdecide.hypotheses.subjects import Point

COLUMNS = ["name", "at", "lower", "upper", "before", "after", "given"]
HALVINGS = 7
MAX_REFINED = 4


def find_flips(
    grid: Grid, points: list[Point], evaluate: Callable[[Setting], Point]
) -> pd.DataFrame:
    """Along the first axis, for each combination of the others. The first few are bisected.

    Points that are too close to call can't show a flip, but they can lie inside one.
    """
    name, settings = next(iter(grid.values)), grid.settings
    axis, rows = grid.axis(name), list[list[object]]()
    for line in np.arange(len(points)).reshape(len(axis), -1).T:
        clear = [i for i in np.argsort(axis) if not points[line[i]].is_tied]
        for low, high in pairwise(clear):
            before, after = points[line[low]].verdict, points[line[high]].verdict
            if before == after:
                continue
            setting, lower, upper = settings[line[low]], float(axis[low]), float(axis[high])
            at = _middle(lower, upper)
            for _ in range(HALVINGS if grid.is_numeric(name) and len(rows) < MAX_REFINED else 0):
                if grid.is_whole(name):
                    at = float(np.round(at))
                if not lower < at < upper:
                    break
                point = evaluate(setting | {name: np.full(setting[name].shape, at)})
                if point.is_tied:
                    break
                lower, upper = (at, upper) if point.verdict == before else (lower, at)
                at = _middle(lower, upper)
            others = describe({n: x for n, x in setting.items() if n != name})
            rows.append([name, at, lower, upper, before, after, others])
    return pd.DataFrame(rows, columns=COLUMNS)


def _middle(lower: float, upper: float) -> float:
    return float(np.sqrt(lower * upper)) if lower > 0 else (lower + upper) / 2
