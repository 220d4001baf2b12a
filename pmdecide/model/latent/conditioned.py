"""A model as a density of its latent values given hyperparameters, and what can be one of those."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from copy import copy
from difflib import get_close_matches
from math import prod
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors, graph_inputs, toposort

from pmdecide.arguments import as_names, is_many
from pmdecide.caching import cached_property
from pmdecide.errors import InputError, ModelError
from pmdecide.model import bambi
from pmdecide.model.audit.audited import Audited
from pmdecide.model.audit.distribution import kinds
from pmdecide.model.derived.fixing import fix
from pmdecide.model.discrete.summed import SummedOut
from pmdecide.model.graph.elementwise import scalar_name
from pmdecide.model.graph.function import BatchedFunction
from pmdecide.model.graph.reference import stored_value
from pmdecide.model.graph.rewriting import (
    BEFORE_GRADIENT,
    GRAPH_LOCK,
    gradients,
    rewritten,
    substituted,
)
from pmdecide.model.latent.linear import LinearArrays
from pmdecide.model.latent.predictors import Predictors
from pmdecide.model.resolve import is_bambi, pymc_model
from pmdecide.model.variables import Layout, parents
from pmdecide.streams import fixed_stream
from pmdecide.target import Array, work_of

_LINKS = ("Exp", "Exp2", "Sigmoid", "Softplus", "Tanh")
# With no longer array than this, a batch of gradients costs little more than one. Colouring is then
# cheaper than a design matrix.
WORTH_A_DESIGN = 400
# Relative to its size, how far a sum of squares and products may be from the density as written.
MAX_DISAGREEMENT = 1e-7


def estimable(model: Any, var_names: Any, potentials: Mapping[str, str]) -> list[str]:
    """The names, once each, if all are free variables or `pm.Data` that the likelihood feels."""
    choices = [v.name for v in model.free_RVs]
    if var_names is None or hasattr(var_names, "groups") or hasattr(var_names, "attrs"):
        raise InputError(
            f"var_names is a {type(var_names).__name__}. Pass the names of the variables to "
            f"estimate, from {choices}, and any draws as idata=."
        )
    given = var_names if is_many(var_names) else [var_names]
    names = list(dict.fromkeys(as_names("var_names", [getattr(x, "name", x) for x in given])))
    if not names:
        raise InputError(f"var_names is empty. Name the variables to estimate, from {choices}.")
    for name in names:
        _check_role(model, name)
    scored = [
        *model.observed_RVs,
        *(p for p in model.potentials if potentials[p.name] == "likelihood"),
    ]
    if not scored:
        raise ModelError(
            "The model has no observed variable, so there is no likelihood to maximise."
        )
    named = [model[name] for name in names]
    felt = set(ancestors(scored, blockers=named))
    for penalty in model.potentials:
        if (set(parents(penalty, [*model.free_RVs, *named])) & felt) - set(named):
            felt.update(ancestors([penalty], blockers=named))
    for name in names:
        if model[name] not in felt:
            reach = [n for n in names if n != name and model[name] in set(ancestors([model[n]]))]
            why = (
                f": it only sets the prior of {reach[0]!r}, which is estimated too" if reach else ""
            )
            raise ModelError(
                f"The likelihood does not depend on {name!r}{why}. The data say nothing about it, "
                "so leave it out of var_names."
            )
        _check_bounds(model, name, named)
    return names


def _check_role(model: Any, name: Any) -> None:
    choices = [v.name for v in (*model.free_RVs, *model.data_vars)]
    variable = model.named_vars.get(name) if isinstance(name, str) else None
    if variable is None:
        close = get_close_matches(str(name).partition("[")[0].removesuffix("_log__"), choices, 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise InputError(f"The model has no variable {name!r}.{hint} Choose from {choices}.")
    data = set(ancestors([model.rvs_to_values[rv] for rv in model.observed_RVs]))
    if variable in model.observed_RVs or variable in data:
        raise InputError(
            f"{name!r} is observed, so there is nothing to estimate in it. Choose from "
            f"{[rv.name for rv in model.free_RVs]}."
        )
    if variable in model.deterministics or variable in model.potentials:
        kind = "Deterministic" if variable in model.deterministics else "Potential"
        sources = sorted(v.name for v in parents(variable, [*model.free_RVs, *model.data_vars]))
        raise ModelError(
            f"{name!r} is a {kind}, computed from {sources}, so it can't be varied by itself. Name "
            "those of its inputs that you want to estimate."
        )
    if not variable.type.dtype.startswith("float"):
        remedy = (
            "Give it a float value."
            if variable in model.data_vars
            else "Leave it out of var_names, and it is summed out."
        )
        raise ModelError(f"{name!r} is discrete, so it can't be varied smoothly. {remedy}")


def _check_bounds(model: Any, name: str, named: Collection[Any]) -> None:
    variable = model[name]
    if (transform := model.rvs_to_transforms.get(variable)) is None:
        return
    back = transform.backward(model.rvs_to_values[variable], *variable.owner.inputs)
    if others := [v.name for v in parents(back, model.free_RVs) if v not in named]:
        raise ModelError(
            f"The range of {name!r} depends on {others[0]!r}, which would be integrated out. Name "
            f"{others[0]!r} too, or give {name!r} constant bounds."
        )


def mixed_model(given: Any, var_names: Any, reml: bool) -> tuple[Any, Any]:
    """The model to fit and the names to estimate. Only Bambi says which effects are fixed."""
    if not is_bambi(given):
        choices = [rv.name for rv in given.free_RVs]
        if var_names is None:
            raise InputError(
                "var_names may be left out only for a Bambi model. Name the variables to "
                f"estimate, from {choices}."
            )
        if reml:
            raise InputError(
                "reml=True needs a Bambi model, which says what its fixed effects are. In PyMC, "
                "give them pm.Flat priors and leave them out of var_names."
            )
        return given, var_names
    if not reml:
        return given, bambi.hyperparameters(given) if var_names is None else var_names
    named = bambi.hyperparameters(given) if var_names is None else var_names
    fixed = bambi.fixed_effects(given)
    if not (names := [n for n in estimable(pymc_model(given), named, {}) if n not in fixed]):
        raise InputError(
            "reml=True integrates out the fixed effects, and then nothing is left to estimate. "
            "Leave it out, for maximum likelihood."
        )
    return bambi.with_flat_priors(given, fixed), names


def flat_variables(model: Any) -> list[str]:
    """The free variables whose prior is flat over all the real numbers."""
    flat = [rv for rv in model.free_RVs if "FlatRV" in kinds(rv.owner.op)]
    return [rv.name for rv in flat if model.rvs_to_transforms[rv] is None]


def detached_audit(audited: Audited) -> Audited:
    """The same audit, on a copy of the model that the user's later edits can't reach."""
    twin = audited.attached_to(fix(audited.model, {}).model)
    twin.bambi = audited.bambi and bambi.Storage.of(audited.bambi)
    return twin


def are_logs(model: Any, names: Sequence[str]) -> set[str]:
    """Those that the model reads through a function like exp, with no other variable added."""
    sources, found = [*model.free_RVs, *(model[name] for name in names)], set()
    for variable in ancestors([*model.basic_RVs, *model.potentials]):
        scalar_op = getattr(getattr(variable.owner, "op", None), "scalar_op", None)
        if type(scalar_op).__name__ in _LINKS and len(read := parents(variable, sources)) == 1:
            between = ancestors([variable], blockers=read)
            leaves = (v for v in between if v not in read and not v.owner)
            # The constants of an index are not tensors.
            if all(all(getattr(v.type, "broadcastable", ())) for v in leaves):
                found.add(read[0].name)
    return found & set(names)


def derived_from(model: Any, names: Collection[str]) -> list[str]:
    """The Deterministics that the named variables settle."""
    sources = [*model.basic_RVs, *(model[name] for name in names)]
    read = {v.name: {p.name for p in parents(v, sources)} for v in model.deterministics}
    return [name for name, found in read.items() if found and found <= set(names)]


def effects_of(model: Any, latent: Collection[str]) -> dict[str, list[str]]:
    """For each Deterministic that varies with the latent variables, those that it reads."""
    read = {v.name: [p.name for p in parents(v, model.free_RVs)] for v in model.deterministics}
    found = {name: [n for n in names if n in latent] for name, names in read.items()}
    return {name: names for name, names in found.items() if names}


class Conditioned:
    """A `ConditionalDensity` made from a whole `Target`, which serves any model.

    `held` and `free` are the places of the hyperparameters and of the latent values in its points,
    and `outer` and `inner` are their layouts.
    """

    def __init__(
        self,
        whole: Any,
        layout: Layout,
        pinned: Sequence[str],
        start: Array,
        integrated: Sequence[str],
    ) -> None:
        self._whole, self._layout, self._point = whole, layout, start
        self.outer, self.inner = (
            Layout({n: layout.shapes[n] for n in names}) for names in (pinned, integrated)
        )
        positions = layout.split(np.arange(layout.size)[None])
        self.held, self.free = (
            part.join(positions)[0].astype(np.intp) for part in (self.outer, self.inner)
        )
        self.start, self.blocks = start[self.free], self.inner.blocks
        self.names: Sequence[str] = list(integrated)

    @property
    def slope_cost(self) -> float:
        """About how many times dearer a point is in `slopes` than in `value_and_gradient`."""
        return 1.0

    @property
    def work(self) -> int:
        return work_of(self._whole)

    @property
    def predictors(self) -> Predictors | None:
        """If the density reads the latent values through linear predictors alone."""
        return None

    def filled(self, hyper: Array, latent: Array) -> Array:
        """Points in the audited model's coordinates."""
        points = np.empty((len(latent), len(self._point)), order="F")
        points[:] = self._point
        points[:, self.held], points[:, self.free] = hyper, latent
        return points

    def log_density(self, hyper: Array, latent: Array) -> Array:
        return self._whole.log_density(self.filled(hyper, latent))

    def value_and_gradient(self, hyper: Array, latent: Array) -> tuple[Array, Array]:
        value, gradient = self._whole.value_and_gradient(self.filled(hyper, latent))
        return value, gradient[:, self.free]

    def elements(self, hyper: Array, latent: Array) -> Array:
        """The terms that add up to the log density, shaped (points, elements)."""
        if isinstance(self._whole, SummedOut):
            return self._whole.elements(self.filled(hyper, latent))
        return self.log_density(hyper, latent)[:, None]

    def slopes(self, hyper: Array, latent: Array, weights: Array | None = None) -> Array:
        """At each point, the gradient in the hyperparameters of the weighted elements' sum."""
        points = self.filled(hyper, latent)
        if weights is not None and isinstance(self._whole, SummedOut):
            return self._whole.weighted_gradient(points, weights)[:, self.held]
        slopes = self._whole.value_and_gradient(points)[1][:, self.held]
        return slopes if weights is None else slopes * weights


