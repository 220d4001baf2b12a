"""The curvature of a density that reads its latent values through linear predictors.

Generalised linear mixed models are of that kind, and so are latent Gaussian models. Each term of
the density is a sum over rows of a function of one linear predictor, so minus the Hessian is
Lambda' Z' W Z Lambda, in the notation of lme4. Z is sparse and constant, Lambda holds scales, and W
is diagonal. For a normal term W is constant too, so its rows are summed only once. If all terms are
normal, those sums of squares and products give the density itself, and no row is visited again.

No formula is needed: Z and Lambda are read off the graph, and W is a difference of gradients in the
predictors. That W is diagonal is not proved here, so `Laplace.design_holds` checks the result.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors, toposort
from scipy import sparse

from pmdecide.caching import cached_property
from pmdecide.inference.elimination import runs
from pmdecide.model.graph.elementwise import scalar_name
from pmdecide.model.graph.rewriting import BEFORE_GRADIENT, gradients, rewritten, substituted
from pmdecide.model.latent.linear import (
    MAX_ENTRIES,
    ONE,
    Linear,
    LinearArrays,
    NotLinearError,
    block_diagonal,
    joined,
)
from pmdecide.target import Array, Indices

# The differences that give second and third derivatives, in standard deviations of a predictor.
WEIGHT_STEP, ADJOINT_STEP = 1e-3, 0.01
# Concavity is tested this many standard deviations either side of a predictor.
CONCAVITY_SHIFTS = 2.0 ** np.arange(15)
# Where a probability nears 1, rounding moves a slope by this share. A heavy tail loses all of it.
SLOPE_ROUNDING = 1 / 3
# In nats for each standard deviation of a predictor, a slope that is as good as none.
LEVEL = 1e-6
# A normal term's rows are multiplied out once, which may take a few seconds.
MAX_NORMAL_PRODUCTS = 2e9
# With more full columns than this, it pays to set them apart for BLAS.
MANY_FULL_COLUMNS = 10
# Where parts with a larger sum of squares cancel, their products lose 1e-6, so the rows are used.
MAX_CANCELLING = 3e7
_KEEPING_THE_SUM = ("Sum", "DimShuffle", "Reshape", "SpecifyShape", "Join", "ViewOp", "Cast")
_BROADCASTING = ("Alloc", "Add", "Sub", "Neg", "Second", "Identity", "Mul")

Builder = Callable[[list[Any], Mapping[Any, Any]], Any]
"""From outputs, and more inputs with their examples, to a function of the model's inputs too."""


@dataclass(frozen=True)
class _Site:
    """A linear predictor in a term. A normal term is minus half the sum of its `form`'s squares."""

    array: Any
    form: Linear
    is_normal: bool
    term: Any
    is_data: bool


