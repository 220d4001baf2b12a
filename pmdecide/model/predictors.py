"""The curvature of a density that reads its latent values through linear predictors.

Generalised linear mixed models are of that kind, and so are latent Gaussian models. Each term of
the density is a sum over rows of a function of one linear predictor, so minus the Hessian is
Lambda' Z' W Z Lambda, in the notation of lme4. Z is sparse and constant, Lambda holds scales, and W
is diagonal. For a normal term W is constant too, so its rows are summed only once.

No formula is needed: Z and Lambda are read off the graph, and W is a difference of gradients in the
predictors. That W is diagonal is not proved here, so `Laplace.design_holds` checks the result.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors, toposort
from scipy import sparse

from pmdecide.caching import cached_property
from pmdecide.inference.elimination import runs
from pmdecide.model.graph.elementwise import scalar_name
from pmdecide.model.graph.linear import MAX_ENTRIES, Linear, LinearArrays, NotLinearError, joined
from pmdecide.model.graph.rewriting import BEFORE_GRADIENT, gradients, rewritten, substituted
from pmdecide.target import Array, Indices

# The differences that give second and third derivatives, in standard deviations of a predictor.
WEIGHT_STEP, ADJOINT_STEP = 1e-3, 0.01
# A normal term's rows are multiplied out once, which may take a few seconds.
MAX_NORMAL_PRODUCTS = 2e9
_KEEPING_THE_SUM = {
    *("Add", "Sum", "Alloc", "Second", "Identity", "Cast"),
    *("DimShuffle", "Reshape", "SpecifyShape", "Join", "ViewOp"),
}

Builder = Callable[[list[Any], Mapping[Any, Any]], Any]
"""From outputs, and more inputs with their examples, to a function of the model's inputs too."""


@dataclass(frozen=True)
class _Site:
    """A linear predictor in a term. If the term is normal, it has a constant `weight`."""

    array: Any
    form: Linear
    weight: float | None
    term: Any
    is_likelihood: bool


