"""The likelihood of each element of one variable, where the model's likelihood is their product.

Which element each observation reads is found by binary group testing: elements are moved by the
bits of their positions, and an observation that takes a third value reads several.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import cache, partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from scipy import sparse

from pmdecide.caching import cached_property
from pmdecide.errors import InputError, ModelError
from pmdecide.inference.sparsity import halves
from pmdecide.model.audit.distribution import kinds, random_nodes
from pmdecide.model.audit.refusals import (
    check_deterministic,
    check_likelihood,
    likelihood_note,
    roles_of,
)
from pmdecide.model.audit.transforms import images_of
from pmdecide.model.discrete.states import summands
from pmdecide.model.graph.function import BatchedFunction, evaluate
from pmdecide.model.graph.rewriting import (
    GRAPH_LOCK,
    as_tensor,
    cloned,
    rewritten,
    stand_in,
    substituted,
    typed_like,
)
from pmdecide.model.imputed import log_density_of_data
from pmdecide.model.resolve import pymc_model
from pmdecide.model.variables import Labels, parents
from pmdecide.streams import fixed_stream
from pmdecide.target import Array, Indices, Mask
from pmdecide.wording import listed

# The sizes of the probes. An observation shows its element at any size that changes it, and one
# that none changes counts as a constant. So the last are beyond any units, yet fit a float32.
PROBE_SIZES = (1.0, -1.0, 1e3, -1e3, 1e-3, 1e7, 1e-7, 1e18, -1e18, 1e36)
# Where those leave an observation impossible, this many values across the data's range are tried.
LANDMARKS = 257
# Observations are picked out of the graph if that leaves at most this share of them to compute.
WORTH_PICKING = 0.5
# A change below this share of a term is rounding. Two values agree within this share of a change.
ROUNDING, AGREEMENT = 1e-8, 1e-6
# A transform takes this to the end of its range.
FAR = 1e300


class ElementLikelihood:
    """log p(data | element), with all constants, for every element of a variable at once.

    Attributes
    ----------
    shape, size, labels
        Of the variable. Its elements are in the order of `ravel`.
    lower, upper
        The range that the variable's prior and the likelihood allow.
    has_data
        Whether any observation reads each element.
    constant
        The log likelihood of the observations that read none.
    landmarks
        Values that are worth trying, since noise of a bounded range allows few others.
    derived
        The Deterministics that the variable settles.
    """

    def __init__(
        self, model: Any, name: Any, potentials: Mapping[str, str] | None, backend: str | None
    ) -> None:
        model = pymc_model(model)
        variable = _variable(model, getattr(name, "name", name))
        roles = roles_of(model, potentials)
        scoring = [p for p in model.potentials if roles[p.name] == "likelihood"]
        check_likelihood(model)
        self.name, self.notes = str(variable.name), [likelihood_note(p) for p in scoring]
        with GRAPH_LOCK:
            self.shape = _shape_of(variable)
            self.size = int(np.prod(self.shape))
            tensor, typed = stand_in(variable, self.shape)
            known = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs} | {variable: typed}
            _check_alone(model, variable, [*model.observed_RVs, *scoring])
            terms = _terms(model, scoring, known)
            self._parts = [(name, _with_own_checks(part, tensor)) for name, part in terms]
            self.derived = Derived(model, variable, tensor, known)
            flat = [part.astype("float64").ravel() for _, part in self._parts]
            self.lower, self.upper = _stated_range(model, variable)
        self._tensor, self._backend, self._stated = tensor, backend, terms
        self._observed = [as_tensor(known[rv]) for rv in model.observed_RVs]
        self._function = self._batched(tensor, flat)
        self.labels = Labels.of(model, {self.name: np.empty(self.shape)})
        self.landmarks: list[float] = []
        self._owners, self.constant = self._find_owners()
        self.has_data = np.bincount(1 + self._owners, minlength=1 + self.size)[1:] > 0
        self._add_up = _adding_up(self._owners, self.size)
        self._narrow_range()

    def __call__(self, values: Array) -> Array:
        """From (points, size) to the same. It is minus infinity where it is undefined."""
        return self._add_up(self._terms_at(values))

    def restricted(self, chosen: Indices, rows: Indices) -> Callable[[Array], Array]:
        """The same function of the `chosen` elements alone, which `rows` numbers from 0."""
        wanted = np.flatnonzero(np.isin(self._owners, chosen))
        if np.array_equal(chosen, np.arange(self.size)):
            return self
        if len(wanted) > WORTH_PICKING * len(self._owners):
            return lambda values: self(values[:, rows])[:, chosen]
        few, parts = pt.TensorType(self._tensor.dtype, chosen.shape)(), []
        with GRAPH_LOCK:
            for (_, part), (first, shape) in zip(self._parts, self._layout, strict=True):
                if len(own := wanted[(first <= wanted) & (wanted < first + np.prod(shape))]):
                    cells = np.unravel_index(own - first, shape) if shape else ()
                    picked = _picked(part, cells, self._tensor, few, rows.reshape(self.shape))
                    parts.append(pt.broadcast_to(picked.astype("float64"), own.shape))
        function = self._batched(few, parts)
        add_up = _adding_up(rows[self._owners[wanted]], len(chosen))
        return lambda values: add_up(np.fmax(function(values)[0], -np.inf))

    def element(self, position: int) -> str:
        """Such as ``effect[BRCA1]``."""
        cell = zip(self.labels.dims[self.name], np.unravel_index(position, self.shape), strict=True)
        return f"{self.name}[{', '.join(str(self.labels.coords[d][i]) for d, i in cell)}]"

    def _batched(self, tensor: Any, parts: Sequence[Any]) -> BatchedFunction:
        example = np.full(tensor.type.shape, self._inside(0.4))
        terms = pt.concatenate(parts)
        return BatchedFunction([tensor], [terms], [example], self._backend, tolerant=True)

    def _terms_at(self, values: Array) -> Array:
        (terms,) = self._function(values.reshape(len(values), *self.shape))
        return np.fmax(terms, -np.inf)

    def _inside(self, offset: Any) -> Any:
        """A value within the range, which rises or falls with the size of `offset`."""
        if np.isfinite([self.lower, self.upper]).all():
            return self.lower + (self.upper - self.lower) * np.abs(offset) / (1 + np.abs(offset))
        if np.isfinite(self.lower):
            return self.lower + np.abs(offset)
        return self.upper - np.abs(offset) if np.isfinite(self.upper) else offset

    def _find_owners(self) -> tuple[Indices, float]:
        """The element that each term reads, or -1, and the sum of the terms that read none."""
        rng = fixed_stream()
        first, shape = self._layout[-1]
        best = np.full(first + int(np.prod(shape)), -np.inf)
        owners = np.full(len(best), -1)
        for turn, pair in enumerate(self._probes(rng, best)):
            ends = self._terms_at(pair)
            np.maximum(best, ends.max(axis=0), out=best)
            change = np.abs(ends[1] - ends[0])
            moves = change > ROUNDING * np.abs(ends).min(axis=0)
            # A matrix product spreads one element's overflow, or a far one's rounding, to all.
            moves &= (owners < 0) | np.isfinite(ends).all(axis=0) & (turn < len(PROBE_SIZES))
            slack = AGREEMENT * np.minimum(change, 1 + np.abs(ends).min(axis=0))
            has_moved = partial(self._compare, pair, ends, slack)
            if (new := moves & (owners < 0)).any():
                positions = np.zeros(len(best), np.intp)
                for bit, half in enumerate(halves(self.size)):
                    stays, follows = has_moved(half)
                    self._refuse_coupled(new & ~stays & ~follows)
                    positions += follows * (1 << bit)
                self._refuse_coupled(new & (positions >= self.size))
                owners[new] = positions[new]
            # A random pool checks what the bits gave, and shows ties that begin only at this size.
            stays, follows = has_moved(moved := rng.random(self.size) < 0.5)
            self._refuse_coupled(moves & ~np.where(moved[owners], follows, stays))
            if (owners >= 0).all():
                break
        if not np.isfinite(best).all():
            raise ModelError(
                f"The likelihood of {self._place(int(np.argmin(np.isfinite(best))))} is zero or "
                f"undefined at every value of {self.name!r} that was tried. Check that "
                "observation. If its noise has a narrow range, use a distribution with tails."
            )
        if (owners < 0).all():
            raise _unread_error(self.name)
        return owners, float(best[owners < 0].sum())

    def _probes(self, rng: np.random.Generator, best: Array) -> Iterator[Array]:
        """Pairs of values for every element. `best` holds each term's highest value so far."""
        shares = rng.uniform([[0.1], [0.6]], [[0.4], [0.9]], (2, self.size))
        yield from (self._inside(size * shares) for size in PROBE_SIZES)
        # Uniform noise is level wherever it is possible, so it shows only beside a far value.
        far = self._inside(max(PROBE_SIZES) * shares[1])
        yield from (np.array([self._inside(size * shares[0]), far]) for size in PROBE_SIZES)
        if np.isfinite(best).all():
            return
        self._refuse_invalid_constants()
        data = np.concatenate([[0.0], *(x.ravel() for x in evaluate(self._observed))])
        data = data[np.isfinite(data)].clip(self.lower, self.upper)
        self.landmarks = np.linspace(data.min(), data.max(), LANDMARKS).tolist()
        for value in self.landmarks:
            near = np.full(self.size, value)
            if (np.isfinite(self._terms_at(near[None])[0]) & ~np.isfinite(best)).any():
                yield np.array([near, far])

    def _compare(self, pair: Array, ends: Array, slack: Array, moved: Mask) -> Mask:
        """Whether each term is as at the first probe, and as at the second, with some moved."""
        found = self._terms_at(np.where(moved, pair[1], pair[0])[None])[0]
        return (found == ends) | (np.abs(found - ends) <= slack)

    def _narrow_range(self) -> None:
        """A Deterministic states no range, but a rate's likelihood ends at 0, a chance's at 1."""

        def is_impossible(*values: float) -> bool:
            found = (self(np.full((1, self.size), value))[0] for value in values)
            return all(np.isneginf(each[self.has_data]).all() for each in found)

        if self.lower < 0 < self.upper and is_impossible(-1e-9, -1.0, -1e3):
            self.lower = 0.0
        if self.lower < 1 < self.upper and is_impossible(1 + 1e-9, 2.0, 1e3, 1e9):
            self.upper = 1.0

    @cached_property
    def _layout(self) -> list[tuple[int, tuple[int, ...]]]:
        """Where the terms of each part start, and its shape."""
        example = {self._tensor: pt.zeros(self.shape, self._tensor.dtype)}
        shapes = evaluate(substituted([part.shape for _, part in self._stated], example))
        starts = np.cumsum([0, *(int(np.prod(shape)) for shape in shapes[:-1])])
        return [(int(at), tuple(shape)) for at, shape in zip(starts, shapes, strict=True)]

    def _place(self, term: int) -> str:
        """The observation that a term scores."""
        index = int(np.searchsorted([first for first, _ in self._layout], term, side="right")) - 1
        name, (first, shape) = self._parts[index][0], self._layout[index]
        cell = np.unravel_index(term - first, shape)
        return repr(name) + (f" at position {', '.join(map(str, cell))}" if shape else "")

    def _refuse_coupled(self, is_coupled: Mask) -> None:
        if is_coupled.any():
            raise ModelError(
                f"The likelihood of {self._place(int(is_coupled.argmax()))} reads several elements "
                f"of {self.name!r}, so they can't be integrated out one by one. Give each element "
                "observations of its own, such as an estimate with its standard error. For "
                "coefficients of one regression, use empirical_bayes or spike_and_slab."
            )

    def _refuse_invalid_constants(self) -> None:
        for name, part in self._stated:
            for node in filter(_is_check, toposort([part])):
                fixed = [c for c in _conditions(node) if self._tensor not in set(ancestors([c]))]
                for holds in evaluate(fixed) if fixed else ():
                    if not holds.all():
                        cell = ", ".join(map(str, np.unravel_index(holds.argmin(), holds.shape)))
                        raise ModelError(
                            f"{name!r} needs {node.op.msg}, which fails"
                            + f" at position {cell}" * (holds.size > 1)
                            + ". Correct that value, or leave the observation out."
                        )