class Predictors:
    """`values` are the model's inputs, each with a first axis of length 1 or one for each point.

    Attributes
    ----------
    is_normal, is_whole
        Whether every term is normal, and whether none has a wall either, as `density` needs.
    rows, columns
        Where the entries of the precision's lower triangle are.
    scaling
        Whether Lambda may depend on each element of the hyperparameters.
    """

    def __init__(
        self,
        graph: LinearArrays,
        terms: Sequence[tuple[Any, bool]],
        hyper: Sequence[Any],
        size: int,
        build: Builder,
    ) -> None:
        """Each term says whether it is the likelihood's. Raises NotLinearError if one won't do."""
        sites, rests, self.is_whole = list[_Site](), (list[Any](), list[Any]()), True
        for term, is_data in terms:
            try:
                found = _SumOfSquares(graph).add(term, 1.0)
            except NotLinearError:
                array, self.is_whole = _predictor(graph, term), False
                sites.append(_Site(array, graph.forms[array], False, term, is_data))
                continue
            sites += [_Site(None, form, True, term, is_data) for form in found.forms]
            rests[is_data].extend(found.rest)
            self.is_whole &= not found.has_wall
        if not sites:
            raise NotLinearError
        sites.sort(key=lambda site: site.is_normal)
        self._general = [site for site in sites if not site.is_normal]
        self.is_normal, self._hyper, self._build = not self._general, hyper, build
        self._lay_out(sites, size, scale_count := sum(graph.scale_sizes))
        self._pair_up(size)

        ends = np.cumsum(graph.scale_sizes)
        used = np.unique(np.searchsorted(ends, self._factors[:, self._latent != ONE], "right"))
        read = set(ancestors([graph.scales[k] for k in used]))
        self.scaling = np.repeat([v in read for v in hyper], [prod(v.type.shape) for v in hyper])
        # The rest of the prior and of the likelihood follow the scales.
        totals = [pt.add(np.float64(0), 0.0, *rest * self.is_whole)[None] for rest in rests]
        (scales,) = rewritten([pt.concatenate([*graph.scales, *totals])], BEFORE_GRADIENT)
        self._unweighted = np.zeros((1, scale_count + len(totals)))
        weights = pt.tensor(shape=self._unweighted.shape[1:], dtype="float64")
        slopes = _flat(gradients((weights * scales).sum(), hyper))
        self._scales = build([scales, slopes], {weights: self._unweighted[0]})

    def _lay_out(self, sites: list[_Site], size: int, scale_count: int) -> None:
        """The columns of all sites side by side, those that are not normal first."""
        matrices = [site.form.matrix for site in sites]
        whole = joined([site.form for site in sites], block_diagonal(matrices), ())
        self._design, self._latent = whole.matrix, whole.latent
        self._factors = np.ascontiguousarray(whole.factors.T)
        self._is_data = np.repeat([s.is_data for s in sites], [m.shape[1] for m in matrices])
        self._to_latent = _adder(self._latent % (size + 1), size + 1)[:size]
        self._to_scales = [_adder(places, scale_count + 2) for places in self._factors]
        self._gram = block_diagonal(
            [
                _gram(m) if site.is_normal else sparse.csr_array((m.shape[1],) * 2)
                for site, m in zip(sites, matrices, strict=True)
            ]
        )
        self._lengths = self._gram.diagonal()
        self._rows = self._design[: sum(site.form.matrix.shape[0] for site in self._general)]

    def _pair_up(self, size: int) -> None:
        """Z' W Z has a number for each pair of latent columns that share a row."""
        random = Linear((), self._rows, self._latent, self._factors).without_offset()
        first, second, self._by_row = _row_products(random)
        self._squared, gram = random.power(2), self._gram.tocoo()
        is_latent = self._latent != ONE
        kept = (gram.row >= gram.col) & is_latent[gram.row] & is_latent[gram.col]
        self._first, self._second = np.r_[first, gram.row[kept]], np.r_[second, gram.col[kept]]
        self._constant = gram.data[kept]
        one, other = self._latent[self._first], self._latent[self._second]
        # Two columns of one latent value meet on the diagonal in both orders.
        self._counts = 1.0 + ((one == other) & (self._first != self._second))
        keys = np.maximum(one, other) * size + np.minimum(one, other)
        keys, self._entry = np.unique(keys, return_inverse=True)
        self.rows, self.columns = np.divmod(keys, size)

    @property
    def work(self) -> int:
        """Of `precision`."""
        shifted = 0 if self.is_normal else 2 * self._shifted.work + 2 * self._by_row.nnz
        return 6 * len(self._first) + self._scales.work + shifted

    @property
    def density_work(self) -> int:
        return self._gram.nnz + 10 * len(self._latent) + self._scales.work

    def density(
        self, values: Sequence[Array], latent: Array, power: float, *, in_hyper: bool = False
    ) -> tuple[Array, Array]:
        """At each point the log density, and its gradient in the latent values or `in_hyper`.

        It does not read the latent values in `values`.
        """
        scales = self._scales(*values, self._unweighted)[0].T
        factors, padded = scales[self._factors], self._padded(latent)
        gains = np.where(self._is_data, np.sqrt(power), 1.0)[:, None] if power != 1 else 1.0
        columns = factors.prod(axis=0) * gains
        coefficients = columns * padded
        if (self._lengths @ coefficients**2 < MAX_CANCELLING).all():
            pull = self._gram @ coefficients
            squares = np.einsum("ij,ij->j", pull, coefficients)
        else:
            residuals = self._design @ coefficients
            pull, squares = self._design.T @ residuals, np.einsum("ij,ij->j", residuals, residuals)
        rest = scales[-2] + power * scales[-1]
        value = np.where(rest == -np.inf, -np.inf, rest - squares / 2)
        if not in_hyper:
            return value, -(self._to_latent @ (pull * columns)).T
        by_scale = self._by_scale(factors, -pull * padded * gains)
        by_scale[-2:] += np.array([[1], [power]])
        return value, self._scales(*values, by_scale.T)[1]

    def precision(self, values: Sequence[Array], scale: Array, power: float) -> Array:
        """Its entries, with the likelihood to a `power`. `scale` is each latent value's spread."""
        columns = self._factors_at(values).prod(axis=0)[:, 0]
        products = self._products(values, self._spreads(columns, scale)) * self._weights(power)
        return np.bincount(self._entry, products * columns[self._first] * columns[self._second])

    def pull_back(
        self, values: Sequence[Array], scale: Array, power: float, slopes: Array
    ) -> tuple[Array, Array]:
        """From slopes in the entries to those in the hyperparameters and in the latent values."""
        factors = self._factors_at(values)
        columns = factors.prod(axis=0)[:, 0]
        first, second = columns[self._first], columns[self._second]
        spreads, slopes = self._spreads(columns, scale), slopes[self._entry] * self._weights(power)

        felt, count = slopes * self._products(values, spreads), len(columns)
        by_column = np.bincount(self._first, felt * second, count)
        by_column += np.bincount(self._second, felt * first, count)
        by_hyper = self._scales(*values, self._by_scale(factors, by_column[:, None]).T)[1][0]
        if self.is_normal:
            return by_hyper, np.zeros(len(scale))

        # A weighted sum of second derivatives is one second difference, with steps to match.
        by_weight = (slopes * first * second)[: self._by_row.shape[0]] @ self._by_row
        norm = (np.abs(by_weight) / spreads**2).max() / ADJOINT_STEP**2 + 1e-100
        signs = [sign for sign in (1, -1) if (sign * by_weight > 0).any()]
        steps = [np.sqrt(np.maximum(sign * by_weight, 0) / norm) for sign in signs]
        shifts = [0 * spreads, *steps, *(-step for step in steps)]
        weights = -norm * np.array([-2 * sum(signs), *signs, *signs])
        by_row, more = (weights @ x for x in self._after(values, shifts))
        return by_hyper + more, self._to_latent @ ((by_row @ self._rows) * columns)

    def is_concave(self, values: Sequence[Array], scale: Array) -> bool:
        """Whether each row's slope only falls, near and far. If so, the density has one mode."""
        if self.is_normal:
            return True
        spreads = self._spreads(self._factors_at(values).prod(axis=0)[:, 0], scale)
        least = np.full(len(spreads), np.nan)
        for length in np.r_[-CONCAVITY_SHIFTS[::-1], CONCAVITY_SHIFTS]:
            slopes = self._after(values, [length * spreads])[0][0]
            # Once a probability rounds to 0 or 1, Bambi and PyMC 5 leave no slope to judge.
            slopes = np.where(np.abs(slopes) * spreads < LEVEL, np.nan, slopes)
            if (slopes - least > SLOPE_ROUNDING * np.abs(least)).any():
                return False
            least = np.fmin(least, slopes)
        return True

    def gauss_newton(
        self, values: Sequence[Array], moved: Sequence[Array], latent: Array, scale: Array
    ) -> tuple[Array, Array]:
        """Minus the second derivatives that the predictors' first derivatives account for.

        `moved` are the values after small moves of the hyperparameters. The results are shaped
        (moves, moves) and (latent values, moves).
        """
        columns = self._factors_at(values).prod(axis=0)
        changes = (self._factors_at(moved).prod(axis=0) - columns) * self._padded(latent[None])
        pull = self._gram @ changes
        if not self.is_normal:
            weights = self._row_weights(values, self._spreads(columns[:, 0], scale))
            pull += self._rows.T @ (weights[:, None] * (self._rows @ changes))
        return changes.T @ pull, self._to_latent @ (columns * pull)

    def _padded(self, latent: Array) -> Array:
        """The value that each column multiplies, shaped (columns, points)."""
        return np.vstack([latent.T, np.ones(len(latent))])[self._latent]

    def _factors_at(self, values: Sequence[Array]) -> Array:
        """Shaped (factors, columns, points)."""
        return self._scales(*values, self._unweighted)[0].T[self._factors]

    def _by_scale(self, factors: Array, by_column: Array) -> Array:
        by_scale = np.zeros((self._unweighted.size, by_column.shape[1]))
        for k, adder in enumerate(self._to_scales):
            by_scale += adder @ (by_column * np.delete(factors, k, axis=0).prod(axis=0))
        return by_scale

    def _weights(self, power: float) -> Array:
        if power == 1:
            return self._counts
        return np.where(self._is_data[self._first], power, 1) * self._counts

    def _spreads(self, columns: Array, scale: Array) -> Array:
        """Of the predictors that are not normal."""
        if self.is_normal:
            return np.empty(0)
        spreads = np.sqrt(self._squared @ (columns * scale[self._latent]) ** 2)
        return np.where(spreads > 0, spreads, 1.0)

    def _products(self, values: Sequence[Array], spreads: Array) -> Array:
        """The numbers of Z' W Z."""
        if self.is_normal:
            return self._constant
        return np.concatenate([self._by_row @ self._row_weights(values, spreads), self._constant])

    def _row_weights(self, values: Sequence[Array], spreads: Array) -> Array:
        """The diagonal of W, for the predictors that are not normal."""
        steps = WEIGHT_STEP * spreads
        behind, ahead = self._after(values, [-steps, steps])[0]
        return (behind - ahead) / (2 * steps)

    def _after(self, values: Sequence[Array], shifts: list[Array]) -> list[Array]:
        """One shift at a time, since NumPy is slow on a batch of only a few."""
        results = [self._shifted(*values, shift[None]) for shift in shifts]
        return [np.vstack(each) for each in zip(*results, strict=True)]

    @cached_property
    def _shifted(self) -> Any:
        """With shifts added to the predictors: the gradients in them and in the hyperparameters."""
        ends = np.cumsum([0, *(site.form.matrix.shape[0] for site in self._general)]).tolist()
        shifts, terms = pt.tensor(shape=(ends[-1],), dtype="float64"), []
        for site, start, end in zip(self._general, ends, ends[1:], strict=False):
            shift = shifts[start:end].reshape(site.form.shape).astype(site.array.type.dtype)
            terms += substituted([site.term], {site.array: site.array + shift})
        total = pt.add(0.0, *(term.sum() for term in rewritten(terms, BEFORE_GRADIENT)))
        by_shift, *by_hyper = gradients(total, [shifts, *self._hyper])
        return self._build([by_shift, _flat(by_hyper)], {shifts: np.zeros(ends[-1])})


