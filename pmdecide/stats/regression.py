"""Regression: adaptive splines (Friedman's MARS), regression adjustment and a test of misfit.

The splines find the few inputs and interactions that matter among many, which a fixed basis cannot.

The adjustment is the linear one of approximate Bayesian computation. Here it only makes starting
points, so a slope that the draws leave in doubt is set to zero.
"""

from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import combinations

import numpy as np
from scipy import sparse, special
from scipy.spatial import KDTree

from pmdecide.streams import fixed_stream
from pmdecide.target import Array

# A search for neighbours grows faster than the rows, and these give a variance to about 1%.
NEIGHBOUR_ROWS = 20_000

# With fewer, least squares would add over a tenth to the noise that it is meant to remove.
FEWEST_DRAWS_A_COVARIATE = 10
# A slope counts if its R² passes four times what chance gives by this much.
LEAST_EXPLAINED = 0.02
# They bound the search's cost: its terms, those scored exactly in a step, and the factors of one.
MOST_TERMS, SHORTLIST, HIGHEST_DEGREE = 60, 48, 5
# Likewise, the combinations of outputs that choose the terms, and the inputs that may bend.
COMPONENTS, BENT_INPUTS = 4, 24
# Ranks are interpolated between this many quantiles, so they are right to 0.4%.
RANK_KNOTS = 256
# Independent rows in a local mean, which leave a quarter of the noise, and a bound on its cost.
NEAREST, MOST_NEAREST = 16, 128
HEAVY = 1.5
"""Tails are heavy where the standard deviation is this many times what the deciles imply."""