class Derived:
    """The Deterministics that one variable settles, on a copy of today's data."""

    def __init__(self, model: Any, variable: Any, tensor: Any, known: dict[Any, Any]) -> None:
        sources = {*model.free_RVs, *known}
        settled = [
            v
            for v in model.deterministics
            if variable in (read := set(parents(v, sources))) and read <= set(known)
        ]
        graphs = [as_tensor(graph) for graph in substituted(settled, known)]
        kept = {v.name: g for v, g in zip(settled, graphs, strict=True) if not random_nodes([g])}
        self._tensor, self._graphs = tensor, cloned(list(kept.values()), {tensor: tensor})
        shapes = {name: _shape_of(graph, tensor) for name, graph in kept.items()}
        self.labels = Labels.of(model, {name: np.empty(shape) for name, shape in shapes.items()})
        self.size = sum(int(np.prod(shape)) for shape in shapes.values())

    def __call__(self, values: Array) -> dict[str, Any]:
        if not self._graphs:
            return {}
        function = BatchedFunction([self._tensor], self._graphs, [values[0]])
        return dict(zip(self.labels.dims, function(values), strict=True))


def _adding_up(owners: Indices, size: int) -> Callable[[Array], Array]:
    """From terms shaped (points, terms) to each element's sum of those that it owns."""
    if np.array_equal(owners, np.arange(size)):
        return lambda terms: terms
    read = np.flatnonzero(owners >= 0)
    matrix = sparse.csr_array((np.ones(len(read)), (owners[read], read)), (size, len(owners)))
    return lambda terms: (matrix @ terms.T).T


