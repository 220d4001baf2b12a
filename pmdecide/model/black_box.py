"""Gradients of a density that has a part which PyTensor can't differentiate."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from pmdecide.errors import ModelError
from pmdecide.model.density import Density
from pmdecide.numerics.target import Array, Target

_STEP = 1e-6
Method = Callable[[Any, Array], tuple[Array, Array]]


def or_by_differences(exact: Method) -> Method:
    """Gradients only shape proposals and moves, so an error in them biases no estimate."""

    @wraps(exact)
    def value_and_gradient(target: Any, points: Array) -> tuple[Array, Array]:
        if not vars(target).get("_lacks_gradient"):
            try:
                value, gradient = exact(target, points)
            except (NotImplementedError, ModelError):
                # If the fault is the density's own, the differences meet it again.
                target._lacks_gradient = True
            else:
                # PyTensor differentiates the body of a loop as written, which may give only NaN.
                is_possible = np.isfinite(value)
                if not is_possible.any() or not np.isnan(gradient.sum(axis=1)[is_possible]).all():
                    return value, gradient
        return _by_differences(target, points)

    return value_and_gradient


def _by_differences(target: Target, points: Array) -> tuple[Array, Array]:
    value, gradient, moved = target.log_density(points), np.empty(points.shape), points.copy()
    for i, column in enumerate(points.T):
        moved[:, i] += _STEP * (0.1 + np.abs(column))
        with np.errstate(invalid="ignore"):
            gradient[:, i] = (target.log_density(moved) - value) / (moved[:, i] - column)
        moved[:, i] = column
    return value, np.nan_to_num(gradient, posinf=0.0, neginf=0.0)


class AnyDensity(Density):
    """A `Density` that may hold a black box, such as a likelihood written in NumPy."""

    value_and_gradient = or_by_differences(Density.value_and_gradient)  # type: ignore[assignment]