class Elementwise(Conditioned):
    """One made from the terms of the density, which shows how groups contribute to it.

    What depends on the hyperparameters alone, such as a Cholesky factor, is computed only once for
    all points, and is not differentiated for the latent values' sake.
    """

    def __init__(self, graphs: "_Graphs", *arguments: Any) -> None:
        super().__init__(*arguments)
        self._graphs, self.power = graphs, np.ones(1)

    @property
    def slope_cost(self) -> float:
        """A Gaussian process has a whole covariance matrix to differentiate for each point."""
        function = self._graphs.slopes
        return max(1.0, function.widest / self._graphs.ends[-1]) if function else np.inf

    @property
    def work(self) -> int:
        return self._graphs.value.work

    @property
    def predictors(self) -> Predictors | None:
        return self._graphs.predictors

    def values(self, hyper: Array, latent: Array) -> list[Array]:
        """The inputs of the model's graphs."""
        values = self.outer.split(np.atleast_2d(hyper)) | self.inner.split(latent)
        return [values[name] for name in self._layout.shapes]

    def log_density(self, hyper: Array, latent: Array) -> Array:
        return self._graphs.value(*self.values(hyper, latent), self.power, count=len(latent))[0]

    def value_and_gradient(self, hyper: Array, latent: Array) -> tuple[Array, Array]:
        value, gradient = self._graphs.gradient(
            *self.values(hyper, latent), self.power, count=len(latent)
        )
        return value, gradient

    def elements(self, hyper: Array, latent: Array) -> Array:
        return self._graphs.elements(*self.values(hyper, latent), count=len(latent))[0]

    def slopes(self, hyper: Array, latent: Array, weights: Array | None = None) -> Array:
        if (function := self._graphs.slopes) is None:
            return np.full((len(latent), self.outer.size), np.nan)
        weights = np.ones((1, self._graphs.ends[-1])) if weights is None else weights
        parts = np.split(weights, self._graphs.ends[:-1], axis=1)
        return function(*self.values(hyper, latent), *parts, count=len(latent))[0]

    def with_likelihood_power(self, power: float) -> "Elementwise":
        """The prior times a power of the likelihood."""
        twin = copy(self)
        twin.power = np.array([power])
        return twin


