"""Draw one variable given its parents, for many rows at once and with no compiler."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.custom import CustomDistRV
from pymc.distributions.multivariate import CARRV, LKJCorrRV, _LKJCholeskyCovRV
from pymc.distributions.simulator import SimulatorRV
from pymc.pytensorf import compile as compile_function
from pymc.pytensorf import find_rng_nodes, replace_rng_nodes, reseed_rngs
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.raise_op import Assert
from pytensor.tensor.random.basic import GammaRV, NormalRV, StudentTRV
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType

from pmdecide.caching import cached_property
from pmdecide.errors import ModelError
from pmdecide.model.graph.elementwise import is_library
from pmdecide.model.graph.function import BatchedFunction, ShapeError, check_shapes, stacked
from pmdecide.model.graph.reference import is_array
from pmdecide.model.graph.rewriting import GRAPH_LOCK, inlined, rewritten, stand_in, substituted
from pmdecide.streams import fixed_stream

# Its square is still finite in single precision.
FAR_BOUND = 1e18


class Forward:
    """A graph with random variables in it, as a function of `inputs` and a generator.

    Attributes
    ----------
    example
        One draw given the examples.
    is_random
        Whether the graph has any random variable of its own.
    """

    def __init__(
        self, inputs: Sequence[Any], output: Any, examples: Sequence[Any], backend: str | None
    ) -> None:
        self._inputs, self._output = list(inputs), _with_right_samplers(rewritten([output], ())[0])
        self._shapes = [example.shape for example in examples]
        output = _with_right_samplers(_inlined(self._output))
        nodes = _random_nodes(output)
        self.is_random = bool(nodes)
        self._draws: list[tuple[_Function, _Distribution]] = []
        self._finish: _Function | None = None
        if all(isinstance(node.op, RandomVariable) for node in nodes):
            self.example = self._plan(output, list(examples), backend)
        else:
            self.example = self([x[None] for x in examples], 1, fixed_stream())[0]

    def _plan(self, output: Any, examples: list[Any], backend: str | None) -> Any:
        """Each random variable in turn becomes one more input of what follows it."""
        inputs, rng = list(self._inputs), fixed_stream()
        while nodes := _random_nodes(output):
            node = nodes[0]
            arguments = [v for v in node.inputs[1:] if is_array(v)]
            draw = _Function(inputs, arguments, examples, backend), _Distribution(node)
            self._draws.append(draw)
            examples.append(draw[1](draw[0]([x[None] for x in examples]), 1, rng)[0])
            inputs.append(stand_in(node.outputs[1], examples[-1].shape)[0])
            # A later draw may take the generator that this one returns.
            drawn = dict(zip(node.outputs, [node.inputs[0], inputs[-1]], strict=True))
            (output,) = substituted([output], drawn)
        self._finish = _Function(inputs, [output], examples, backend)
        return self._finish([x[None] for x in examples])[0][0]

    def __call__(self, values: Sequence[Any], count: int, rng: np.random.Generator) -> Any:
        """Each value is shaped (count, ...) or (1, ...), and so is the result."""
        check_shapes(self._inputs, self._shapes, values)
        if self._finish is not None:
            known = list(values)
            try:
                for arguments, distribution in self._draws:
                    known.append(distribution(arguments(known), count, rng))
                return self._finish(known)[0]
            except ShapeError:
                if not self.is_random:
                    raise
        return self._loop(values, count, rng)

    @cached_property
    def _loop(self) -> "_CompiledLoop":
        """On the graph as written: once it is opened up, PyMC may fail to advance a generator."""
        return _CompiledLoop(self._inputs, self._output)


class _Function:
    """Outputs that are inputs pass straight through, and the others read only what they need."""

    def __init__(
        self, inputs: list[Any], outputs: list[Any], examples: list[Any], backend: str | None
    ) -> None:
        self._passed = [inputs.index(v) if v in inputs else None for v in outputs]
        computed = [v for v in outputs if v not in inputs]
        used = set(ancestors(computed))
        self._read = [i for i, v in enumerate(inputs) if v in used]
        read = [inputs[i] for i in self._read], [examples[i] for i in self._read]
        backend = backend if self._read else None
        self._function = BatchedFunction(read[0], computed, read[1], backend) if computed else None

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        read = [values[i] for i in self._read]
        count = max(map(len, read), default=1)
        computed = iter(self._function(*read, count=count) if self._function else ())
        return [next(computed) if i is None else values[i] for i in self._passed]


class _Distribution:
    """A random variable's own NumPy sampler, given one more leading dimension."""

    def __init__(self, node: Any) -> None:
        self._op, self._has_size = node.op, is_array(node.inputs[1])
        self._size: tuple[int, ...] | None = None
        # A sampler that the user wrote may index its parameters, and so misread an extra axis.
        self._is_users = isinstance(node.op, CustomDistRV | SimulatorRV) or not is_library(node.op)

    def __call__(self, arguments: list[Any], count: int, rng: np.random.Generator) -> Any:
        op = self._op
        if self._has_size:
            size, parameters = tuple(map(int, arguments[0][0])), arguments[1:]
        else:
            parameters = arguments
            pairs = zip(parameters, op.ndims_params, strict=True)
            size = np.broadcast_shapes(*(p.shape[1 : p.ndim - core] for p, core in pairs))
        self._size = size if self._size is None else self._size
        if size != self._size or (self._has_size and (arguments[0] != size).any()):
            raise ShapeError("The number of draws depends on a value.")
        parameters = [
            p[:1] if (p[-1] == p[0]).all() and (p == p[0]).all() else p for p in parameters
        ]
        if type(op) is NormalRV and (parameters[1] >= 0).all():
            # The same numbers as NumPy's `normal`, which is slow to broadcast its parameters.
            drawn = rng.standard_normal((count, *size))
            drawn *= parameters[1]
            drawn += parameters[0]
            return np.asarray(drawn, op.dtype)
        if not self._is_users:
            try:
                drawn = op.rng_fn(rng, *parameters, (count, *size))
            except TypeError:
                # NumPy wants a number of trials as an integer, and pm.Data(10) is a float.
                whole = [p.astype(np.int64) if (p % 1 == 0).all() else p for p in parameters]
                if len(broken := whole[0][whole[0] % 1 != 0]):
                    raise ModelError(
                        f"A {op.name} variable can't be drawn from {broken[0]:g} trials. Give it "
                        "a whole number of them."
                    ) from None
                drawn = op.rng_fn(rng, *whole, (count, *size))
            return np.asarray(drawn, op.dtype)
        asked = size if self._has_size else None
        rows = (op.rng_fn(rng, *(p[i % len(p)] for p in parameters), asked) for i in range(count))
        return np.array(list(rows), op.dtype)


