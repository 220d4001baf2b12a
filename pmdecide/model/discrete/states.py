"""The sum of a density over the states of discrete variables, with its gradient and draws.

Each element's range is read from its distribution. A count with no upper end gets a window, which
widens until its last term is negligible.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from math import prod
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors, toposort

from pmdecide.batches import fitting
from pmdecide.caching import cached_property
from pmdecide.errors import InputError, LimitError, ModelError
from pmdecide.inference.sparsity import find_sparsity
from pmdecide.model.audit.distribution import Distribution, kinds
from pmdecide.model.discrete.elimination import JunctionTree
from pmdecide.model.graph.function import BatchedFunction
from pmdecide.model.graph.rewriting import BEFORE_GRADIENT, GRAPH_LOCK, gradients, rewritten
from pmdecide.model.space import Space
from pmdecide.model.variables import columns_of
from pmdecide.stats.weights import log_sum
from pmdecide.streams import fixed_stream
from pmdecide.target import Array, Indices, Mask
from pmdecide.wording import listed

# The shortest window of a count. One that falls short is doubled, so this sets only the cost.
_FIRST_WINDOW = 16
# A window ends where its last term is this small beside the sum, far below any Monte Carlo error.
_LOG_NEGLIGIBLE = np.log(1e-9)
# Points far from the start at which scopes are checked, each for about the work of one sum.
_FAR_POINTS = 64
# A coordinate moves by up to this many times its size, which on the logit scale spans its range.
_FARTHEST = 10.0

# A term that reads more elements than this has more than 2**MAX_SCOPE states.
MAX_SCOPE = 32


def _stated_bounds(distribution: Distribution) -> tuple[Any, Any]:
    """Anything not listed is taken for a count, which `check_lowest` then verifies."""
    node = distribution.node
    found = kinds(node.op)
    if "BernoulliRV" in found:
        return 0, 1
    if hasattr(distribution.rv.type, "dims"):
        return 0, np.inf
    if "CategoricalRV" in found:
        return 0, node.inputs[-1].shape[-1] - 1
    if found & {"DiscreteUniformRV", "TruncatedRV"}:
        return node.inputs[-2], node.inputs[-1]
    if found & {"BinomialRV", "BetaBinomialRV"}:
        return 0, node.inputs[2]
    if found & {"MultinomialRV", "DirichletMultinomialRV"}:
        return 0, node.inputs[2].max()
    return 0, np.inf


def bounds(space: Space, names: list[str]) -> tuple[Any, Any]:
    """The lowest and highest value of each element of these variables, over all their parents."""
    extremes = np.tile(space.start, (2, 1))
    movable = {x for name, x in space.inputs.items() if name not in space.discrete_names}
    lows, highs = [], []
    for name in names:
        part, shape = space.layout.slices[name], space.layout.shapes[name]
        stated = _stated_bounds(Distribution(space.model, space.model[name]))
        tensors = space.symbolic([pt.broadcast_to(pt.as_tensor(b), shape) for b in stated])
        low, high = (v.reshape(2, -1) for v in space.function(tensors)(extremes))
        low_moves, high_moves = (movable & set(ancestors([_unshaped(t)])) for t in tensors)
        low = np.where(np.isfinite(low) & (not low_moves), low, 0).min(axis=0)
        high = np.where(not high_moves, high, np.inf).max(axis=0)
        if np.isinf(high).any():
            movable.add(space.inputs[name])
        extremes[:, part] = low, np.where(np.isinf(high), low, high)
        lows.append(np.ceil(low))
        highs.append(np.floor(high))
    return np.concatenate(lows), np.concatenate(highs)


def _unshaped(bound: Any) -> Any:
    """Without what it reads only for its shape, such as the probabilities of a Categorical."""
    return rewritten([bound], BEFORE_GRADIENT)[0]


def check_lowest(space: Space, name: str, term: Any, lowest: Any) -> None:
    """Refuse a variable that has probability below what was taken for its lowest value."""
    points = np.tile(space.start, (12, 1))
    points[:, space.layout.slices[name]] = lowest - 2 ** np.arange(len(points))[:, None]
    if np.isfinite(space.function([term])(points)[0]).any():
        raise ModelError(
            f"The discrete variable {name!r} has no known lowest value, so it can't be summed out. "
            "Write it as a Categorical, a DiscreteUniform or a count, and shift that."
        )


class StateSum:
    """The log of the sum of exp(terms) over the states of some variables, at points of `space`."""

    def __init__(
        self,
        space: Space,
        names: list[str],
        parts: Sequence[Any],
        own_terms: Mapping[str, list[Any]],
        backend: str | None,
        limit: int,
    ) -> None:
        self._space, self._names, self._backend, self._limit = space, names, backend, limit
        self._columns = columns_of(space.layout, names)
        self._discrete_size = len(columns_of(space.layout, space.discrete_names))
        self._low, high = bounds(space, names)
        for name in names:
            lowest = self._low[np.isin(self._columns, columns_of(space.layout, [name]))]
            check_lowest(space, name, own_terms[name][0], lowest)
        flat = pt.concatenate([part.astype("float64").ravel() for part in parts])
        (self._flat,) = rewritten([flat], BEFORE_GRADIENT)
        self._function = space.function([self._flat], backend)
        self._width = self._function(space.start)[0].shape[1]
        self._open, self._summed = np.isinf(high), np.ones(len(high), bool)
        # At a point far in the tail of a rate, the window would widen until memory ran out.
        if self._open.any() and limit == np.inf:
            raise InputError(
                f"Summing out {listed(names)} runs over a count with no upper bound, which only "
                "max_discrete_terms ends. Pass a finite number, or bound it with pm.Truncated."
            )
        # A count starts with a window that holds its initial value, and widens where it must.
        window = np.maximum(2 * (space.start[0, self._columns] - self._low), _FIRST_WINDOW)
        self._counts = np.where(self._open, window, high - self._low + 1).astype(np.intp)
        self._find_structure()

    def given(self, columns: Indices) -> "StateSum":
        """The sum over the other elements, with these as they are in each point."""
        twin = copy(self)
        twin._summed = ~np.isin(self._columns, columns)
        twin._counts, twin._open = (
            np.where(twin._summed, self._counts, 1),
            self._open & twin._summed,
        )
        return twin

    @property
    def work(self) -> int:
        return self._function.work * self._cost(self._counts) // max(self._width, 1)

    @property
    def _initial(self) -> Indices:
        return (self._space.start[0, self._columns] - self._low).astype(np.intp) % self._counts

    def _terms(self, points: Array, states: Indices) -> Array:
        """Shaped (points * states, terms). A state that can't be evaluated is impossible."""
        (values,) = self._function(self._rows(points, states))
        return np.where(np.isnan(values), -np.inf, values)

    def _rows(self, points: Array, states: Indices) -> Array:
        points = np.atleast_2d(points)
        rows = np.empty((points.shape[1], len(states), len(points)))
        rows[:] = points.T[:, None]
        rows[self._columns[self._summed]] = (self._low + states).T[self._summed, :, None]
        return rows.reshape(len(rows), -1).T

    def _find_structure(self) -> None:
        rng, start = fixed_stream(), self._space.start
        self._widen_until_possible(rng)
        self._tree = self._joined([()] * self._width, start, 0.3, rng)
        # A threshold may hide near the start what a term reads. Far away, parameters may also be
        # invalid and tie all elements together, so only what adds no work is taken from there.
        shape = (_FAR_POINTS, start.shape[1])
        reach = np.maximum(abs(start), 1) * _FARTHEST ** rng.uniform(-0.5, 1, shape)
        with suppress(LimitError, ModelError):
            self.learn_from(start + reach * rng.standard_normal(shape), self._cost(self._counts))

    def learn_from(self, points: Array, limit: int | None = None) -> None:
        """Add what the terms read at these points, and were not seen to read before."""
        rng, step = fixed_stream(), fitting(2 * self._cost(self._counts))
        for batch in np.split(points, range(step, len(points), step)):
            while len(batch) and len(missed := batch[~self._explains(self._tree, batch, rng)]):
                self._tree = self._joined(self._tree.scopes, missed[:1], 0.0, rng, limit)
                batch = missed[1:]

    def _joined(
        self,
        known: Sequence[tuple[int, ...]],
        point: Array,
        spread: float,
        rng: np.random.Generator,
        limit: int | None = None,
    ) -> JunctionTree:
        """The tree of the known scopes together with those that show about this point."""
        for rounds in (8, 64):
            points = point + spread * rng.standard_normal((rounds, point.shape[1]))
            found = find_scopes(self._terms, points, self._counts, self._initial, rng)
            if found is None:
                raise self._too_many("more than a billion")
            scopes = [tuple(sorted({*old, *new})) for old, new in zip(known, found, strict=True)]
            tree = JunctionTree(scopes, self._counts)
            if (cost := prod(tree.shape(self._counts)) * self._width) > (limit or self._limit):
                raise self._too_many(f"{cost:,}")
            if self._explains(tree, points[:1], rng).all():
                return tree
        raise ModelError(
            f"Some values of {listed(self._names)} make a parameter invalid for all observations "
            "at once, so they can't be summed out one by one. Bound them so that every value is "
            "valid."
        )

    def _widen_until_possible(self, rng: np.random.Generator) -> None:
        """Data may rule out all low counts, as a catch of 50 does a population below 50."""
        for _ in range(12 if self._open.any() else 0):
            states = np.vstack(
                [rng.integers(self._counts, size=(32, len(self._low))), self._counts - 1]
            )
            if np.isfinite(self._terms(self._space.start, states)).any(axis=0).all():
                return
            self._counts = np.where(self._open, 2 * self._counts, self._counts)

    def _explains(self, tree: JunctionTree, points: Array, rng: np.random.Generator) -> Mask:
        """Whether the table gives each term at other states, as it must if no scope is short."""
        table = self._table(points, self._counts, tree)
        pairs = [(term, e) for term, scope in enumerate(tree.scopes) for e in scope]
        reads = np.array(pairs, dtype=np.intp).reshape(-1, 2).T
        drawn = rng.integers(self._counts, size=(max(64 // len(points), 2), len(self._low)))
        is_explained = np.ones(len(points), dtype=bool)
        for state in (self._initial, self._counts - 1, *drawn):
            index = np.zeros((tree.colours, self._width), dtype=np.intp)
            index[tree.colour[reads[1]], reads[0]] = state[reads[1]]
            looked_up = table[(np.arange(self._width), *index)].T
            is_explained &= np.isclose(looked_up, self._terms(points, state[None])).all(axis=1)
        return is_explained

    def _too_many(self, cost: str) -> LimitError:
        return LimitError(
            f"Summing out {listed(self._names)} takes {cost} terms at each point, and the limit is "
            f"max_discrete_terms={self._limit:,}. Raise it, narrow the variables' range, or sum "
            "them out in the model. For inclusion indicators, use spike_and_slab."
        )

    def _cost(self, counts: Indices) -> int:
        return prod(self._tree.shape(counts)) * self._width

    def _table(self, points: Array, counts: Indices, tree: JunctionTree) -> Array:
        values = self._terms(points, tree.states(counts))
        return values.T.reshape(self._width, *tree.shape(counts), len(points))

    def _solved(
        self, points: Array, strict: bool = False
    ) -> Iterator[tuple[Indices, Indices, Array, Array]]:
        """Rows of `points` with their windows, the log sums of their parts, and conditionals."""
        waiting, counts = np.arange(len(points)), self._counts
        while len(waiting):
            wider = np.where(self._open, 2 * counts, counts)
            can_widen = self._cost(wider) <= self._limit
            step, unfinished = fitting(2 * self._cost(counts)), []
            for rows in np.split(waiting, range(step, len(waiting), step)):
                table = self._table(points[rows], counts, self._tree)
                parts, conditionals = self._tree.upward(table, counts)
                short = self._falls_short(conditionals, counts) & np.isfinite(parts).all(axis=0)
                if strict and short.any() and not can_widen:
                    raise self._too_many(f"more than {self._cost(counts):,}")
                short &= can_widen
                if short.any() and not strict:
                    short[short] = ~self._is_out_of_reach(points[rows[short]])
                unfinished.append(rows[short])
                if not short.all():
                    kept = ~short if short.any() else slice(None)
                    yield rows[kept], counts, parts[:, kept], conditionals[..., kept]
            waiting, counts = np.concatenate(unfinished), wider

    def _is_out_of_reach(self, points: Array) -> Mask:
        """Whether the terms still rise at the end of the widest window that the limit allows.

        No window gives the sum there, so a chain that was flung so far is not worth widening for.
        """
        counts = self._counts
        while self._cost(wider := np.where(self._open, 2 * counts, counts)) <= self._limit:
            counts = wider
        ends = np.where(self._open, counts - np.array([[2], [1]]), self._initial)
        before, last = self._terms(points, ends).sum(axis=1).reshape(2, -1)
        return last > before

    def _falls_short(self, conditionals: Array, counts: Indices) -> Any:
        """Whether a count still has probability at the end of its window, or is gaining some."""
        short = np.zeros(conditionals.shape[-1], dtype=bool)
        if self._open.any():
            joint = self._tree.downward(conditionals)
            for colour in np.unique(self._tree.colour[self._open]):
                elements = np.flatnonzero(self._open & (self._tree.colour == colour))
                ends = np.moveaxis(joint, colour + 1, 1)[
                    elements, counts[elements] - np.array([[2], [1]])
                ]
                before, last = log_sum(ends.reshape(2, len(elements), -1, len(short)), 2)
                short |= ((last > _LOG_NEGLIGIBLE) | (last > before)).any(axis=0)
        return short

    def value(self, points: Array, strict: bool = False) -> Array:
        value = np.empty(len(points))
        for rows, _, parts, _ in self._solved(points, strict):
            value[rows] = parts.sum(axis=0)
        return value

    def elements(self, points: Array) -> Array:
        rows, _, parts, _ = zip(*self._solved(points), strict=True)
        return np.hstack(parts).T[np.argsort(np.concatenate(rows))]

    def value_and_gradient(
        self, points: Array, factors: Array | None = None
    ) -> tuple[Array, Array]:
        """The gradient is that of the terms, averaged over the states.

        With `factors`, it is that of the sum of `elements` times them.
        """
        value, layout = np.empty(len(points)), self._space.layout
        gradient = np.empty((len(points), layout.size - self._discrete_size))
        for rows, counts, parts, conditionals in self._solved(points):
            weights = np.exp(self._tree.downward(conditionals))[self._tree.home]
            weights = weights.reshape(self._width, -1, len(rows))
            if factors is not None:
                weights *= factors[rows].T[self._tree.part, None]
            values = layout.split(self._rows(points[rows], self._tree.states(counts))).values()
            (slopes,) = self._weighted_gradient(*values, weights.reshape(self._width, -1).T)
            value[rows] = parts.sum(axis=0)
            gradient[rows] = slopes.reshape(-1, len(rows), slopes.shape[1]).sum(axis=0)
        return value, gradient

    def draw(self, points: Array, rng: np.random.Generator) -> Array:
        drawn = points.copy()
        for rows, _, _, conditionals in self._solved(points):
            states = self._low + self._tree.draw(conditionals, rng).T
            drawn[np.ix_(rows, self._columns[self._summed])] = states[:, self._summed]
        return drawn

    @cached_property
    def _weighted_gradient(self) -> BatchedFunction:
        return weighted_gradient(self._space, self._flat, self._width, self._backend)


def weighted_gradient(space: Space, flat: Any, width: int, backend: str | None) -> BatchedFunction:
    """From the values of `space` and `width` weights, to the gradient of `weights @ flat`."""
    weights = pt.tensor(dtype="float64", shape=(width,))
    smooth = [x for name, x in space.inputs.items() if name not in space.discrete_names]
    with GRAPH_LOCK:
        slopes = gradients(None, smooth, known_grads={flat: weights})
        joined = _zero_times_anything_is_zero(pt.concatenate([s.ravel() for s in slopes]), weights)
    examples = [*(x[0] for x in space.layout.split(space.start).values()), np.ones(width)]
    inputs = [*space.inputs.values(), weights]
    return BatchedFunction(inputs, [joined], examples, backend, tolerant=True)


def _zero_times_anything_is_zero(gradient: Any, weights: Any) -> Any:
    """An impossible state has weight 0 and an infinite slope, whose product would spoil a sum."""
    rebuilt = {weights: weights}
    for node in toposort([gradient]):
        if any(variable in rebuilt for variable in node.inputs):
            outputs = node.op.make_node(*(rebuilt.get(v, v) for v in node.inputs)).outputs
            if kinds(getattr(node.op, "scalar_op", None)) & {"Mul", "TrueDiv"}:
                outputs = [pt.switch(pt.isnan(outputs[0]), 0, outputs[0])]
            rebuilt.update(zip(node.outputs, outputs, strict=True))
    return rebuilt.get(gradient, gradient)


def summands(term: Any) -> Iterator[Any]:
    """Undo outer sums, which would hide that their parts read different elements."""
    node = term.owner
    if node is not None and "Sum" in kinds(node.op):
        yield from summands(node.inputs[0])
    elif node is not None and not term.ndim and "Add" in kinds(getattr(node.op, "scalar_op", None)):
        for part in node.inputs:
            yield from summands(part)
    else:
        yield term


def find_scopes(
    evaluate: Callable[[Array, Indices], Array],
    points: Array,
    counts: Indices,
    initial: Indices,
    rng: np.random.Generator,
) -> list[tuple[int, ...]] | None:
    """The elements that each term reads, or None if one reads more than `MAX_SCOPE`."""
    # The extremes show all that a switch point touches, and the start meets constraints.
    befores = [0 * counts, counts - 1, initial, *(rng.integers(counts) for _ in points[3:])]
    afters = [counts - 1, 0 * counts]
    afters += [(each + rng.integers(1, np.maximum(counts, 2))) % counts for each in befores[2:]]

    def responds(moved: Mask) -> Mask:
        has_changed: Any = False
        is_possible: Any = False
        for point, before, after in zip(points, befores, afters, strict=True):
            values = evaluate(point, np.vstack([before, np.where(moved, after, before)]))
            is_same = np.isclose(values[1:], values[0], rtol=1e-13, atol=0, equal_nan=True)
            has_changed, is_possible = has_changed | ~is_same, is_possible | np.isfinite(values[0])
        # A term that is zero wherever it was tried shows nothing, and may read everything.
        return has_changed | ~is_possible

    found = find_sparsity(responds, len(counts), MAX_SCOPE)
    if found.is_dense.any():
        return None
    return [tuple(found.inputs_of(term)) for term in range(len(found.is_dense))]
