"""Draw one variable given its parents, for many rows at once and with no compiler."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pymc.pytensorf import compile as compile_function
from pymc.pytensorf import find_rng_nodes, replace_rng_nodes, reseed_rngs
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.random.basic import NormalRV
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType

from pmdecide.model.graph.function import BatchedFunction
from pmdecide.model.graph.kernels import is_array
from pmdecide.model.graph.rewriting import GRAPH_LOCK, rewritten, stand_in, substituted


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
        output = _inlined(rewritten([output], ())[0])
        nodes = _random_nodes(output)
        self.is_random = bool(nodes)
        self._draws: list[tuple[_Function, _Distribution]] = []
        inputs, examples, rng = list(inputs), list(examples), np.random.default_rng(0)
        if not all(isinstance(node.op, RandomVariable) for node in nodes):
            self._loop: _CompiledLoop | None = _CompiledLoop(inputs, output)
            self.example = self._loop([x[None] for x in examples], 1, rng)[0]
            return
        self._loop = None
        while nodes := _random_nodes(output):
            node = nodes[0]
            arguments = [v for v in node.inputs[1:] if is_array(v)]
            draw = _Function(inputs, arguments, examples, backend), _Distribution(node)
            self._draws.append(draw)
            examples.append(draw[1](draw[0]([x[None] for x in examples]), 1, rng)[0])
            inputs.append(stand_in(node.outputs[1], examples[-1].shape)[0])
            (output,) = substituted([output], {node.outputs[1]: inputs[-1]})
        self._finish = _Function(inputs, [output], examples, backend)
        self.example = self._finish([x[None] for x in examples])[0][0]

    def __call__(self, values: Sequence[Any], count: int, rng: np.random.Generator) -> Any:
        """Each value is shaped (count, ...) or (1, ...), and so is the result."""
        if self._loop is not None:
            return self._loop(values, count, rng)
        values = list(values)
        for arguments, distribution in self._draws:
            values.append(distribution(arguments(values), count, rng))
        return self._finish(values)[0]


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
        # A sampler that the user wrote may index its parameters, and so misread an extra axis.
        self._is_users = any(
            cls.__name__ in ("CustomDistRV", "SimulatorRV") for cls in type(node.op).__mro__
        ) or type(node.op).__module__.partition(".")[0] not in ("pymc", "pytensor")

    def __call__(self, arguments: list[Any], count: int, rng: np.random.Generator) -> Any:
        op = self._op
        if self._has_size:
            size, parameters = tuple(map(int, arguments[0][0])), arguments[1:]
        else:
            parameters = arguments
            pairs = zip(parameters, op.ndims_params, strict=True)
            size = np.broadcast_shapes(*(p.shape[1 : p.ndim - core] for p, core in pairs))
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
                drawn = op.rng_fn(rng, *whole, (count, *size))
            return np.asarray(drawn, op.dtype)
        asked = size if self._has_size else None
        rows = (op.rng_fn(rng, *(p[i % len(p)] for p in parameters), asked) for i in range(count))
        return np.array(list(rows), op.dtype)


class _CompiledLoop:
    """For distributions that draw in a loop: time series, and truncation by rejection."""

    def __init__(self, inputs: list[Any], output: Any) -> None:
        (output,) = replace_rng_nodes([output])
        self._generators = find_rng_nodes([output])
        self._function = compile_function(
            inputs, output, on_unused_input="ignore", allow_input_downcast=True
        )

    def __call__(self, values: Sequence[Any], count: int, rng: np.random.Generator) -> Any:
        with GRAPH_LOCK:
            reseed_rngs(self._generators, int(rng.integers(2**63)))
            rows = [self._function(*(v[i % len(v)] for v in values)) for i in range(count)]
        return np.array(rows)


def _random_nodes(output: Any) -> list[Any]:
    nodes = (node for node in toposort([output]) if any(map(is_array, node.outputs)))
    return [node for node in nodes if any(isinstance(v.type, RandomType) for v in node.inputs)]


def _inlined(output: Any) -> Any:
    """Open up PyMC's composite distributions, down to those that NumPy can draw."""
    while node := next((n for n in _random_nodes(output) if isinstance(n.op, OpFromGraph)), None):
        # PyTensor 3 freezes inner graphs, so they are rebuilt node by node and not cloned.
        outer = dict(zip(node.op.inner_inputs, node.inputs, strict=True))
        for step in toposort(node.op.inner_outputs):
            rebuilt = step.op.make_node(*(outer.get(v, v) for v in step.inputs))
            outer.update(zip(step.outputs, rebuilt.outputs, strict=True))
        inner = [outer.get(v, v) for v in node.op.inner_outputs]
        (output,) = substituted([output], dict(zip(node.outputs, inner, strict=True)))
    return output