class _CompiledLoop:
    """PyMC's own sampler, for time series, truncation by rejection and a random number of draws."""

    def __init__(self, inputs: list[Any], output: Any) -> None:
        self._output, (output,) = output, replace_rng_nodes([output])
        self._generators = find_rng_nodes([output])
        self._function = compile_function(
            inputs, output, on_unused_input="ignore", allow_input_downcast=True
        )

    def __call__(self, values: Sequence[Any], count: int, rng: np.random.Generator) -> Any:
        with GRAPH_LOCK:
            reseed_rngs(self._generators, int(rng.integers(2**63)))
            rows = [self._function(*(v[i % len(v)] for v in values)) for i in range(count)]
        return stacked(self._output, rows)


def is_generator(variable: Any) -> bool:
    return isinstance(variable.type, RandomType)


def is_random(node: Any) -> bool:
    return any(map(is_generator, node.inputs)) and not all(map(is_generator, node.outputs))


def _random_nodes(output: Any) -> list[Any]:
    return list(filter(is_random, toposort([output])))


def _inlined(output: Any) -> Any:
    """Open up PyMC's composite distributions, down to those that NumPy can draw."""
    return inlined([output], lambda n: isinstance(n.op, OpFromGraph) and is_random(n))[0]


def _with_right_samplers(output: Any) -> Any:
    """Ours in the place of those of PyMC's that do not draw from their own density."""
    while found := [(n, own) for n in _random_nodes(output) if (own := _sampler_for(n.op))]:
        node, own = found[0]
        (output,) = substituted([output], dict(zip(node.outputs, own(node), strict=True)))
    return output


