"""Refuse a posterior that reaches where its density can no longer be computed."""

import numpy as np

from pmdecide.errors import ModelError
from pmdecide.model.audited import Audited
from pmdecide.numerics.target import Array

# Logs and log odds begin to round to the edge of their support at about 37.
_FAR = 25.0
_BEYOND = 1.5
# Far coordinates of these stand for values next to a bound.
_SQUEEZED = {"positive", "unit", "interval", "simplex"}


def check_computable(audited: Audited, points: Array) -> None:
    """Follow the farthest draw of each transformed variable a little further out."""
    flat = points.reshape(points.shape[0] * points.shape[1], points.shape[2])
    for name, part in audited.layout.slices.items():
        values = flat[:, part]
        if _SQUEEZED.isdisjoint(audited.images(name)) or not values.size:
            continue
        for pick, sign in ((np.argmin, -1), (np.argmax, 1)):
            column = pick(values.min(axis=0) if sign < 0 else values.max(axis=0))
            row = pick(values[:, column])
            if sign * values[row, column] < _FAR:
                continue
            further = flat[[row]]
            further[:, part.start + column] *= _BEYOND
            if not np.isfinite(audited.periodic.log_density(further)).all():
                raise ModelError(
                    f"The posterior of {name!r} comes so close to the edge of its support that "
                    "PyMC's density underflows there, and the mass beyond is lost. Give it a prior "
                    "with less weight at the edge, such as a shape parameter of 0.1 or more."
                )