class Predictors:
    """`values` are the model's inputs at one point, each with a first axis of length 1.

    Attributes
    ----------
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
        build: Builder,
    ) -> None:
        """Each term says whether it is the likelihood's. Raises NotLinearError if one won't do."""
        sites = [site for term in terms for site in _sites(graph, *term)]
        if not sites:
            raise NotLinearError
        sites.sort(key=lambda site: site.weight is not None)
        forms = [site.form for site in sites]
        whole = joined(forms, None, ())
        self._latent, self._factors = whole.latent, np.ascontiguousarray(whole.factors.T)
        general = [site for site in sites if site.weight is None]
        self._pair_up(sites, general)

        scales = pt.concatenate(graph.scales)
        read = set(ancestors([scales]))
        self.scaling = np.repeat([v in read for v in hyper], [prod(v.type.shape) for v in hyper])
        weights = pt.tensor(shape=(graph.scale_count,), dtype="float64")
        (scales,) = rewritten([scales], BEFORE_GRADIENT)
        self._unweighted = np.zeros((1, graph.scale_count))
        self._scales = build(
            [scales, _flat_gradient((weights * scales).sum(), hyper)],
            {weights: self._unweighted[0]},
        )
        self._shifted = _shifted(general, hyper, build) if general else None
        self._sites, self._build = sites, build

    @property
    def is_normal(self) -> bool:
        return self._shifted is None

    @property
    def work(self) -> int:
        """Of `precision`."""
        shifted = 2 * self._shifted.work + 2 * self._by_row.nnz if self._shifted else 0
        return 6 * len(self._first) + shifted

    def _pair_up(self, sites: list[_Site], general: list[_Site]) -> None:
        """Z' W Z has a number for each pair of columns of Z that share a row."""
        pairs, by_row, count = [], [], 0
        for site in sites:
            matrix = site.form.matrix
            if site.weight is None:
                first, second, products = _row_products(matrix)
                by_row.append(products)
                constant = np.zeros(len(first))
            else:
                if (np.diff(matrix.indptr).astype(float) ** 2).sum() > MAX_NORMAL_PRODUCTS:
                    raise NotLinearError
                gram = sparse.tril(matrix.T.tocsr() @ matrix, format="coo")
                first, second, constant = gram.row, gram.col, site.weight * gram.data
            is_data = np.full(len(first), site.is_likelihood)
            pairs.append((first + np.intp(count), second + np.intp(count), constant, is_data))
            count += matrix.shape[1]
        self._first, self._second, self._constant, self._is_data = map(
            np.concatenate, zip(*pairs, strict=True)
        )
        if general:
            self._by_row = sparse.csr_array(sparse.block_diag(by_row, "csr"))
            self._design = sparse.csr_array(
                sparse.block_diag([site.form.matrix for site in general], "csr")
            )
            self._squared = self._design.power(2)
        one, other = self._latent[self._first], self._latent[self._second]
        # Two columns of one latent value meet on the diagonal in both orders.
        self._counts = 1.0 + ((one == other) & (self._first != self._second))
        size = self._latent.max() + 1
        keys = np.maximum(one, other) * size + np.minimum(one, other)
        keys, self._entry = np.unique(keys, return_inverse=True)
        self.rows, self.columns = np.divmod(keys, size)

    def precision(self, values: Sequence[Array], scale: Array, power: float) -> Array:
        """Its entries, with the likelihood to a `power`. `scale` is each latent value's spread."""
        columns = self._factors_at(values).prod(axis=0)
        products = self._products(values, self._spreads(columns, scale)) * self._weights(power)
        return np.bincount(self._entry, products * columns[self._first] * columns[self._second])

    def pull_back(
        self, values: Sequence[Array], scale: Array, power: float, slopes: Array
    ) -> tuple[Array, Array]:
        """From slopes in the entries to those in the hyperparameters and in the latent values."""
        factors = self._factors_at(values)
        columns = factors.prod(axis=0)
        first, second = columns[self._first], columns[self._second]
        spreads, slopes = self._spreads(columns, scale), slopes[self._entry] * self._weights(power)

        felt, count = slopes * self._products(values, spreads), len(columns)
        by_column = np.bincount(self._first, felt * second, count)
        by_column += np.bincount(self._second, felt * first, count)
        by_scale = self._unweighted.copy()
        for k, places in enumerate(self._factors):
            others = np.delete(factors, k, axis=0).prod(axis=0)
            by_scale += np.bincount(places, by_column * others, by_scale.size)
        by_hyper, by_latent = self._scales(*values, by_scale)[1][0], np.zeros(len(scale))
        if self._shifted is None:
            return by_hyper, by_latent

        # A weighted sum of second derivatives is one second difference, with steps to match.
        by_weight = (slopes * first * second)[: self._by_row.shape[0]] @ self._by_row
        norm = (np.abs(by_weight) / spreads**2).max() / ADJOINT_STEP**2 + 1e-100
        signs = [sign for sign in (1, -1) if (sign * by_weight > 0).any()]
        steps = [np.sqrt(np.maximum(sign * by_weight, 0) / norm) for sign in signs]
        shifts = np.vstack([0 * spreads, *steps, *(-step for step in steps)])
        weights = -norm * np.array([-2 * sum(signs), *signs, *signs])
        by_row, more = (weights @ x for x in self._shifted(*values, shifts))
        used = slice(self._design.shape[1])
        moved = (by_row @ self._design) * columns[used]
        return by_hyper + more, np.bincount(self._latent[used], moved, len(scale))

    def gauss_newton(
        self, values: Sequence[Array], moved: Sequence[Array], scale: Array
    ) -> tuple[Array, Array]:
        """Minus the second derivatives that the predictors' first derivatives account for.

        `moved` are the values at the same point, and then after small moves of the hyperparameters.
        The results are shaped (moves, moves) and (latent values, moves).
        """
        columns = self._factors_at(values).prod(axis=0)
        weights = self._row_weights(values, self._spreads(columns, scale))
        own, by_column = np.zeros(1), []
        for site, arrays in zip(self._sites, self._arrays(*moved), strict=True):
            changes = (arrays[1:] - arrays[0]).reshape(len(arrays) - 1, -1).T
            if site.weight is None:
                weight, weights = np.split(weights, [len(changes)])
                weighted = weight[:, None] * changes
            else:
                weighted = site.weight * changes
            own = own + changes.T @ weighted
            by_column.append(site.form.matrix.T @ weighted)
        places = self._latent, np.arange(len(columns))
        return own, sparse.csr_array((columns, places)) @ np.vstack(by_column)

    @cached_property
    def _arrays(self) -> Any:
        return self._build([site.array for site in self._sites], {})

    def _factors_at(self, values: Sequence[Array]) -> Array:
        return self._scales(*values, self._unweighted)[0][0][self._factors]

    def _weights(self, power: float) -> Array:
        return self._counts if power == 1 else np.where(self._is_data, power, 1) * self._counts

    def _spreads(self, columns: Array, scale: Array) -> Array:
        """Of the predictors that are not normal."""
        if self._shifted is None:
            return np.empty(0)
        used = slice(self._design.shape[1])
        spreads = np.sqrt(self._squared @ (columns[used] * scale[self._latent[used]]) ** 2)
        return np.where(spreads > 0, spreads, 1.0)

    def _products(self, values: Sequence[Array], spreads: Array) -> Array:
        """The numbers of Z' W Z."""
        if self._shifted is None:
            return self._constant
        products = self._by_row @ self._row_weights(values, spreads)
        return np.concatenate([products, self._constant[len(products) :]])

    def _row_weights(self, values: Sequence[Array], spreads: Array) -> Array:
        """The diagonal of W, for the predictors that are not normal."""
        if self._shifted is None:
            return spreads
        steps = WEIGHT_STEP * spreads
        behind, ahead = self._shifted(*values, np.array([-steps, steps]))[0]
        return (behind - ahead) / (2 * steps)