@dataclass
class _SumOfSquares:
    """Minus half the sum of the squares of `forms`, plus a `rest` that reads no latent value."""

    graph: LinearArrays
    forms: list[Linear] = field(default_factory=list)
    rest: list[Any] = field(default_factory=list)
    has_wall: bool = False

    def add(self, array: Any, weight: float) -> "_SumOfSquares":
        """The sum of an array's elements, times a weight."""
        graph, node = self.graph, array.owner
        if array not in graph.felt:
            self.rest.append(np.float64(weight) * array.sum(dtype="float64"))
            return self
        if array in graph.forms:
            raise NotLinearError
        kind, read, parts = type(node.op).__name__, graph.latent_inputs(node), node.inputs
        name = scalar_name(node.op) if kind == "Elemwise" else kind
        if name == "Sqr" or (name == "Pow" and self._number(parts[1]) == 2):
            if parts[0] not in graph.forms or not weight < 0:
                raise NotLinearError
            form = graph.forms[parts[0]]
            self.forms.append(form if weight == -0.5 else form.times(np.sqrt(-2 * weight)))
            return self
        if name == "Switch" and self._number(parts[2]) == -np.inf:
            # A check of the parameters, or of the support.
            self.has_wall |= parts[0] in graph.felt
            self.rest.append(pt.switch(parts[0], 0.0, -np.inf).sum())
            name, parts = "Identity", parts[1:2]
        elif name == "Mul" and len(read) == 1:
            weight *= prod(self._number(v) for v in parts if v not in read)
            parts = read
        elif name == "Mul" or name not in (*_KEEPING_THE_SUM, *_BROADCASTING):
            raise NotLinearError
        parts = [
            v
            for v in parts[name == "Second" :]
            if v.type.dtype.startswith("float") or kind == "Elemwise"
        ]
        for k, part in enumerate(parts, 1):
            copies = graph.seen[array].size / graph.seen[part].size if name in _BROADCASTING else 1
            sign = -1 if name in ("Neg", "Sub") and k == len(parts) else 1
            self.add(part, sign * copies * weight)
        return self

    def _number(self, array: Any) -> float:
        if np.size(value := self.graph.constant(array)) != 1:
            raise NotLinearError
        return float(np.ravel(value)[0])