def _picked(part: Any, cells: Sequence[Indices], tensor: Any, few: Any, rows: Indices) -> Any:
    """``part[cells]`` where `tensor` is ``few[rows]``, with the indexing moved to the inputs."""

    @cache
    def pick(variable: Any, axes: tuple[int, ...]) -> Any:
        """Each axis of `variable` runs along one of `axes` of the part, or is broadcast."""
        node, stretched = variable.owner, variable.type.broadcastable
        op: Any = node and node.op
        index = [0 if one else cells[axis] for axis, one in zip(axes, stretched, strict=True)]
        if variable is tensor:
            return few[pt.constant(rows[tuple(index)])]
        if node and tensor in ancestors([variable]):
            if isinstance(op, Elemwise) and len(node.outputs) == 1:
                return op(*(pick(x, axes) for x in node.inputs))
            if isinstance(op, DimShuffle):
                (source,), along = node.inputs, dict(zip(op.new_order, axes, strict=True))
                return pick(source, tuple(along.get(axis, 0) for axis in range(source.ndim)))
        return variable[tuple(map(pt.constant, index))] if index else variable

    (part,) = rewritten([part], ["canonicalize"])
    whole = pt.specify_shape(few[pt.constant(rows.ravel())].reshape(rows.shape), rows.shape)
    return substituted([pick(part, tuple(range(part.ndim)))], {tensor: whole})[0]