def _sampler_for(op: Any) -> Callable[[Any], list[Any]] | None:
    if isinstance(op, CARRV):
        return _car
    if isinstance(getattr(op, "base_rv_op", None), StudentTRV):
        return _truncated_t
    # PyMC 5 gives an LKJCorr as a vector, and draws it rightly.
    if isinstance(op, LKJCorrRV) and op.ndim_supp == 2:
        return _lkj_correlation
    return _lkj_covariance if isinstance(op, _LKJCholeskyCovRV) else None


def _truncated_t(node: Any) -> list[Any]:
    """PyMC's own draws are NaN, as is its CDF of Student's t at an infinite bound."""
    bounds = [pt.clip(x, -FAR_BOUND, FAR_BOUND).astype(x.dtype) for x in node.inputs[-2:]]
    finite = node.op.make_node(*node.inputs[:-2], *bounds)
    return inlined(finite.outputs, lambda each: each.op is node.op)


def _car(node: Any) -> list[Any]:
    """A draw with the precision Q = tau (D - alpha W) of the density. PyMC's own has Q squared."""
    rng, size, mu, weights, alpha, tau, is_valid = node.inputs
    weights = weights if is_array(weights) else weights.toarray()
    weights = weights.squeeze(tuple(range(weights.ndim - 2))).astype("float64")
    roots = pt.sqrt(weights.sum(axis=0))
    eigenvalues, basis = pt.linalg.eigh(weights / pt.outer(roots, roots))
    shape = (*size, mu.shape[-1]) if is_array(size) else mu.shape
    next_rng, z = NormalRV().make_node(rng, pt.stack([*shape]), 0.0, 1.0).outputs
    scales = (tau[..., None] * (1 - alpha[..., None] * eigenvalues)) ** -0.5
    drawn = mu + (z * scales) @ basis.T / roots
    valid = Assert("-1 < alpha < 1, tau > 0, and W is a symmetric adjacency matrix")
    drawn = valid(drawn, pt.all(is_valid), pt.all(abs(alpha) < 1), pt.all(tau > 0))
    return [next_rng, drawn.astype(node.outputs[1].dtype)]


def _lkj_correlation(node: Any) -> list[Any]:
    rng, size, n, eta = node.inputs
    next_rng, factor = _lkj_factor(rng, [*size] if is_array(size) else [], n.squeeze(), eta)
    return [next_rng, factor.astype(node.outputs[1].dtype)]


def _lkj_covariance(node: Any) -> list[Any]:
    rng, n, eta, sds = node.inputs
    next_rng, factor = _lkj_factor(rng, [*sds.shape][:-1], n, eta)
    packed = (sds[..., None] * factor)[(..., *pt.tril_indices(n))]
    return [next_rng, packed.astype(node.outputs[1].dtype)]


def _lkj_factor(rng: Any, size: list[Any], n: Any, eta: Any) -> tuple[Any, Any]:
    """That of a Wishart's correlations, by Bartlett's decomposition.

    PyMC 6.3's own sampler takes eta + 1/2 for eta from the third row on.
    """
    halves = eta.squeeze().astype("float64") + (n - 1 - pt.arange(n)) / 2
    rng, below = NormalRV().make_node(rng, pt.stack([*size, n, n]), 0.0, 1.0).outputs
    rng, squares = GammaRV().make_node(rng, pt.stack([*size, n]), halves, 2.0).outputs
    rows = below * pt.tri(n, k=-1) + pt.sqrt(squares)[..., None] * pt.eye(n)
    return rng, rows / pt.sqrt((rows**2).sum(axis=-1, keepdims=True))