def _predictor(graph: LinearArrays, term: Any) -> Any:
    """The one linear array through which a term reads the latent values, before it is broadcast."""
    reached, found = {term}, term if term in graph.forms else None
    for node in list(toposort([term]))[::-1]:
        if reached.isdisjoint(node.outputs):
            continue
        if found is not None and type(node.op).__name__ not in ("Elemwise", "DimShuffle"):
            break
        reached = reached.difference(node.outputs).union(graph.latent_inputs(node))
        if len(reached) == 1 and (only := next(iter(reached))) in graph.forms:
            found = only
    if found is None:
        raise NotLinearError
    return found


def _gram(matrix: sparse.csr_array) -> sparse.csr_array:
    """The matrix's transpose times itself."""
    is_full = np.bincount(matrix.indices, minlength=matrix.shape[1]) > matrix.shape[0] / 4
    if is_full.sum() <= MANY_FULL_COLUMNS:
        if (np.diff(matrix.indptr).astype(float) ** 2).sum() > MAX_NORMAL_PRODUCTS:
            raise NotLinearError
        return matrix.T.tocsr() @ matrix
    full, rest = np.flatnonzero(is_full), np.flatnonzero(~is_full)
    dense, others = matrix[:, full].toarray(), matrix[:, rest]
    across = sparse.csr_array(others.T @ dense)
    blocks = [[sparse.csr_array(dense.T @ dense), across.T], [across, _gram(others)]]
    order = np.argsort(np.r_[full, rest])
    return sparse.block_array(blocks, format="csr")[order][:, order]