def _variable(model: Any, name: Any) -> Any:
    choices = [v.name for v in (*model.free_RVs, *model.deterministics)]
    if not isinstance(name, str):
        raise InputError(
            f"var_name is a {type(name).__name__}. Pass the name of one variable, from {choices}."
        )
    if name not in choices:
        close = get_close_matches(name, choices, 1)
        raise InputError(
            f"The model has no free variable or Deterministic {name!r}."
            + "".join(f" Did you mean {each!r}?" for each in close)
            + f" Choose from {choices}."
        )
    if not model[name].type.dtype.startswith("float"):
        raise ModelError(f"{name!r} is discrete, and every family is continuous. Name another.")
    return model[name]


def _shape_of(variable: Any, stand_in: Any = None) -> tuple[int, ...]:
    (shape,) = rewritten([as_tensor(variable).shape], ["canonicalize"])
    if stand_in is not None:
        (shape,) = substituted([shape], {stand_in: pt.ones(stand_in.type.shape, stand_in.dtype)})
    return tuple(int(length) for length in evaluate([shape])[0])


def _check_alone(model: Any, variable: Any, scored: Sequence[Any]) -> None:
    sources = {variable, *model.basic_RVs}
    read = {parent for each in scored for parent in parents(each, sources)}
    if variable not in read:
        raise _unread_error(variable.name)
    if others := [rv.name for rv in model.free_RVs if rv in read and rv is not variable]:
        raise ModelError(
            f"The likelihood also reads {listed(others)}, so the elements of {variable.name!r} are "
            f"not independent given their prior. Fix {'them' if others[1:] else 'it'} with pm.do, "
            "or pass empirical_bayes(...).model, in which the estimates are fixed. If the effect "
            "is built from these variables, make it a Deterministic and name that."
        )