class LinearGaussian(Elementwise):
    """One whose terms are all normal and linear, so that sums of squares and products give it."""

    def __init__(self, predictors: Predictors, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._predictors = predictors

    @property
    def slope_cost(self) -> float:
        return 1.0

    @property
    def work(self) -> int:
        return self._predictors.density_work

    def log_density(self, hyper: Array, latent: Array) -> Array:
        return self.value_and_gradient(hyper, latent)[0]

    def value_and_gradient(self, hyper: Array, latent: Array) -> tuple[Array, Array]:
        return self._predictors.density(self.values(hyper, self.start[None]), latent, self.power[0])

    def slopes(self, hyper: Array, latent: Array, weights: Array | None = None) -> Array:
        if weights is not None:
            return super().slopes(hyper, latent, weights)
        values = self.values(hyper, self.start[None])
        return self._predictors.density(values, latent, self.power[0], in_hyper=True)[1]

    @np.errstate(all="ignore")
    def is_as_written(self) -> bool:
        """At two points, of which the first has every value near its start."""
        rng, hyper = fixed_stream(), self._point[self.held]
        for spread in (0.1, 1.0):
            there = hyper + rng.uniform(0.1, 0.4, len(hyper))
            latent = self.start + spread * rng.standard_normal((1, len(self.start)))
            written = self._graphs.as_written(self.values(there, latent))
            if not abs(self.log_density(there, latent)[0] / written - 1) < MAX_DISAGREEMENT:
                return False
        return True


class _Graphs:
    """The functions behind `Elementwise`, each built when it is first needed."""

    def __init__(
        self,
        audited: Audited,
        terms: Mapping[str, list[Any]],
        pinned: Sequence[str],
        integrated: Sequence[str],
        backend: str | None,
    ) -> None:
        space, findings, self._backend = audited.space, audited.findings, backend
        self._inputs: Mapping[str, Any] = space.inputs
        self._pinned, self._integrated = pinned, integrated
        self._examples = [value[0] for value in space.layout.split(space.start).values()]
        named = [(name, term) for name, group in terms.items() for term in group]
        self._written = [(term, name not in findings.prior_terms) for name, term in named]
        self._power = pt.dscalar("power")

    @cached_property
    def _terms(self) -> list[Any]:
        return rewritten([term.astype("float64") for term, _ in self._written], BEFORE_GRADIENT)

    @cached_property
    def _total(self) -> Any:
        pairs = zip(self._terms, self._written, strict=True)
        sums = [term.sum() * self._power if is_data else term.sum() for term, (_, is_data) in pairs]
        return pt.add(pt.zeros((), "float64"), *sums)

    def _function(self, outputs: list[Any], more: Mapping[Any, Any]) -> BatchedFunction:
        inputs, examples = [*self._inputs.values(), *more], [*self._examples, *more.values()]
        return BatchedFunction(inputs, outputs, examples, self._backend, tolerant=True)

    def _gradient(self, total: Any, names: Sequence[str]) -> Any:
        slopes = gradients(total, [self._inputs[name] for name in names])
        return pt.concatenate([pt.zeros(0), *(slope.ravel() for slope in slopes)])

    @cached_property
    def value(self) -> BatchedFunction:
        return self._function([self._total], {self._power: 1.0})

    @cached_property
    def gradient(self) -> BatchedFunction:
        outputs = [self._total, self._gradient(self._total, self._integrated)]
        return self._function(outputs, {self._power: 1.0})

    @cached_property
    def elements(self) -> BatchedFunction:
        return self._function([pt.concatenate([term.ravel() for term in self._terms])], {})

    @cached_property
    def predictors(self) -> Predictors | None:
        """From the terms as they are written, since rewrites could take a predictor apart."""
        terms, are_data = zip(*self._written, strict=True)
        arrays = [stored_value(v) for v in graph_inputs(terms) if v not in self._inputs.values()]
        if max(map(np.size, [*arrays, *self._examples])) < WORTH_A_DESIGN or not self._integrated:
            return None
        layout = Layout({name: self._inputs[name].type.shape for name in self._integrated})
        latent = {self._inputs[name]: part.start for name, part in layout.slices.items()}
        hyper = [self._inputs[name] for name in self._pinned]
        # Whatever stops this, the general way either answers or names the fault.
        with suppress(Exception), GRAPH_LOCK, np.errstate(all="ignore"):
            lowered = rewritten(terms, ())
            graph = LinearArrays(list(self._inputs.values()), lowered, self._examples, latent)
            self._program, pairs = graph.program, [*zip(lowered, are_data, strict=True)]
            return Predictors(graph, pairs, hyper, layout.size, self._function)
        return None

    def as_written(self, values: Sequence[Array]) -> float:
        """The density at one point, once there are `predictors`, but without them."""
        return float(sum(map(np.sum, self._program(*(x[0][..., None] for x in values)))))

    @cached_property
    def ends(self) -> Any:
        if not any(None in term.type.shape for term in self._terms):
            return np.cumsum([prod(term.type.shape) for term in self._terms])
        sizes = self._function([term.size for term in self._terms], {})
        return np.cumsum(sizes(*(example[None] for example in self._examples)))

    @cached_property
    def slopes(self) -> BatchedFunction | None:
        """None if PyTensor has no derivative in some hyperparameter."""
        weights = {
            pt.tensor(shape=(int(n),), dtype="float64"): np.ones(n)
            for n in np.diff(self.ends, prepend=0)
        }
        total = pt.add(
            *((w * term.ravel()).sum() for w, term in zip(weights, self._terms, strict=True)), 0.0
        )
        try:
            return self._function([self._gradient(total, self._pinned)], weights)
        except NotImplementedError:
            return None


def _without_underflow(terms: list[Any]) -> list[Any]:
    """With each test for 0 that guards a log made on that log, which stays finite in a far tail.

    PyMC 5 gives no density below the least float, where a Gamma of a tiny shape has its mass.
    """
    nodes, tests = list(toposort(terms)), {}
    logs = {node.inputs[0]: node.out for node in nodes if scalar_name(node.op) == "Log"}
    for node in nodes:
        if scalar_name(node.op) == "EQ" and node.inputs[0] in logs:
            value, other = node.inputs
            number = pt.get_underlying_scalar_constant_value(other, raise_not_constant=False)
            if number == 0 and all(other.type.broadcastable):
                tests[node.out] = pt.eq(logs[value], -np.inf)
    return substituted(terms, tests)


def conditioned(audited: Audited, pinned: Sequence[str], backend: str | None) -> Conditioned:
    """The hyperparameters are the coordinates of `pinned`, in that order."""
    integrated = [name for name in audited.layout.shapes if name not in pinned]
    arguments = (audited.layout, pinned, audited.start[0], integrated)
    own = audited.findings.terms
    with GRAPH_LOCK:
        terms = own | {name: _without_underflow(own[name]) for name in integrated if name in own}
    if not (audited.discrete or audited.findings.circular):
        graphs = _Graphs(audited, terms, pinned, integrated, backend)
        # The whole target takes differences where a black box has no gradient.
        with suppress(NotImplementedError, ModelError):
            if (predictors := graphs.predictors) and predictors.is_whole:
                normal = LinearGaussian(predictors, graphs, None, *arguments)
                if normal.is_as_written():
                    return normal
            joint = Elementwise(graphs, None, *arguments)
            if integrated:
                joint.value_and_gradient(audited.start[0, joint.held], joint.start[None])
            return joint
    return Conditioned(audited.target if terms == own else audited.target_of(terms), *arguments)