def misfit(unit: Array, residuals: Array, neighbours: int = 1) -> float:
    """The correlation of neighbours' residuals, if it is beyond chance.

    Where rows are plenty, more `neighbours` show a smaller misfit.
    """
    unit, residuals = unit[: neighbours * NEIGHBOUR_ROWS], residuals[: neighbours * NEIGHBOUR_ROWS]
    # Ties would all get one and the same neighbour.
    unit = unit + 1e-9 * fixed_stream().standard_normal(unit.shape)
    rows = np.arange(min(len(unit), NEIGHBOUR_ROWS))
    nearest = KDTree(unit).query(unit[rows], k=neighbours + 1, eps=1.0)[1][:, 1:]
    around = sum(residuals[column] for column in nearest.T) / neighbours
    products = (residuals[rows] * around).sum(axis=1)
    # Rows that are close in a chain are alike whatever the fit.
    products = products[np.abs(nearest[:, 0] - rows) > min(50, len(unit) // 50)]
    if not len(products) or products.mean() <= 6 * products.std() / np.sqrt(len(products)):
        return 0.0
    return float(products.mean() / (residuals**2).sum(axis=1).mean())


def clear_slopes(covariates: Array, draws: Array) -> Array:
    """Shaped (covariates, size), for the coordinates that follow the covariates beyond doubt."""
    count, width = covariates.shape
    centred = covariates - covariates.mean(axis=0)
    if not np.isfinite(centred).all() or FEWEST_DRAWS_A_COVARIATE * width > count:
        return np.zeros((width, draws.shape[1]))
    slopes = np.linalg.lstsq(centred, draws - draws.mean(axis=0))[0]
    explained = (centred @ slopes).var(axis=0) / (draws.var(axis=0) + 1e-300)
    return slopes * (explained > LEAST_EXPLAINED + 4 * width / count)


def adjusted_to_zero(draws: Array, covariates: Array) -> Array:
    """A coordinate that is one of the covariates keeps its spread, and stays where it is."""
    if not (slopes := clear_slopes(covariates, draws)).any():
        return draws
    moved = draws - covariates @ slopes
    return np.where(moved.std(axis=0) > 1e-6 * draws.std(axis=0), moved, draws)


@dataclass(frozen=True)
class Ranks:
    """A sample's distribution function, interpolated, with ties at their middle."""

    knots: Array
    levels: Array

    @classmethod
    def of(cls, sample: Array) -> "Ranks":
        levels = (np.arange(RANK_KNOTS) + 0.5) / RANK_KNOTS
        quantiles = np.sort(sample, axis=None)[(levels * sample.size).astype(int)]
        knots, counts = np.unique(quantiles, return_counts=True)
        return cls(knots, (counts.cumsum() - counts / 2) / RANK_KNOTS)

    def __call__(self, values: Array) -> Array:
        return np.interp(values, self.knots, self.levels)


@dataclass(frozen=True)
class Splines:
    """A plane in all the inputs, plus `terms`: products of the features at these positions.

    A feature is ``max(side * (direction - knot), 0)``, or the direction itself where side is 0.
    An input with heavy tails also enters by its normal scores, which outliers can't dominate.
    """

    heavy: dict[int, Ranks]
    centre: Array
    spread: Array
    directions: Array
    features: Array
    terms: tuple[tuple[int, ...], ...] = ()
    coefficients: Array = field(default_factory=lambda: np.empty(0))

    def unit(self, inputs: Array) -> Array:
        return (_with_scores(inputs, self.heavy) - self.centre) / self.spread

    def feature_values(self, unit: Array, which: np.ndarray | slice = slice(None)) -> Array:
        """Shaped (feature, row)."""
        direction, knot, side = self.features[which].T
        along = (self.directions @ unit.T)[direction.astype(int)] - knot[:, None]
        return np.where(side[:, None] == 0, along, np.maximum(side[:, None] * along, 0))

    def design(self, inputs: Array) -> Array:
        unit = self.unit(inputs)
        used = sorted({feature for term in self.terms for feature in term})
        values = dict(zip(used, self.feature_values(unit, np.array(used, int)), strict=True))
        products = [reduce(np.multiply, (values[i] for i in term)) for term in self.terms]
        return np.vstack([np.ones(len(unit)), unit.T, *products]).T

    def fitted(self, inputs: Array, values: Array, weights: Array | None) -> "Splines":
        """The same terms, with the coefficients of least squares on these rows."""
        root = np.ones(len(inputs)) if weights is None else np.sqrt(weights / weights.mean())
        design = self.design(inputs) * root[:, None]
        lengths = np.linalg.norm(design, axis=0).clip(min=1e-300)
        design /= lengths
        gram = design.T @ design + 1e-11 * np.eye(len(lengths))
        solved = np.linalg.solve(gram, design.T @ (values * root[:, None])) / lengths[:, None]
        return replace(self, coefficients=solved)

    def __call__(self, inputs: Array) -> Array:
        return self.design(inputs) @ self.coefficients


def fit_splines(inputs: Array, values: Array, weights: Array | None, repeats: float) -> Splines:
    """Regress `values` (rows, outputs) on `inputs` (rows, size).

    `repeats` is how many rows tell as much as one independent row does.
    """
    return choose_splines(inputs, values, weights, repeats).fitted(inputs, values, weights)


@dataclass(frozen=True)
class Neighbours:
    """The mean of the `count` nearest rows, which follows more steps than splines have knots."""

    tree: KDTree
    spread: Array
    values: Array
    weights: Array
    count: int

    def __call__(self, inputs: Array) -> Array:
        near = self.tree.query(inputs / self.spread, k=self.count)[1].reshape(len(inputs), -1)
        shares = self.weights[near] / self.weights[near].sum(axis=1, keepdims=True)
        starts = self.count * np.arange(len(inputs) + 1)
        shape = len(inputs), len(self.values)
        return sparse.csr_array((shares.ravel(), near.ravel(), starts), shape) @ self.values


def fit_neighbours(
    inputs: Array, values: Array, weights: Array | None, repeats: float
) -> Neighbours:
    """The same regression as `fit_splines`, for one or two inputs."""
    weights = np.ones(len(inputs)) if weights is None else weights
    inputs, values, weights = (x[weights > 0] for x in (inputs, values, weights))
    spread = np.where(np.ptp(inputs, axis=0) > 0, inputs.std(axis=0), 1)
    count = int(min(NEAREST * repeats, MOST_NEAREST, len(inputs)))
    return Neighbours(KDTree(inputs / spread), spread, values, weights, count)


def choose_splines(
    inputs: Array, values: Array, weights: Array | None, repeats: float, count: int = COMPONENTS
) -> Splines:
    """The terms of that regression, which `count` combinations of the outputs choose."""
    root = np.ones(len(inputs)) if weights is None else np.sqrt(weights / weights.mean())
    bulk = np.subtract(*np.quantile(inputs, [0.9, 0.1], axis=0)) / (2 * special.ndtri(0.9))
    is_heavy = (inputs.std(axis=0) > HEAVY * bulk) & (bulk > 0)
    heavy = {int(i): Ranks.of(inputs[:, i]) for i in np.flatnonzero(is_heavy)}
    unit = _with_scores(inputs, heavy)
    # The rounding of a constant's mean would pass for a direction, and be scaled up without limit.
    varies = np.ptp(unit, axis=0) > 0
    centre = np.where(varies, unit.mean(axis=0), unit[0])
    spread = np.where(varies, unit.std(axis=0), 1)
    unit = (unit - centre) / spread
    plane = np.column_stack([np.ones(len(unit)), unit]) * root[:, None]
    targets = leading_components(values - values.mean(axis=0), count) * root[:, None]
    basis, sizes, turn = np.linalg.svd(plane, full_matrices=False)
    rank = sizes > 1e-7 * sizes[0]
    slopes = (turn[rank].T @ (basis[:, rank].T @ targets / sizes[rank, None]))[1:]
    directions = _directions(unit, slopes, targets)
    shell = Splines(heavy, centre, spread, directions, _features(directions @ unit.T))
    terms = _choose_terms(shell, unit, basis[:, rank].T, targets, root, repeats)
    return replace(shell, terms=terms)


def _with_scores(inputs: Array, heavy: dict[int, Ranks]) -> Array:
    scores = (special.ndtri(ranks(inputs[:, i])) for i, ranks in heavy.items())
    return np.column_stack([inputs, *scores])


def leading_components(centred: Array, count: int = COMPONENTS) -> Array:
    """A few combinations that hold most of the outputs' variation, which choose the terms."""
    centred = centred / (np.abs(centred).max() or 1.0)
    if centred.shape[1] > 200:
        centred = centred[:, np.linspace(0, centred.shape[1] - 1, 200).astype(int)]
    variances, axes = np.linalg.eigh(centred.T @ centred)
    kept = np.flatnonzero(variances >= 1e-6 * variances[-1])[::-1][:count]
    return centred @ axes[:, kept]


def _directions(unit: Array, slopes: Array, targets: Array) -> Array:
    """The inputs that seem to matter most, and the directions in which the plane rises."""
    size = unit.shape[1]
    bent = np.arange(size)
    if size > BENT_INPUTS:
        probes = np.column_stack([targets, (targets**2).sum(axis=1)])
        probes = (probes - probes.mean(axis=0)) / probes.std(axis=0).clip(min=1e-300)
        signal = sum(((x.T @ probes) ** 2).max(axis=1) for x in (unit, np.abs(unit)))
        bent = np.argsort(-signal)[:BENT_INPUTS]
    rising = slopes.T[:2] / (unit @ slopes[:, :2]).std(axis=0).clip(min=1e-300)[:, None]
    return np.vstack([np.eye(size)[bent], *([rising] if size > 1 else [])])


def _features(along: Array) -> Array:
    """Rows of (direction, knot, side)."""
    count = int(np.clip(40 // len(along), 3, 21))
    levels = (
        np.r_[0.02, np.arange(1, count + 1) / (count + 1), 0.98] if count > 3 else [0.1, 0.5, 0.9]
    )
    rows = [(i, 0.0, 0) for i in range(len(along))]
    for i, values in enumerate(along):
        knots = np.unique(np.quantile(values, levels, method="nearest"))
        inner = knots[(knots > values.min()) & (knots < values.max())]
        rows += [(i, knot, side) for knot in inner for side in (-1, 1)]
    return np.array(rows, float)


def _choose_terms(
    shell: Splines, unit: Array, basis: Array, targets: Array, root: Array, repeats: float
) -> tuple[tuple[int, ...], ...]:
    """Add the product that explains most, until the best is no better than the best of noise."""
    features, straight = shell.feature_values(unit), range(len(shell.directions))
    # Pairs are there to be extended, in case only a product of three inputs shows any effect.
    pairs = combinations(range(unit.shape[1]), 2) if unit.shape[1] <= 6 else ()
    parents: list[tuple[int, ...]] = [(), *((i,) for i in straight), *pairs]
    columns = np.stack([features[list(parent)].prod(axis=0) * root for parent in parents])
    quick, squares = features.astype(np.float32), (features**2).astype(np.float32)
    sizes = (columns**2).astype(np.float32) @ squares.T
    residuals = targets - basis.T @ (basis @ targets)
    terms: list[tuple[int, ...]] = []
    while len(terms) < min(MOST_TERMS, len(unit) / repeats / 20):
        if (residuals**2).sum() <= 1e-6 * (targets**2).sum():
            break
        rough = sum(((columns * r).astype(np.float32) @ quick.T) ** 2 for r in residuals.T)
        rough = np.nan_to_num(rough / sizes.clip(min=1e-30))
        best = np.argsort(-rough, axis=None)[:SHORTLIST]
        parent, feature = np.divmod(
            np.union1d(best, np.argsort(-rough[0])[:SHORTLIST]), len(features)
        )
        offers = columns[parent] * features[feature]
        before = np.einsum("kn,kn->k", offers, offers)
        offers -= offers @ basis.T @ basis
        lengths = np.einsum("kn,kn->k", offers, offers)
        lengths = np.where(lengths > 1e-9 * before, lengths, np.inf)
        gains = ((offers @ residuals) ** 2).sum(axis=1) / lengths
        # Noise is judged where each term lives, since the outputs' variance is rarely even.
        noise = repeats * (offers**2 @ (residuals**2).sum(axis=1)) / lengths
        gains[gains <= 2 * np.log(rough.size / 4 + 4) * noise] = 0
        if not gains[pick := gains.argmax()] > 0:
            break
        terms.append((*parents[parent[pick]], int(feature[pick])))
        added = offers[pick] / np.sqrt(lengths[pick])
        basis, residuals = np.vstack([basis, added]), residuals - np.outer(added, added @ residuals)
        if len(terms[-1]) < HIGHEST_DEGREE:
            column = columns[parent[pick]] * features[feature[pick]]
            parents, columns = [*parents, terms[-1]], np.vstack([columns, column])
            sizes = np.vstack([sizes, (column**2).astype(np.float32) @ squares.T])
    return tuple(terms)