def _unread_error(name: str) -> ModelError:
    return ModelError(
        f"No observation reads {name!r} itself, so the data say nothing of its elements one by "
        "one. Name the variable or Deterministic that enters the likelihood."
    )


def _terms(model: Any, potentials: Sequence[Any], known: dict[Any, Any]) -> list[tuple[str, Any]]:
    """The log density of each observed variable and Potential, element by element."""
    terms = {p.name: as_tensor(substituted([p], known)[0]) for p in potentials}
    for rv in model.observed_RVs:
        (cut,) = substituted([rv], {v: value for v, value in known.items() if v is not rv})
        terms[rv.name] = as_tensor(log_density_of_data(cut, known[rv], rv.name))
    terms = dict(zip(terms, map(_lowered, terms.values()), strict=True))
    check_deterministic(terms)
    return [(name, part) for name, term in terms.items() for part in summands(term)]


def _lowered(term: Any) -> Any:
    """Without a random variable that is read only for its shape."""
    return rewritten([term], ["canonicalize"])[0] if random_nodes([term]) else term


def _is_check(node: Any) -> bool:
    return "CheckParameterValue" in kinds(node.op)


def _conditions(check: Any) -> Iterator[Any]:
    """The arrays that PyMC has folded into a check's single condition."""
    waiting = list(check.inputs[1:])
    while waiting:
        condition = waiting.pop()
        if condition.owner and kinds(condition.owner.op) & {
            "All",
            "MakeVector",
            "ScalarFromTensor",
        }:
            waiting += condition.owner.inputs
        else:
            yield condition


def _with_own_checks(terms: Any, tensor: Any) -> Any:
    """PyMC rejects all observations for one invalid parameter. This rejects only its own."""
    rebuilt = {tensor: tensor}
    for node in toposort([terms]):
        if any(variable in rebuilt for variable in node.inputs):
            outputs = node.clone_with_new_inputs(
                [rebuilt.get(v, v) for v in node.inputs], strict=False
            ).outputs
            if _is_check(node):
                value, shared = outputs[0].owner.inputs[0], []
                for condition in _conditions(node):
                    if condition in rebuilt:
                        own = tuple(range(value.ndim, condition.ndim))
                        holds = rebuilt[condition].all(axis=own) if own else rebuilt[condition]
                        value = pt.switch(holds, value, -np.inf)
                    else:
                        shared.append(condition.all())
                outputs = [node.op(value, *shared) if shared else value]
            rebuilt.update(zip(node.outputs, outputs, strict=True))
    return rebuilt.get(terms, terms)


def _stated_range(model: Any, variable: Any) -> tuple[float, float]:
    """That of the variable's transform. An end that other variables set is left open."""
    transform = model.rvs_to_transforms.get(variable)
    if transform is None:
        return -np.inf, np.inf
    images = images_of(transform)
    if images == ["circle"]:
        return -np.pi, np.pi
    if images not in (["positive"], ["unit"], ["interval"]):
        raise ModelError(
            f"The elements of {variable.name!r} constrain each other ({transform.name}), so they "
            "can't be independent draws of one prior. Write it without that constraint."
        )
    if images == ["interval"] and hasattr(transform, "args_fn"):
        ends = transform.args_fn(*variable.owner.inputs)
    else:
        far = [typed_like(variable, np.full(_shape_of(variable), x)) for x in (-FAR, FAR)]
        ends = [transform.backward(x, *variable.owner.inputs) for x in far]
    found = []
    for end, side in zip(ends, (-np.inf, np.inf), strict=True):
        end = None if end is None else as_tensor(end) if hasattr(end, "type") else pt.constant(end)
        values = [side] if end is None or random_nodes([end]) else np.unique(evaluate([end])[0])
        if len(values) > 1:
            raise ModelError(
                f"The elements of {variable.name!r} have different bounds, so they can't share one "
                "prior. Rescale them to one range."
            )
        found.append(side if abs(values[0]) >= FAR else float(values[0]))
    return found[0], found[1]
