"""A model whose density has been audited, as a continuous target that is ready to integrate."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from typing import Any, TypeVar

import numpy as np
import xarray as xr

from pmdecide.arguments import check_limit
from pmdecide.batches import batches_of
from pmdecide.errors import InputError
from pmdecide.model import bambi
from pmdecide.model.audit.ancestral import Ancestral
from pmdecide.model.audit.findings import Findings
from pmdecide.model.audit.refusals import check_likelihood, roles_of
from pmdecide.model.audit.section import section_of
from pmdecide.model.audit.transforms import images_of
from pmdecide.model.density import AnyDensity, OnePeriod
from pmdecide.model.derived.fixing import left_out_of
from pmdecide.model.discrete.summed import MAX_DISCRETE_TERMS, SummedOut
from pmdecide.model.graph.function import check_backend
from pmdecide.model.graph.rewriting import GRAPH_LOCK
from pmdecide.model.resolve import given_or_context, is_bambi, pymc_model
from pmdecide.model.snapshot import Fingerprint, FrozenSpace, kept
from pmdecide.model.space import SpaceFunction
from pmdecide.model.variables import Labels, Layout, Values, columns_of
from pmdecide.target import Array, Indices, Target

T = TypeVar("T")


def audit(
    model: Any = None,
    *,
    potentials: Mapping[str, str] | None = None,
    improper: Collection[str] = (),
    without: Collection[str] = (),
    data_names: Sequence[str] = (),
    backend: str | None = None,
    max_discrete_terms: int = MAX_DISCRETE_TERMS,
) -> "Audited":
    """Audit a model, or return the last audit if nothing in it has changed since.

    Parameters
    ----------
    improper
        The variables whose prior may be improper.
    without, data_names
        Free variables whose own prior is left out, and `pm.Data`. Both are coordinates that the
        caller pins: they are not integrated over.
    """
    check_backend(backend)
    check_limit(max_discrete_terms=max_discrete_terms)
    given = given_or_context(model)
    built = pymc_model(given)
    roles = roles_of(built, potentials)
    options = (
        frozenset(improper),
        frozenset(without),
        tuple(data_names),
        backend,
        max_discrete_terms,
    )
    with GRAPH_LOCK, kept(built, (is_bambi(given), tuple(roles.items()), options)) as store:
        if not store:
            store["audit"] = Audited(given, roles, *options).attached_to(None)
    return store["audit"].attached_to(given)


def _shared(build: Callable[["Audited"], Any]) -> Any:
    """A property that is built once for all the copies of an audit."""
    return property(lambda audited: audited.built(build), doc=build.__doc__)


class Audited:
    """A model's corrected density, and the way between its coordinates and the user's draws.

    Attributes
    ----------
    model, bambi
        The user's PyMC model, and the Bambi model or None. Later changes to them change nothing.
    layout, start
        The continuous coordinates, and the initial point shaped (1, size).
    findings
        What is wrong with the model's own density.
    """

    def __init__(
        self,
        given: Any,
        potentials: dict[str, str],
        improper: Collection[str],
        without: Collection[str],
        data_names: Sequence[str],
        backend: str | None,
        max_discrete_terms: int,
    ) -> None:
        self.model, self.bambi = pymc_model(given), given if is_bambi(given) else None
        self.potentials, self.pinned = potentials, {*without, *data_names}
        self._backend, self._max_discrete_terms = backend, max_discrete_terms
        self._built: dict[Any, Any] = {}
        check_likelihood(self.model)
        if self.bambi:
            bambi.check_weights(self.bambi)
        self.space = FrozenSpace(self.model, data_names)
        self.discrete = self.space.discrete_names
        if fixed := sorted(self.pinned.intersection(self.discrete)):
            raise InputError(
                f"{fixed[0]!r} holds whole numbers, so it can't be varied smoothly. If it is "
                "pm.Data, give it a float value."
            )
        shapes = self.space.layout.shapes
        self.layout = Layout({n: shape for n, shape in shapes.items() if n not in self.discrete})
        self.start = self.from_space(self.space.start)
        self.findings = Findings(self.space, potentials, improper, self.pinned)
        self.mass_depends_on = self.findings.mass_depends_on

    def attached_to(self, given: Any) -> "Audited":
        """A copy that shares all that is built. A cached one has no model, so that it can die."""
        twin = copy(self)
        twin.model, twin.bambi = given and pymc_model(given), given if is_bambi(given) else None
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A Bambi model holds the namespace of the code that made it, which can't be pickled."""
        return vars(self) | {"bambi": self.bambi and bambi.Storage.of(self.bambi)}

    @property
    def left_out(self) -> tuple[str, ...]:
        return left_out_of(self.model)

    @property
    def notes(self) -> tuple[str, ...]:
        summed = [f"The discrete variable {name!r} is summed out." for name in self.discrete]
        angles = [f"The angle {name!r} counts over one turn." for name in self.findings.circular]
        scaled = [bambi.DEFAULT_PRIORS] if self.bambi and self.bambi.auto_scale else []
        barren = [f"No data depend on {name!r}, so it is left out." for name in self.left_out]
        return (*self.findings.notes, *barren, *summed, *angles, *scaled)

    @_shared
    def observed(self) -> Fingerprint:
        return Fingerprint.of(self.space.observed, "likelihood" not in self.potentials.values())

    @_shared
    def target(self) -> Target:
        """The posterior times the marginal likelihood, and times any mass still to estimate."""
        return self._built.get("section") or self.target_of(self.findings.terms)

    def borrow_density(self, original: "Audited", atom: Mapping[str, np.ma.MaskedArray]) -> None:
        """Evaluate this model through the one that `atom` derived it from, if that can be done."""
        self._built["section"] = section_of(original, self, atom)

    @property
    def periodic(self) -> Target:
        """`target` as the user's sampler saw it, with no window on its angles."""
        return self.target.whole if isinstance(self.target, OnePeriod) else self.target

    def built(self, builder: Callable[["Audited"], T]) -> T:
        """What `builder` makes of this audit. It is kept, so it must not hold the audit itself."""
        key = builder.__qualname__
        if key not in self._built:
            self._built.setdefault(key, builder(self))
        return self._built[key]

    def own_prior(self, names: Collection[str]) -> Target:
        """The sum of these continuous variables' own terms."""
        return self._smooth({name: self.findings.terms[name] for name in names})

    @property
    def log_exact_mass(self) -> float:
        """The log of the closed forms that were divided out of the prior, at the start."""
        masses = list(self.findings.log_masses.values())
        return float(np.sum(self.space.function(masses)(self.space.start))) if masses else 0.0

    def value_name(self, name: str) -> str:
        """What samplers call the unconstrained form of a variable."""
        variable = self.space.model[name]
        return str(self.space.model.rvs_to_values.get(variable, variable).name)

    def images(self, name: str) -> list[str | None]:
        """The sets that the steps of a variable's transform map onto, such as "positive"."""
        return images_of(self.space.model.rvs_to_transforms.get(self.space.model[name]))

    @_shared
    def ancestral(self) -> Ancestral:
        return Ancestral(self.findings)

    @_shared
    def prior(self) -> Target:
        return self.prior_of(self.findings.prior_terms)

    def prior_of(self, names: Iterable[str]) -> Target:
        """The terms of these free variables and prior Potentials, where all checks pass."""
        terms = {name: self.findings.prior_terms[name] for name in names}
        return self.target_of(terms | {"": self.findings.validity_terms})

    def columns(self, names: Collection[str]) -> Indices:
        """The coordinates of these variables. Discrete ones have none."""
        return columns_of(self.layout, names)

    def target_of(self, terms: Mapping[str, list[Any]]) -> Target:
        target = self._smooth(terms)
        angles = self.columns([name for name in self.findings.circular if name in terms])
        return OnePeriod.about_peak(target, angles, self.start) if len(angles) else target

    def _smooth(self, terms: Mapping[str, list[Any]]) -> Target:
        if self.discrete:
            droppable = set(self.discrete) - {*self.findings.unnormalised}
            return SummedOut(self.space, terms, droppable, self._backend, self._max_discrete_terms)
        flat = [term for group in terms.values() for term in group]
        return AnyDensity(self.space, terms=flat, backend=self._backend)

    @_shared
    def _prior_states(self) -> Target:
        return self._smooth(self.findings.prior_terms)

    def from_space(self, points: Array) -> Array:
        """The continuous coordinates of points of `space`."""
        return self.layout.join(self.space.layout.split(points)) if self.discrete else points

    def in_space(
        self, points: Array, rng: np.random.Generator | None = None, *, prior: bool = False
    ) -> Array:
        """The inverse of `from_space`. With `rng`, discrete variables are drawn given the rest."""
        if not self.discrete:
            return points
        states = rng and (self._prior_states if prior else self.periodic)
        if rng is not None and isinstance(states, SummedOut):
            drawn = states.draw(points, rng)
            return self.ancestral.draw(states.dropped, drawn, len(drawn), rng)[0]
        return self.space.layout.join(
            self.space.layout.split(np.tile(self.space.start, (len(points), 1)))
            | self.layout.split(points)
        )

    def constrain(
        self,
        points: Array,
        rng: np.random.Generator | None = None,
        *,
        deterministics: bool = False,
        prior: bool = False,
    ) -> dict[str, Any]:
        """The value of each variable. With `rng`, discrete ones are drawn given the others."""
        full = self.in_space(points, rng, prior=prior)
        values = self.space.constrain(full)
        values |= {n: x for n, x in self.layout.split(points).items() if n not in values}
        if deterministics and self._deterministics:
            values.update(zip(self._deterministics, self._to_deterministics(full), strict=True))
        return values

    def unconstrain(self, values: Values) -> Array:
        """The inverse of `constrain`. A value outside its support gives NaN or infinity."""
        if not self.layout.size:
            return np.empty((max(map(len, values.values()), default=1), 0))
        starts = {name: self.space.constrained_start[name][None] for name in self.discrete}
        values, count = {**starts, **values}, max(map(len, values.values()), default=1)
        # A few rows at a time, so that no copy of all the draws is made on the way.
        points = np.empty((count, self.layout.size), order="F")
        for rows in batches_of(count, 4 * self.layout.size):
            part = {name: x if len(x) == 1 else x[rows] for name, x in values.items()}
            points[rows] = self.from_space(self.space.unconstrain(part))
        if self.findings.circular and isinstance(self.target, OnePeriod):
            return self.target.lift(points)
        return points

    def dataset(
        self, points: Array, rng: np.random.Generator, *, prior: bool = False
    ) -> xr.Dataset:
        """Points shaped (chain, draw, size) as labelled draws, with their Deterministics."""
        chains, draws, size = points.shape
        flat = points.reshape(chains * draws, size)
        values = self.constrain(flat, rng, deterministics=True, prior=prior)
        return self.labelled(values, chains).assign_coords(draw=np.arange(draws))

    def labelled(self, values: Values, chains: int) -> xr.Dataset:
        """Arrays shaped (chains * draws, ...) as the sampler, or Bambi, would store them."""
        values = bambi.as_stored(self.bambi, values) if self.bambi else values
        labels = Labels.of(self.space.model, {name: value[0] for name, value in values.items()})
        sizes = {"chain": chains, "draw": max(map(len, values.values()), default=0) // chains}
        arrays = {
            name: value if len(value) == 1 else value.reshape(*sizes.values(), *value.shape[1:])
            for name, value in values.items()
        }
        coords = {dim: np.arange(size) for dim, size in sizes.items()}
        return labels.dataset(arrays, sizes).assign_coords(coords).copy(deep=True)

    @_shared
    def _deterministics(self) -> list[str]:
        left_out = bambi.per_observation(self.bambi) if self.bambi else ()
        return [v.name for v in self.space.model.deterministics if v.name not in left_out]

    @_shared
    def _to_deterministics(self) -> SpaceFunction:
        return self.space.values_of(self._deterministics)
