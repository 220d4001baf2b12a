"""Call a user's rule on a batch of data sets, and refuse what it must not return."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.errors import LossError, PmdecideError
from pmdecide.model.variables import Labels, Values, take
from pmdecide.numerics.shared_noise import CALLS, shares_noise
from pmdecide.rules.base import AnyRule, ModelRule, choices_of
from pmdecide.rules.rows import describe
from pmdecide.streams import stream

TRIAL_ROWS, TRIAL_CALLS = 37, 8
TRIAL_VALUES, REPEAT_VALUES = 2**18, 2**16
NOISE_ROWS, NOISE_VALUES = 400, 2**20


def trial_rows(width: int) -> int:
    return min(TRIAL_ROWS, max(4, TRIAL_VALUES // width))


@dataclass(frozen=True)
class RuleCaller:
    """A named rule, and the labels of its data. The `design` variables become coordinates."""

    name: Any
    rule: AnyRule
    labels: Labels
    design: tuple[str, ...] = ()
    action_shape: tuple[int, ...] | None = None

    def __call__(self, data: Values, rng: np.random.Generator) -> list[tuple[Any, xr.DataArray]]:
        """Pairs of a probability for each row, and an action whose first dimension is `draw`."""
        count = len(next(iter(data.values())))
        labelled = self.labels.dataset(data, {"draw": count}).set_coords(self.design)
        try:
            choices = choices_of(self.rule, labelled, rng)
        except MemoryError:
            raise
        except PmdecideError as error:
            raise type(error)(f"The rule {self.name!r} gave no action. {error}") from error
        except Exception as error:
            raise self.refusal(
                f"failed with {type(error).__name__}: {str(error).rstrip('.')}. It is given a "
                f"Dataset of {list(data)} with many data sets along 'draw', so it must work on "
                "arrays (xr.where in place of if)"
            ) from error
        return [
            (np.broadcast_to(chance, count), self._checked(action, data, count))
            for chance, action in choices
        ]

    def refusal(self, cause: str) -> LossError:
        return LossError(f"The rule {self.name!r} {cause}.")

    def _checked(self, action: Any, data: Values, count: int) -> xr.DataArray:
        if action is None or isinstance(action, xr.Dataset | dict):
            raise self.refusal(f"returned a {type(action).__name__}. Return an array of actions")
        if not isinstance(action, xr.DataArray):
            action = np.asarray(action)
            each = action.shape[:1] == (count,) and action.shape != self.action_shape
            own = [f"action_dim_{i}" for i in range(action.ndim - each)]
            action = xr.DataArray(action, dims=["draw"] * each + own)
        if "draw" not in action.dims:
            action = action.expand_dims(draw=count)
        if action.sizes["draw"] != count:
            raise self.refusal(
                f"returned {action.sizes['draw']} actions for {count} data sets. Give each one"
            )
        action = action.transpose("draw", ...).reset_coords(drop=True)
        values = action.values.reshape(count, -1)
        bad = ~np.isfinite(values) if values.dtype.kind == "f" else xr.DataArray(values).isnull()
        if bad.any():
            row = int(np.asarray(bad).any(axis=1).argmax())
            found = "NaN" if xr.DataArray(values[row]).isnull().any() else "an infinite action"
            raise self.refusal(
                f"returned {found} for the data {describe(take(data, row))}. "
                "It must give an action for every data set that the model can produce"
            )
        # Counts are lent as floats, and a loss may index with an action that was made from them.
        has_counts = any(value.dtype.kind in "iu" for value in data.values())
        if has_counts and values.dtype.kind == "f" and _is_whole(values):
            action = action.astype(np.int64)
        return action.drop_vars("draw", errors="ignore")

    def vetted(self, data: Values) -> "RuleCaller":
        """This caller with its action's shape known, once the rule has passed a trial."""
        if isinstance(self.rule, ModelRule):
            return self
        width = sum(value[0].size for value in data.values())
        count = trial_rows(width)
        rows = np.arange(count) % len(next(iter(data.values())))
        many, few = (self._flat(data, part, 0)[1].shape[1:] for part in (rows, rows[::2]))
        if many != few:
            raise self.refusal(
                f"returned the shape {many} for {count} data sets and {few} for "
                f"{len(rows[::2])}. Return one action for each data set, along the first axis"
            )
        caller = replace(self, action_shape=many)
        if not caller.is_random(take(data, rows)):
            caller._refuse_leaks(data, rows)
        elif caller._shares_noise(data, np.resize(rows, max(count, NOISE_VALUES // width))):
            raise caller._shared_noise()
        return caller

    def _shares_noise(self, data: Values, rows: Any) -> bool:
        calls = zip(
            *(self._flat(data, rows[:NOISE_ROWS], seed) for seed in range(CALLS)), strict=False
        )
        return any(shares_noise(_numbers(np.stack(column))) for column in calls)

    def _shared_noise(self) -> LossError:
        return self.refusal(
            "draws one random number for a whole batch. Draw one for each data set, as in "
            "rng.random(data.sizes['draw'])"
        )

    def _refuse_leaks(self, data: Values, rows: Any) -> None:
        """One data set's action must not depend on the others in its batch."""
        first = self._flat(data, rows, 0)
        if not all(_same(first, self._flat(data, rows, seed)) for seed in range(1, TRIAL_CALLS)):
            raise self._shared_noise()
        for part in np.array_split(np.arange(len(rows)), [2, len(rows) // 2 + 1]):
            if not _same([column[part] for column in first], self._flat(data, rows[part], 0)):
                raise self.refusal(
                    "gives a data set an action that depends on the other data sets in the batch. "
                    "Reduce over the data's own dimensions only, never over 'draw'"
                )

    def is_random(self, data: Values) -> bool:
        """Whether copies of a data set get different actions, beyond the choices that it lists."""
        if isinstance(self.rule, ModelRule):
            return False
        count = len(next(iter(data.values())))
        copies = max(2, REPEAT_VALUES // sum(value.size for value in data.values()))
        rows = np.tile(np.arange(count), copies)
        repeated = self._flat(data, rows, 0)
        return not _same(repeated, [column[rows] for column in repeated])

    def _flat(self, data: Values, rows: Any, seed: int) -> list[Any]:
        choices = self(take(data, rows), stream(seed, "rule"))
        return [np.asarray(column) for choice in choices for column in choice]


def _is_whole(values: Any) -> bool:
    return bool(((values == values.round()) & (abs(values) < 2**53)).all())


def _numbers(actions: Any) -> Any:
    if actions.dtype.kind in "biuf":
        return actions
    return np.unique(actions.astype(str), return_inverse=True)[1].reshape(actions.shape)


def _same(first: list[Any], second: list[Any]) -> bool:
    def close(a: Any, b: Any) -> bool:
        if a.shape != b.shape or a.dtype.kind != "f" or b.dtype.kind != "f":
            return np.array_equal(a, b)
        return np.allclose(a, b, rtol=1e-5, atol=1e-7 * np.abs(a).max())

    return len(first) == len(second) and all(map(close, first, second))
