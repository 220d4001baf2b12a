"""Least-squares regression on polynomials or linear splines, chosen by held-out error.

It tries a few fixed bases, which suits very many independent rows of a few inputs. The search in
`stats.regression` takes many inputs and correlated draws, but 10 to 60 times as long on such rows.
"""

from dataclasses import dataclass
from functools import partial
from itertools import combinations_with_replacement
from math import comb
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.interpolate import NdBSpline

from pmdecide.batches import batches_of
from pmdecide.stats.regression import misfit
from pmdecide.stats.tails import tail_index
from pmdecide.target import Array

MAX_TERMS = 1200
"""The normal equations of this many splines are still solved at once."""
EDGE_ROWS = 30
"""The outermost pieces of a spline hold this many rows, so that none follows one row's noise."""
ROWS_PER_NEIGHBOUR, MOST_NEIGHBOURS = 4000, 100
"""A misfit is sought in neighbourhoods smaller than any spline's piece, and of bounded cost."""


@dataclass(frozen=True)
class Regression:
    """A sum of fitted parts on standardised inputs.

    Attributes
    ----------
    error
        The mean squared distance from the true conditional mean, as a share of the variance that
        is left about it: the noise of the fit, and any misfit that neighbouring residuals show.
    tail
        The tail index of the residuals' lengths.
    """

    centre: Array
    spread: Array
    parts: tuple[tuple[Any, Array], ...]
    form: str
    error: float
    tail: float

    def __call__(self, inputs: Array) -> Array:
        unit = (inputs - self.centre) / self.spread
        return np.sum([basis(unit) @ coefficients for basis, coefficients in self.parts], axis=0)


def regress(inputs: Array, values: Array) -> Regression:
    """Regress `values` (rows, outputs) on `inputs` (rows, size): a plane, or something more."""
    centre, spread = inputs.mean(axis=0), np.where(np.ptp(inputs, axis=0), inputs.std(axis=0), 1)
    unit, half = (inputs - centre) / spread, len(inputs) // 2
    plane = partial(_polynomial, degree=1)
    trend = _coefficients(plane(unit), values)
    residuals = values - plane(unit) @ trend
    best, chosen = (residuals[half:] ** 2).sum(axis=1), None
    for form, basis in _candidates(unit):
        fitted = basis(unit[half:]) @ _coefficients(basis(unit[:half]), residuals[:half])
        errors = ((residuals[half:] - fitted) ** 2).sum(axis=1)
        gain = best - errors
        if gain.mean() > 2 * gain.std() / np.sqrt(len(gain)):
            best, chosen = errors, (form, basis)
    parts, form, noise = [(plane, trend)], "linear", _noise(plane(unit), residuals)
    if chosen:
        form, basis = chosen
        parts.append((basis, _coefficients(basis(unit), residuals)))
        residuals = residuals - basis(unit) @ parts[1][1]
        # Where rows are too few to correct the plane, its noise stays.
        noise = max(noise, _noise(basis(unit), residuals))
    neighbours = int(np.clip(len(unit) // ROWS_PER_NEIGHBOUR, 1, MOST_NEIGHBOURS))
    error = noise + misfit(unit, residuals, neighbours)
    tail = tail_index(np.linalg.norm(residuals, axis=1))
    return Regression(centre, spread, tuple(parts), form, error, tail)


def _noise(design: Any, residuals: Array) -> float:
    """The fit's variance over that of the residuals, which may be far wider in a few rows.

    A fit bends to meet a far row and so hides its noise. Each residual is therefore the one that
    the row would have if it were left out.
    """
    if not residuals.any():
        return 0.0
    size = design.shape[1]
    inverse = linalg.cho_solve(_factor(design), np.eye(size))
    blocks = (design[rows] for rows in batches_of(len(residuals), size))
    leverage = np.concatenate([(block * (block @ inverse)).sum(axis=1) for block in blocks])
    squares = (residuals**2).sum(axis=1) / (1 - leverage).clip(np.finfo(float).eps) ** 2
    return float(squares @ leverage / squares.sum())


def _candidates(unit: Array) -> list[tuple[str, Any]]:
    size = unit.shape[1]
    found: list[tuple[str, Any]] = [
        (f"polynomial of degree {degree}", partial(_polynomial, degree=degree))
        for degree in (2, 3)
        if comb(size + degree, degree) <= 60
    ]
    for count in (4, 8, 16, 48, 128, 512):
        if (2 * count) ** size <= MAX_TERMS:
            knots = tuple(_knots(column, count) for column in unit.T)
            found.append(("piecewise linear", partial(_hats, knots=knots)))
    return found


def _knots(column: Array, count: int) -> Array:
    """Half follow the inputs' quantiles and half their range; all are values that occur."""
    ordered = np.sort(column)
    even = np.searchsorted(ordered, np.linspace(ordered[0], ordered[-1], count))
    places = np.append(np.linspace(0, len(column) - 1, count).astype(int), even)
    edge = min(EDGE_ROWS, len(column) // 2)
    knots = np.unique(ordered[[0, *places.clip(edge, len(column) - 1 - edge), -1]])
    knots = knots if len(knots) > 1 else knots + np.array([0.0, 1.0])
    return np.concatenate([knots[:1], knots, knots[-1:]])


def _polynomial(unit: Array, degree: int) -> Array:
    columns = np.vstack([np.ones(len(unit)), unit.T])
    terms = combinations_with_replacement(range(len(columns)), degree)
    return np.column_stack([columns[list(term)].prod(axis=0) for term in terms])


def _hats(unit: Array, knots: tuple[Array, ...]) -> Any:
    inside = unit.clip([k[0] for k in knots], [k[-1] for k in knots])
    design = NdBSpline.design_matrix(inside, knots, 1)
    shape = (len(unit), int(np.prod([len(k) - 2 for k in knots])))
    return sparse.csr_array((design.data, design.indices, design.indptr), shape=shape)


def _coefficients(design: Any, values: Array) -> Array:
    return linalg.cho_solve(_factor(design), design.T @ values)


def _factor(design: Any) -> Any:
    gram = design.T @ design
    gram = gram.toarray() if sparse.issparse(gram) else gram
    return linalg.cho_factor(gram + np.diag(1e-11 * np.diag(gram) + 1e-6))
