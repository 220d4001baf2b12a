"""What a variable's distribution is made of, nested distributions included."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.graph.traversal import ancestors, graph_inputs, toposort
from pytensor.tensor.random.type import RandomType

from pmdecide.caching import cached_property
from pmdecide.model.graph.rewriting import GRAPH_LOCK, as_tensor, rewritten, substituted
from pmdecide.model.variables import parents

IMPROPER = {"FlatRV", "HalfFlatRV"}
WITH_ATOMS = {"CensoredRV", "_HurdleRV", "DiracDeltaRV"}
# Their densities live on a surface, which only the matching transform parameterises.
ON_A_SURFACE = {"DirichletRV", "StickBreakingWeightsRV", "ZeroSumNormalRV", "WishartRV"}
_FLATTENING = {"Clip", "Maximum", "Minimum", "ScalarMaximum", "ScalarMinimum", "Switch"}
_ROUNDING = {"Floor", "Ceil", "Trunc", "RoundHalfToEven", "RoundHalfAwayFromZero"}
_SERIES = {"RandomWalkRV", "AutoRegressiveRV", "EulerMaruyamaRV"}
_CUSTOM = {"CustomDistRV", "CustomSymbolicDistRV", "SimulatorRV"}
_LIBRARIES = {"pymc", "pytensor", "pymc_extras"}


def kinds(thing: Any) -> set[str]:
    """The names of the libraries' classes that it is of. They move between modules over time."""
    classes = type(thing).__mro__
    return {cls.__name__ for cls in classes if cls.__module__.partition(".")[0] in _LIBRARIES}


def random_nodes(outputs: Sequence[Any]) -> list[Any]:
    """Censoring and point masses use no generator, and are distributions all the same."""
    return [
        node
        for node in toposort(outputs)
        if "SymbolicRandomVariable" in kinds(node.op)
        or any(isinstance(v.type, RandomType) for v in node.inputs)
    ]


def _nested(outputs: Sequence[Any]) -> Iterator[Any]:
    for node in random_nodes(outputs):
        yield node
        yield from _nested(getattr(node.op, "inner_outputs", []))


@dataclass(frozen=True)
class Distribution:
    """One random variable of a model, cut off from the other ones."""

    model: Any
    rv: Any

    @property
    def name(self) -> str:
        return str(self.rv.name)

    @property
    def is_discrete(self) -> bool:
        return np.dtype(self.rv.type.dtype).kind != "f"

    @cached_property
    def node(self) -> Any:
        """The node that draws it. Its parameters are the model's own, unless it has named dims."""
        if not hasattr(self.rv.type, "dims"):
            return self.rv.owner
        return random_nodes([self._cut])[-1]

    @cached_property
    def parts(self) -> list[Any]:
        """The random nodes of its own graph: components, innovations and itself."""
        return list(_nested([self._cut]))

    def has(self, names: set[str]) -> bool:
        return any(kinds(node.op) & names for node in self.parts)

    @property
    def has_own_logp(self) -> bool:
        """Whether the user wrote any of its density, so that its constant is unknown."""
        return any(_is_users(node.op) for node in self.parts)

    @property
    def foreign_class(self) -> type | None:
        """The class of any part that comes from another package, such as BART."""
        ops = (node.op for node in self.parts if _is_users(node.op))
        return next((type(op) for op in ops if not kinds(op) & _CUSTOM), None)

    @property
    def has_atoms(self) -> bool:
        """Whether a continuous variable takes some values with positive probability."""
        if self.is_discrete:
            return False
        custom = [node.op for node in self.parts if "CustomSymbolicDistRV" in kinds(node.op)]
        return self.has(WITH_ATOMS) or any(
            op.inline_logprob and _flattens(op.inner_outputs) for op in custom
        )

    @property
    def has_default_start(self) -> bool:
        """Whether it is a series that starts from the Normal(0, 100) that PyMC fills in."""
        if not kinds(self.node.op) & _SERIES:
            return False
        starts = [v.owner for v in self.node.inputs if v.owner and "NormalRV" in kinds(v.owner.op)]
        scales = [[*graph_inputs([node.inputs[-1]])] for node in starts]
        return any(np.all(getattr(v, "data", 0) == 100) for inputs in scales for v in inputs)

    @cached_property
    def _cut(self) -> Any:
        above = parents(self.rv, set(self.model.basic_RVs))
        with GRAPH_LOCK:
            (cut,) = substituted([self.rv], {v: v.type(name=v.name) for v in above})
            if hasattr(cut.type, "dims"):
                (cut,) = rewritten([as_tensor(cut)], ["lower_xtensor"])
        return cut


def _is_users(op: Any) -> bool:
    if any(kind.endswith("CustomSymbolicDistRV") for kind in kinds(op)):
        return not op.inline_logprob
    return "CustomDistRV" in kinds(op) or type(op).__module__.partition(".")[0] not in _LIBRARIES


def _flattens(outputs: Sequence[Any]) -> bool:
    """Whether draws pass through a function that is constant somewhere, or none is continuous."""
    sources = random_nodes(outputs)
    drawn = {v for node in sources for v in node.outputs if not isinstance(v.type, RandomType)}
    if not any(np.dtype(v.type.dtype).kind == "f" for v in drawn):
        return True
    for node in toposort(outputs):
        names = kinds(getattr(node.op, "scalar_op", None))
        if names & (_FLATTENING | _ROUNDING) and drawn & set(ancestors(node.inputs)):
            # A choice among continuous draws is continuous.
            choices = node.inputs[1:] if "Switch" in names else node.inputs
            if names & _ROUNDING or not all(drawn & set(ancestors([c])) for c in choices):
                return True
    return False


def improper_variables(model: Any) -> list[str]:
    """The free variables whose prior is flat, or written by the user and so perhaps improper."""
    distributions = [Distribution(model, rv) for rv in model.free_RVs]
    return [d.name for d in distributions if d.has(IMPROPER) or d.has_own_logp]