def _row_products(matrix: sparse.csr_array) -> tuple[Indices, Indices, sparse.csr_array]:
    """The pairs of columns that share a row, and a matrix from the rows' weights to their sums."""
    matrix, (count, width) = matrix.sorted_indices(), matrix.shape
    rows = np.repeat(np.arange(count), np.diff(matrix.indptr))
    cells = np.arange(matrix.nnz)
    if (lengths := matrix.indptr[1:][rows] - cells).sum() > MAX_ENTRIES:
        raise NotLinearError
    one, other = np.repeat(cells, lengths), runs(cells, lengths)
    keys = matrix.indices[other].astype(np.intp) * width + matrix.indices[one]
    keys, pairs = np.unique(keys, return_inverse=True)
    products = matrix.data[one] * matrix.data[other], (pairs, rows[one])
    first, second = np.divmod(keys, width)
    return first, second, sparse.csr_array(products, (len(keys), count))


def _adder(places: Indices, count: int) -> sparse.csr_array:
    """The matrix that adds each row of an array into its place."""
    cells = places, np.arange(len(places))
    return sparse.csr_array((np.ones(len(places)), cells), (count, len(places)))


def _flat(arrays: Sequence[Any]) -> Any:
    return pt.concatenate([array.ravel() for array in arrays])