def _sites(graph: LinearArrays, term: Any, is_likelihood: bool) -> list[_Site]:
    try:
        found: list[tuple[Any, Any]] = _squares(graph, term, 1.0)
    except NotLinearError:
        found = [(_predictor(graph, term), None)]
    return [_Site(x, graph.forms[x], weight, term, is_likelihood) for x, weight in found]


def _squares(graph: LinearArrays, array: Any, weight: float) -> list[tuple[Any, float]]:
    """For a weighted sum of squares of linear arrays: each of those, and its curvature."""
    if array not in graph.felt or array in graph.forms:
        return []
    node = array.owner
    kind, read = type(node.op).__name__, graph.latent_inputs(node)
    name = scalar_name(node.op) if kind == "Elemwise" else kind
    if name == "Switch" and _number(graph, node.inputs[2]) == -np.inf:
        # A check of the parameters or the support, which has no curvature.
        read, name = node.inputs[1:2], "Identity"
    others, weights = [v for v in node.inputs if v not in read], [weight] * len(read)
    if name in ("Alloc", "Add", "Sub", "Second", "Identity", "Mul"):
        weights = [weight * graph.seen[array].size / graph.seen[v].size for v in read]
    if name in ("Sqr", "Pow") and read == node.inputs[:1] and read[0] in graph.forms:
        if all(_number(graph, v) == 2 for v in others):
            return [(read[0], -2 * weight)]
        raise NotLinearError
    if name == "Mul" and len(read) == 1:
        weights[0] *= np.prod([_number(graph, v) for v in others])
    elif name in ("Neg", "Sub"):
        weights[-1] *= -1 if node.inputs[-1] in read else 1
    elif name not in _KEEPING_THE_SUM:
        raise NotLinearError
    return [each for v, w in zip(read, weights, strict=True) for each in _squares(graph, v, w)]


def _number(graph: LinearArrays, array: Any) -> float:
    if np.size(value := graph.constant(array)) != 1:
        raise NotLinearError
    return float(np.ravel(value)[0])


def _predictor(graph: LinearArrays, term: Any) -> Any:
    """The one linear array through which a term reads the latent values, before it is broadcast."""
    reached, found = {term}, None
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


def _shifted(sites: list[_Site], hyper: Sequence[Any], build: Builder) -> Any:
    """With shifts added to the predictors: the gradients in those and in the hyperparameters."""
    ends = np.cumsum([0, *(site.form.matrix.shape[0] for site in sites)]).tolist()
    shifts, terms = pt.tensor(shape=(ends[-1],), dtype="float64"), []
    for site, start, end in zip(sites, ends, ends[1:], strict=False):
        shift = shifts[start:end].reshape(site.form.shape).astype(site.array.type.dtype)
        terms += substituted([site.term], {site.array: site.array + shift})
    total = pt.add(0.0, *(term.sum() for term in rewritten(terms, BEFORE_GRADIENT)))
    by_shift, *by_hyper = gradients(total, [shifts, *hyper])
    outputs = [by_shift, pt.concatenate([slope.ravel() for slope in by_hyper])]
    return build(outputs, {shifts: np.zeros(ends[-1])})


def _flat_gradient(total: Any, variables: Sequence[Any]) -> Any:
    return pt.concatenate([slope.ravel() for slope in gradients(total, variables)])
