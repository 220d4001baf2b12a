"""A model's free variables as one unconstrained vector, and the way there and back."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from pymc.initial_point import make_initial_point_expression
from pymc.pytensorf import find_rng_nodes, replace_rng_nodes, reseed_rngs
from pytensor.graph.traversal import ancestors

from pmdecide.caching import cached_property
from pmdecide.model.graph.function import BatchedFunction, evaluate
from pmdecide.model.graph.rewriting import GRAPH_LOCK, as_tensor, stand_in, substituted
from pmdecide.model.variables import Layout


class Space:
    """The sampler's coordinates for a model, optionally with some `pm.Data` among them.

    Attributes
    ----------
    layout
        Where each variable sits in the vector. Names are the user's, not `tau_log__`. Discrete
        variables and data are held as floats.
    inputs
        The symbolic input for each name, in unconstrained space.
    start
        The model's initial point, shaped (1, size).
    """

    def __init__(self, model: Any, data_names: Sequence[str] = ()) -> None:
        self.model = model
        initial = dict(zip([rv.name for rv in model.free_RVs], _initial_values(model), strict=True))
        originals = {rv.name: model.rvs_to_values[rv] for rv in model.free_RVs}
        for name in data_names:
            originals[name], initial[name] = model[name], model[name].get_value()
        self.layout = Layout({name: np.shape(value) for name, value in initial.items()})
        self.start = self.layout.join({name: np.asarray(v)[None] for name, v in initial.items()})
        pairs = {name: stand_in(v, self.layout.shapes[name]) for name, v in originals.items()}
        self.inputs = {name: tensor for name, (tensor, _) in pairs.items()}
        self._replacements = {originals[name]: typed for name, (_, typed) in pairs.items()}

    @property
    def discrete_names(self) -> list[str]:
        return [name for name, x in self.inputs.items() if np.dtype(x.type.dtype).kind != "f"]

    def on_inputs(self, value_graphs: Sequence[Any]) -> list[Any]:
        """Graphs of the model's value variables, such as its log density, as tensors of ours."""
        with GRAPH_LOCK:
            return substituted([as_tensor(graph) for graph in value_graphs], self._replacements)

    def function(
        self, outputs: Sequence[Any], backend: str | None = None, *, rewrite: bool = True
    ) -> "SpaceFunction":
        """Tensors of `inputs`, as a function of points shaped (points, size).

        They are NaN where an operation raises, since a density is probed far from its mass.
        """
        return self._function(outputs, backend=backend, tolerant=True, rewrite=rewrite)

    def values_of(self, names: Iterable[str]) -> "SpaceFunction":
        """The named variables as a function of points. An operation that raises is refused."""
        return self._function(self.symbolic([self.model[name] for name in names]))

    def read_by(self, names: Iterable[str]) -> set[str]:
        """The coordinates' variables that the values of these are computed from."""
        found = set(ancestors(self.symbolic([self.model[name] for name in names])))
        return {name for name, tensor in self.inputs.items() if tensor in found}

    def _function(self, outputs: Sequence[Any], **options: Any) -> "SpaceFunction":
        examples = [value[0] for value in self.layout.split(self.start).values()]
        inputs = list(self.inputs.values())
        return SpaceFunction(self.layout, BatchedFunction(inputs, outputs, examples, **options))

    def symbolic(self, variables: Sequence[Any]) -> list[Any]:
        """Model variables, or any expressions of them, as tensors of `inputs`."""
        with GRAPH_LOCK:
            return self.on_inputs(self.model.replace_rvs_by_values(list(variables)))

    def constrain(self, points: Any, *, deterministics: bool = False) -> dict[str, Any]:
        """The value of each free variable at each point, as the user's draws would hold it."""
        names = [rv.name for rv in self.model.free_RVs]
        values = dict(zip(names, self._to_constrained(points), strict=True))
        if deterministics and self.model.deterministics:
            names = [variable.name for variable in self.model.deterministics]
            values.update(zip(names, self._to_deterministics(points), strict=True))
        return values

    def unconstrain(self, values: Mapping[str, Any]) -> Any:
        """The inverse of `constrain`. A value outside its support gives NaN or infinity."""
        data = self.layout.split(self.start)
        given = [values[name] if name in values else data[name] for name in self.inputs]
        return self.layout.join(dict(zip(self.inputs, self._from_constrained(*given), strict=True)))

    @cached_property
    def log_terms(self) -> Mapping[str, Any]:
        """The elementwise log density of each variable, Jacobian included, and each Potential."""
        model = self.model
        variables = [*model.free_RVs, *model.observed_RVs, *model.potentials]
        with GRAPH_LOCK:
            terms = self.on_inputs(model.logp(variables, jacobian=True, sum=False))
        return {variable.name: term for variable, term in zip(variables, terms, strict=True)}

    @cached_property
    def constrained_start(self) -> dict[str, Any]:
        """The initial value of each free variable, which gives its shape too."""
        return {name: value[0] for name, value in self.constrain(self.start).items()}

    @cached_property
    def _to_constrained(self) -> "SpaceFunction":
        return self.function(self.symbolic(self.model.free_RVs))

    @cached_property
    def _to_deterministics(self) -> "SpaceFunction":
        return self.values_of(variable.name for variable in self.model.deterministics)

    @cached_property
    def _from_constrained(self) -> BatchedFunction:
        model = self.model
        examples = {name: value[0] for name, value in self.layout.split(self.start).items()}
        examples.update(self.constrained_start)
        pairs = {name: stand_in(model[name], value.shape) for name, value in examples.items()}
        outputs = []
        with GRAPH_LOCK:
            for name, (_, typed) in pairs.items():
                transform = model.rvs_to_transforms.get(model[name])
                forward = (
                    transform.forward(typed, *model[name].owner.inputs) if transform else typed
                )
                outputs.append(as_tensor(forward))
            # A bound that depends on another variable must see that draw's value of it.
            known = {model[name]: typed for name, (_, typed) in pairs.items()}
            known.update({rv: model.rvs_to_values[rv] for rv in model.observed_RVs})
            outputs = substituted(outputs, known)
        return BatchedFunction([x for x, _ in pairs.values()], outputs, list(examples.values()))


class SpaceFunction:
    """A `BatchedFunction` whose inputs come joined in one vector."""

    def __init__(self, layout: Layout, function: BatchedFunction) -> None:
        self._layout, self._function, self.work = layout, function, function.work

    def __call__(self, points: Any) -> list[Any]:
        values = self._layout.split(points).values()
        return self._function(*map(_once_if_constant, values), count=len(points))


def _once_if_constant(values: Any) -> Any:
    """So that the work on a variable that is held fixed is done once."""
    constant = len(values) > 1 and (values[0] == values[-1]).all() and (values == values[0]).all()
    return values[:1] if constant else values


def _initial_values(model: Any) -> list[Any]:
    if not model.free_RVs:
        return []
    with GRAPH_LOCK:
        graphs = make_initial_point_expression(
            free_rvs=model.free_RVs,
            rvs_to_transforms=model.rvs_to_transforms,
            initval_strategies=model.rvs_to_initial_values,
            return_transformed=True,
        )
        # Any random starts come from generators of our own, so the model's are left as they were.
        graphs = replace_rng_nodes([as_tensor(graph) for graph in graphs])
        reseed_rngs(find_rng_nodes(graphs), 0)
        return evaluate(graphs)
