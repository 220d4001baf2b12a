"""The hypothesis that a smooth function has a value, as the limit of ever narrower intervals.

Its evidence is the whole model's, times the function's posterior density at the value over its
prior density there (the Savage-Dickey ratio). Neither density is estimated from draws near the
value. Each is an integral over the level set: see `level_set`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.batches import batches_of, fitting
from pmdecide.caching import cached_property
from pmdecide.display import rounding
from pmdecide.display.content import Check
from pmdecide.draws import SAMPLE_DIMS, Guarded
from pmdecide.errors import ConvergenceError, InputError, LimitError, ModelError
from pmdecide.evidence.marginal import check_computable, terrain_of
from pmdecide.evidence.prior import prior_points
from pmdecide.hypotheses.conditions import Condition, OfDraws
from pmdecide.hypotheses.family import (
    MAX_NAMED,
    STARTS,
    Fit,
    ImpossibleError,
    Member,
    ModelFamily,
    Neighbour,
    describe,
    pooled,
    reader,
)
from pmdecide.hypotheses.phrases import SUM, phrase_of
from pmdecide.inference.budget import Budget, equal_share, remaining_share
from pmdecide.inference.integral import Integral, log_integral
from pmdecide.inference.level_set import (
    ROUNDING,
    Chart,
    Equations,
    OnLevelSet,
    charts,
    spread_of,
)
from pmdecide.inference.modes import Terrain
from pmdecide.inference.sampler import DRAWS
from pmdecide.inference.strata import integral_over_modes
from pmdecide.inference.targets import Pinned
from pmdecide.inference.warm_start import WarmStart
from pmdecide.model.audit.audited import Audited
from pmdecide.model.bambi.terms import group_scales
from pmdecide.model.derived import ELEMENTWISE_TRANSFORMS
from pmdecide.model.elements import element_names, read_values
from pmdecide.model.rough_prior import rough_prior_draws
from pmdecide.model.symmetry.folding import fitted
from pmdecide.model.variables import Labels, parents
from pmdecide.stats.regression import adjusted_to_zero
from pmdecide.streams import fixed_stream
from pmdecide.target import Advance, Array, Indices, Target
from pmdecide.wording import listed

# The nearest twentieth of so many prior draws are close to draws on the level set.
PRIOR_DRAWS = 20 * STARTS
# What the function depends on is found at this many points.
PROBES = 16
# An equality holds to within this many posterior standard deviations of its function.
TOLERANCE = 1e-3
# An element that moves by less than this share of its size is a constant.
LAST_DIGITS = 1e-13
# Rounding may hide this share of the level set from a chart. It counts as error.
MAX_MISSED = 0.002
# Far out in a wide prior, rounding may make a smooth function look rough at this share of points.
MAX_IRREGULAR = 0.05
# A gradient of a nonlinear equality evaluates it twice for each equation and each coordinate.
MAX_SLOPES = 500
# Any equality is first differenced in each coordinate that it may read, which takes their square in
# memory. Its equations are then factorised, which takes their cube in time.
MAX_COLUMNS, MAX_EQUATIONS = 5000, 1000
# A prior's mass on the level set is compared at these distances towards the edge of a variable's
# support, on the log scale, for so many of its coordinates. It is infinite if it falls by less.
EDGES, MAX_EDGES, LEAST_FALL = (10.0, 18.0), 32, 0.05
# A transform is linear in a coordinate if its slope changes by less than this share.
STRAIGHT = 1e-4
NARROW_INTERVAL = "test a narrow interval as a region, such as lambda d: abs(f(d) - value) < 0.01"


@dataclass(frozen=True)
class Equal:
    """The hypothesis that a smooth function of the parameters has an exact value.

    It is the limit of ``abs(function(d) - value) < h`` as h goes to 0: the written prior,
    conditioned on the function. Pass it to `bayes_factor`.

    Parameters
    ----------
    function
        Takes the draws, as a region does, and returns a number for each. For several equalities
        at once it returns a vector for each draw, or a list. Some may follow from the others.
    value
        One number for all of them, or one for each. A DataArray, Series or DataFrame is matched
        by its labels.

    Examples
    --------
    >>> Equal(lambda d: d["m"].sel(dose="mid") - d["m"].sel(dose="high"))  # doctest: +SKIP
    >>> Equal(lambda d: d["m"].diff("dose"))  # doctest: +SKIP
    """

    function: OfDraws
    value: Any = 0

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(
                f"Equal takes a function of the draws, such as lambda d: d['a'] - d['b'], and not "
                f"{self.function!r}. For a variable's own value, pass {{'name': value}}."
            )
        try:
            is_finite = bool(np.isfinite(np.asarray(self.value, float)).all())
        except (TypeError, ValueError):
            is_finite = False
        if not is_finite:
            raise InputError(f"The value of Equal is {self.value!r}. Pass finite numbers.")


@dataclass(frozen=True)
class _Elements:
    """The function that an atom on a derived variable sets: its unmasked elements."""

    masks: Mapping[str, Any]
    name: str
    labels: tuple[str, ...]

    def __call__(self, draws: xr.Dataset) -> list[Any]:
        return [draws[name].to_numpy()[:, :, mask] for name, mask in self.masks.items()]


def split_atom(full: Audited, given: Mapping[str, Any]) -> tuple[dict[str, Any], Equal | None]:
    """The values that replace a prior, and an equality for those that have none of their own.

    Those are Deterministics, and some of the elements of a variable that constrain each other.
    """
    model, atom, derived = full.model, dict[str, Any](), dict[str, dict[str, Any]]()
    scales = group_scales(full.bambi) if full.bambi else {}
    joint = [
        rv
        for rv, transform in model.rvs_to_transforms.items()
        if transform and transform.name not in ELEMENTWISE_TRANSFORMS and rv in model.free_RVs
    ]
    for key, value in given.items():
        name = key if key in model.named_vars else str(key).partition("[")[0]
        if key in scales and np.isscalar(value) and value == 0:
            atom[scales[key]] = 0
        elif model.named_vars.get(name) in [*model.deterministics, *joint]:
            derived.setdefault(name, {})[key] = value
        else:
            atom[key] = value
    if not derived:
        return atom, None
    examples = reader(full, list(derived))(full.start, None, False)
    labels = Labels.of(model, {name: x[0] for name, x in examples.items()})
    values = {name: read_values(own, labels)[name] for name, own in derived.items()}
    for name in [n for n, x in values.items() if model[n] in joint and not np.ma.is_masked(x)]:
        atom[name] = values.pop(name)
    if not values:
        return atom, None
    masks = {name: ~np.ma.getmaskarray(x) for name, x in values.items()}
    names = [
        e for n, mask in masks.items() for e in np.array(element_names(n, labels))[mask.ravel()]
    ]
    function = _Elements(masks, describe(full, values, labels), tuple(map(str, names)))
    return atom, Equal(function, np.concatenate([x.compressed() for x in values.values()]))


@dataclass(frozen=True)
class Equality(Condition):
    """An `Equal` in a model. `labels` name the elements of its function, and of `value`.

    It holds where each element is within its `tolerance` of the value.
    """

    value: Array = field(default_factory=partial(np.zeros, 1))
    tolerance: Array = field(default_factory=partial(np.zeros, 1))
    labels: tuple[str, ...] = ()

    NOUN = "function of Equal"
    ADVICE = "It is given many draws at once, with the dimensions 'chain' and 'draw' first."

    @staticmethod
    def answers(function: OfDraws, draws: xr.Dataset) -> Any:
        answer, count, parts = Guarded(function)(draws), draws.sizes["draw"], []
        for part in answer if isinstance(answer, list | tuple) else [answer]:
            if isinstance(part, xr.DataArray) and {*SAMPLE_DIMS} <= {*part.dims}:
                part = part.variable.transpose(*SAMPLE_DIMS, ...).to_numpy()
            is_array = isinstance(part, np.ndarray)
            has_shape = is_array and part.size and part.shape[:2] == (1, count)
            if not has_shape or part.dtype.kind not in "fiu":
                found = f"{part.dtype} shaped {part.shape}" if is_array else type(part).__name__
                raise InputError(
                    "The function of Equal must return numbers for each chain and draw, as "
                    f"lambda d: d['a'] - d['b'] does. For 1 chain of {count} draws it returned "
                    f"{found}. Reduce only over named dimensions, as in .sum('dose'), and give "
                    "the value that it should equal as the second argument."
                )
            parts.append(part.reshape(count, -1))
        return np.hstack(parts, dtype=float)

    @classmethod
    def stated(
        cls, audited: Audited, equal: Equal, points: Array, rng: np.random.Generator
    ) -> "Equality":
        own = cls.of(audited, equal.function, points, rng)
        flat = pooled(points)
        value, places = own._elements(equal.value, flat[:1])
        own = replace(own, value=value)
        usual = np.nan_to_num(own.values(flat[:: -(-len(flat) // STARTS)]))
        own = replace(own, tolerance=TOLERANCE * usual.std(axis=0) + ROUNDING * abs(usual).mean())
        if isinstance(equal.function, _Elements):
            return replace(own, name=equal.function.name, labels=equal.function.labels)
        what = f"a function of {listed(own.reads, 3, str)}"
        if (phrase := phrase_of(equal.function)) is not None:
            what = phrase.within(SUM)
        shown = f"({', '.join(map(rounding.exact, value))})"
        if not np.ptp(value) or len(value) > MAX_NAMED:
            shown = "the given values" if np.ptp(value) else rounding.exact(value[0])
        labels = [f"{what} at {place}" for place in places] if len(value) > 1 else [what]
        return replace(own, name=f"{what} = {shown}", labels=tuple(labels))

    def _elements(self, given: Any, point: Array) -> tuple[Array, list[str]]:
        """For each element of the function, the given number, and its label or its position."""
        draws = self._labelled(self.read(point, fixed_stream(), False))
        answer, count = Guarded(self.function)(draws), self.answers(self.function, draws).shape[1]
        is_labelled = isinstance(given, pd.Series | pd.DataFrame) or bool(
            getattr(given, "indexes", ())
        )
        if is_labelled and not isinstance(answer, xr.DataArray):
            raise InputError(
                "The value of Equal has labels, and what its function returns has none to match "
                "them with. Return a DataArray, or pass the values as a list in the same order."
            )
        try:
            if not isinstance(answer, xr.DataArray):
                value = np.array(np.broadcast_to(np.ravel(given), count), float)
                return value, [f"#{i}" for i in range(count)]
            like = answer.isel(chain=0, draw=0, drop=True)
            if isinstance(given, pd.Series | pd.DataFrame):
                given = xr.DataArray(given, dims=like.dims)
            if isinstance(given, xr.DataArray):
                given = given.reindex_like(like).broadcast_like(like).transpose(*like.dims)
            value = np.array(np.broadcast_to(given, like.shape), float).ravel()
        except ValueError:
            value = np.full(1, np.nan)
        if np.isnan(value).any():
            raise InputError(
                f"The function of Equal gives {count} numbers for each draw, and the value does "
                "not match their shape or their labels. Pass one number, or one for each."
            )
        cells = product(*(like.get_index(dim) for dim in like.dims))
        return value, [", ".join(map(str, cell)) for cell in cells]

    def values(self, points: Array) -> Array:
        """Of the function, shaped (points, elements)."""
        return np.concatenate(
            [self.at(points[rows]) for rows in batches_of(len(points), self.size)]
        )

    @cached_property
    def size(self) -> int:
        """The numbers that are computed for one point, at least."""
        values = self.read(self.audited.start, fixed_stream(), False).values()
        return len(self.value) + sum(x.size for x in values)

    def residuals(self, points: Array, rows: Any = slice(None)) -> Array:
        """NaN at a point that is not finite, which the user's function is not asked about."""
        is_finite = np.isfinite(points).all(axis=1, keepdims=True)
        found = self.values(np.where(is_finite, points, self.audited.start)) - self.value
        return np.where(is_finite, found[:, rows], np.nan)

    def holds(self, points: Array) -> Any:
        """By the user's own function, with any rows that follow from the others."""
        return (np.abs(self.residuals(points)) <= self.tolerance).all(axis=1)


@dataclass(frozen=True, kw_only=True)
class EqualityFit(Fit):
    """The fit of a model whose prior is conditioned on an equality.

    Attributes
    ----------
    log_prior
        The log prior density of the independent equations at zero, if the prior is normalised.
    chart
        The coordinates of the level set that both integrals were taken in.
    """

    log_prior: float
    chart: Chart


def fit_equality(
    family: ModelFamily,
    member: Member,
    equality: Equality,
    rng: np.random.Generator,
    near: Neighbour | None,
    advance: Advance,
) -> EqualityFit:
    """The prior's mass, where it is unknown, divides both integrals and so cancels."""
    audited, findings = member.audited, member.audited.findings
    equality = equality if equality.audited is audited else equality.on(audited)
    # A neighbour has no spread across the level set, so it only gives a start.
    draws = member.start(Neighbour.of(family.full, family.points, rng).values)
    centre = np.median(draws, axis=0)
    advance("solving the equality", 0.0)
    involved = findings.above([*findings.weighted, *equality.needed])
    count = int(np.clip(fitting(audited.space.layout.size), DRAWS, PRIOR_DRAWS))
    prior = pooled(prior_points(audited, rng, count, centre, only=involved))
    names = [name for name in findings.prior_terms if name in involved - {*findings.improper}]
    prior_target = audited.prior_of([*names, *findings.potentials])
    with np.errstate(all="ignore"):
        _check_proper(equality, centre)
        equations = _equations(equality, draws, prior, rng)
        nearest = prior[np.argsort(_distances(equations.at(prior)))[:STARTS]]
        found = [
            _witnesses(equations, own, spread_of(every), prior_target)
            for own, every in ((nearest, prior), (draws, draws))
        ]
        regular = [x[equations.is_regular(x)] if len(x) else x for x in found]
        # An infinite density draws points to an edge, where rounding passes for a kink.
        if len(regular[0]):
            _check_finite(
                equality, equations, names, prior_target, _central(regular[0]), spread_of(prior)
            )
        if any(len(r) < (1 - MAX_IRREGULAR) * len(x) for r, x in zip(regular, found, strict=True)):
            raise _kinked(equality)
        chart, missed = _best_chart(equality, equations, found, draws, rng)

    folded = fitted(audited, draws)
    if moved := [n for fold in folded.folds for n in fold.symmetry.names if n in equality.sources]:
        raise ModelError(
            f"The labels or signs of {moved[0]!r} can be switched, so {equality.name} says "
            "nothing definite. Identify them, for example with an ordered prior, and sample again."
        )
    limits = family.settings.limits
    budget = Budget(equal_share(limits["target_mcse"], 2), limits["max_evaluations"])
    advance("the prior density", 0.1)
    terrain = Terrain(prior_target, partial(rough_prior_draws, audited))
    with _explained(
        f"The prior density of {equality.name} could not be estimated, and may be infinite."
    ):
        before = _integral(
            prior_target,
            terrain,
            chart.suited_to(prior),
            audited.columns(names),
            nearest,
            found[:1],
            budget,
            rng,
        )
    _check_settled(equality, pooled(before.points), np.vstack(found))
    advance("the posterior density", 0.5)
    budget = Budget(remaining_share(limits["target_mcse"], before.mcse), budget.max_evaluations)
    every, terrain = np.arange(audited.layout.size), terrain_of(audited, folded)
    witnesses = folded.folded(found[1] if len(found[1]) else found[0])
    starts = [witnesses, folded.folded(member.start(near.values))] if near else [witnesses]
    if not np.isfinite(folded.target.log_density(witnesses)).any():
        raise ImpossibleError(
            f"With {equality.name} the data are impossible, so there is no finite Bayes factor. "
            "Choose a value under which the data could have been observed."
        )
    with _explained(f"The model with {equality.name} failed."):
        after = _integral(
            folded.target,
            terrain,
            chart.suited_to(draws),
            every,
            folded.points,
            starts,
            budget,
            rng,
        )
    points = folded.restored(after.points, rng, every=False)
    check_computable(audited, points)
    _check_satisfied(equality, pooled(points))
    detail = (
        f"{equations.at(centre[None]).size} independent of {len(equality.value)}, "
        f"{'linear' if equations.is_linear else 'solved for'}; overlap {before.overlap:.0%} under "
        f"the prior and {after.overlap:.0%} after the data"
    )
    return EqualityFit(
        audited,
        points,
        after.log_value - before.log_value,
        float(np.linalg.norm([before.mcse, after.mcse, missed])),
        notes=(_meaning(equality, points), *member.notes, *audited.notes),
        checks=(Check("Equations", True, detail),),
        log_prior=before.log_value,
        chart=chart,
    )


def _meaning(equality: Equality, points: Array) -> str:
    return (
        f"{equality.name} is the limit of ever narrower intervals of that function. The prior of "
        f"{listed(sorted(equality.deciding(points)))} is conditioned on it, whereas an atom on a "
        "free variable leaves every other prior as it is written. Another function that is zero at "
        "the same points, such as a log ratio for a difference, may give another answer."
    )


@contextmanager
def _explained(start: str) -> Iterator[None]:
    try:
        yield
    except ConvergenceError as error:
        raise ConvergenceError(f"{start} {error}") from None


def _distances(residuals: Array) -> Array:
    return np.abs(residuals / spread_of(residuals[np.isfinite(residuals).all(axis=1)])).max(axis=1)


def _central(points: Array) -> Array:
    return points[_distances(points - np.median(points, axis=0)).argmin()]


def _check_proper(equality: Equality, centre: Array) -> None:
    """The function may involve an improper variable only if that leaves its prior the same."""
    audited = equality.audited
    for name in sorted(equality.sources.intersection(audited.findings.improper)):
        columns, values = audited.columns([name]), []
        for shift in (0.0, 1.0):
            point = np.array(centre)
            point[columns] += shift * np.linspace(1, 2, len(columns))
            points = prior_points(audited, fixed_stream(), 400, point, only=equality.needed)
            values.append(equality.values(pooled(points)))
        before, after = values
        if not np.allclose(before, after, atol=1e-6 * spread_of(before), equal_nan=True):
            raise ModelError(
                f"{equality.name} depends on {name!r}, whose prior is improper, so it has no "
                f"prior density and no Bayes factor. Give {name!r} a proper prior, or test a "
                "function that is free of it, such as an effect divided by its scale."
            )


def _equations(
    equality: Equality, draws: Array, prior: Array, rng: np.random.Generator
) -> Equations:
    """The independent ones, in the coordinates that they depend on."""
    audited, model = equality.audited, equality.audited.model
    read = [model[name] for name in equality.needed]
    direct = {
        v.name for x in read for v in ([x] if x in model.free_RVs else parents(x, model.free_RVs))
    }
    if discrete := sorted(direct.intersection(audited.discrete)):
        raise ModelError(
            f"{equality.name} depends on the discrete variable {discrete[0]!r}, so it is not "
            "smooth. Test it as a region: lambda d: f(d) == value."
        )
    if angles := sorted(direct.intersection(audited.findings.circular)):
        raise ModelError(
            f"{equality.name} depends on the angle {angles[0]!r}, so it repeats with every turn. "
            f"Test the angle itself as an atom, or {NARROW_INTERVAL}."
        )
    # A start that was derived from another model's draws may have no spread of its own.
    scale = np.where(np.ptp(draws, axis=0) > 0, spread_of(draws), spread_of(prior))
    probes = np.vstack([draws[:: -(-len(draws) // PROBES)], prior[:PROBES]])
    columns = audited.columns(equality.sources)
    if len(columns) > MAX_COLUMNS or len(equality.value) > MAX_EQUATIONS:
        raise LimitError(
            f"{equality.name} has {len(equality.value):,} equations, on variables of "
            f"{len(columns):,} elements. The limits are {MAX_EQUATIONS:,} and {MAX_COLUMNS:,}. "
            "Test fewer at once, give the tested elements a variable of their own, or test an atom."
        )
    # Rounding gives a slope even to a constant, such as the diagonal of a correlation matrix.
    values = equality.values(probes)
    varying = np.flatnonzero(~(np.ptp(values, axis=0) < LAST_DIGITS * abs(values).min(axis=0)))
    residuals = partial(equality.residuals, rows=varying)
    # The prior's integral holds an improper variable at one value.
    held = tuple(audited.columns(audited.findings.improper))
    every = Equations(residuals, columns, scale[columns], equality.size, held=held)
    rows = np.empty(0, np.intp)
    if len(columns) and len(varying):
        columns = columns[np.nan_to_num(every.slopes(probes, (0.0, 1.0))).any(axis=(0, 1))]
        every = replace(every, columns=columns, scale=scale[columns])
    if len(columns) and len(varying):
        rows = varying[every.independent(probes[:PROBES])]
    equations = replace(every, function=partial(equality.residuals, rows=rows))
    if not len(rows) or (equations.at(prior) == 0).any(axis=1).mean() > MAX_MISSED:
        raise ModelError(
            f"The function in {equality.name} is constant over a part of the prior, or moves in "
            "steps, so it has no density. If it takes that value with some probability, test it "
            "as a region: lambda d: f(d) == value."
        )
    equations = equations.simplified(np.vstack([draws, prior[:STARTS]]), rng)
    if not equations.is_linear and len(rows) * len(columns) > MAX_SLOPES:
        raise LimitError(
            f"{equality.name} has {len(rows)} nonlinear equations in {len(columns)} coordinates, "
            f"and their product may be {MAX_SLOPES} at most. Test fewer at once, or make the "
            "quantity a free variable of the model and test it as an atom."
        )
    return equations


def _witnesses(equations: Equations, points: Array, spread: Array, prior: Target) -> Array:
    """Points of the level set near these, at which the prior has some density."""
    found = equations.projected(points, spread)
    found = found[np.isfinite(found).all(axis=1)]
    return found[np.isfinite(prior.log_density(found))] if len(found) else found


def _kinked(equality: Equality) -> ModelError:
    return ModelError(
        f"The function in {equality.name} has a kink at that value, or a slope that is zero or "
        "infinite, so its prior density there is zero, infinite or undefined. State the same "
        "hypothesis by a smooth function that crosses the value: a - b, and not abs(a - b) or "
        "(a - b)**2. A value at the edge of its range needs an atom on a free variable."
    )


def _best_chart(
    equality: Equality,
    equations: Equations,
    found: list[Array],
    draws: Array,
    rng: np.random.Generator,
) -> tuple[Chart, float]:
    """The straightest with the fewest walls that reaches the witnesses, and the share it misses."""
    if not len(witnesses := np.vstack(found)):
        raise ModelError(
            f"No point with {equality.name} was found where the prior has any density. The value "
            "is outside the function's range, or at its very edge, or the function jumps over it. "
            "Test a scale at zero as an atom on the free variable, and a distance at zero by the "
            "differences that it is made of."
        )
    _check_satisfied(equality, witnesses)
    centre = _central(found[1] if len(found[1]) else found[0])
    # Other pairings of the coordinates show where a chart's curves meet no level set at all.
    cloud = rng.permuted(witnesses, axis=0)
    ranked = []
    for chart in charts(equations, centre, rng):
        own = chart.suited_to(draws)
        missed = max(own.misses(x, rng).mean() for x in found if len(x))
        if missed <= MAX_MISSED:
            walls = np.isnan(own.placed(own.bases(cloud, rng))[1][:, 0]).mean()
            bend = own.bend(own.bases(witnesses, rng))
            ranked.append(((not len(own.pivots), round(walls + missed, 2), bend), missed, chart))
    if not ranked:
        raise ModelError(
            f"The points with {equality.name} lie on several branches that could not be solved for "
            "together. If they cross, as for a product that is zero, the prior density there is "
            f"infinite: test each factor as an atom. Otherwise test each branch, or "
            f"{NARROW_INTERVAL}."
        )
    _, missed, chart = min(ranked, key=lambda each: each[0])
    return chart, float(missed)


def _check_satisfied(equality: Equality, points: Array) -> None:
    if (~equality.holds(points)).mean() > MAX_IRREGULAR:
        raise ModelError(
            f"The equations in {equality.name} contradict each other, or a constraint of the "
            "model: where some of them hold, the others do not. Check the values."
        )


def _check_finite(
    equality: Equality,
    equations: Equations,
    names: list[str],
    prior: Target,
    centre: Array,
    spread: Array,
) -> None:
    """Refuse a prior whose mass on the level set does not fall off towards the edge of a variable.

    A difference between group effects has such a prior, if their scale has a density above zero at
    zero. With one coordinate held near its edge, the mass is Laplace's approximation in the others.
    """
    audited = equality.audited
    for name in names:
        bounded = _bounded(audited, name, audited.columns([name])[:MAX_EDGES], centre)
        below = [n for n in names if n != name and name in audited.findings.above([n])]
        if not bounded or not all(map(audited.ancestral.can_draw, below)):
            continue
        cases = list(product(bounded, (-1, 1), EDGES))
        points, spreads = np.tile(centre, (len(cases), 1)), np.tile(spread, (len(cases), 1))
        lower = audited.columns(below)
        for point, own, (column, sign, distance) in zip(points, spreads, cases, strict=True):
            point[column], own[column] = point[column] + sign * distance, 0
            # What lies below it is drawn afresh, so as to follow a funnel.
            drawn = audited.ancestral.draw(
                below, audited.in_space(point[None]), PROBES, fixed_stream()
            )
            values = audited.from_space(drawn[0])[:, lower]
            point[lower], own[lower] = values.mean(axis=0), values.std(axis=0)
        points = equations.projected(points, spreads)
        units = spreads[:, None, equations.columns] / equations.scale
        slopes = np.nan_to_num(equations.slopes(points, (-0.01, 0.01)) * units)
        masses = prior.log_density(np.nan_to_num(points)) + np.log(spreads[:, lower]).sum(axis=1)
        masses -= np.log(np.linalg.svd(slopes, compute_uv=False)).sum(axis=1)
        nearer, further = masses.reshape(-1, 2).T
        if (np.isfinite(nearer + further) & (further > nearer - LEAST_FALL)).any():
            raise _infinite(equality, name)


def _check_settled(equality: Equality, points: Array, witnesses: Array) -> None:
    """Chains on a prior of infinite mass run towards an edge, until rounding stops them."""
    audited = equality.audited
    beyond = np.maximum(witnesses.min(axis=0) - points, points - witnesses.max(axis=0))
    for column in np.flatnonzero((beyond > EDGES[0]).mean(axis=0) > MAX_IRREGULAR):
        name = audited.layout.name_of(int(column))
        if _bounded(audited, name, [int(column)], _central(witnesses)):
            raise _infinite(equality, name)


def _bounded(audited: Audited, name: str, columns: Iterable[int], centre: Array) -> list[int]:
    """Those of a variable's coordinates that lead to an edge, which its transform bends towards.

    The others are in the variable's own units, as are those of a zero sum or an order's first.
    """
    if not audited.images(name):
        return []
    read, found = reader(audited, [name]), []
    for column in columns:
        points = np.tile(centre, (3, 1))
        points[:, column] += (0, 1, 3)
        near, far = np.diff(read(points, fixed_stream(), False)[name], axis=0)
        if not np.linalg.norm(far - 2 * near) < STRAIGHT * np.linalg.norm(far):
            found.append(column)
    return found


def _infinite(equality: Equality, name: str) -> ModelError:
    return ModelError(
        f"The prior density of {equality.name} is infinite, since ever more of it comes from the "
        f"edge of the support of {name!r}. If that is a scale, test it instead, with "
        f"{{{name!r}: 0}}. Or give it a prior that vanishes at the edge."
    )


def _integral(
    whole: Target,
    terrain: Terrain,
    chart: Chart,
    columns: Indices,
    draws: Array,
    starts: list[Array],
    budget: Budget,
    rng: np.random.Generator,
) -> Integral:
    """Over these `columns` of the level set, with its draws as points of `whole`.

    It starts from the best of `starts`, or from the `draws` moved along their regression if those
    have the higher density, as they do where the level set is far from the draws.
    """
    level, free = OnLevelSet(whole, chart), np.setdiff1d(columns, chart.pivots)
    with np.errstate(all="ignore"):
        adjusted = adjusted_to_zero(draws, chart.equations.at(draws))
        starts = [chart.bases(x, rng) for x in (*starts, adjusted) if len(x)]
        heights = [np.nan_to_num(level.log_density(x), nan=-np.inf, neginf=-np.inf) for x in starts]
    best = int(np.argmax([np.quantile(x, 0.25, method="lower") for x in heights]))
    if not len(start := starts[best][np.isfinite(heights[best])]):
        raise ConvergenceError("No point to start from was found. Test a value nearer the draws.")
    target, warm = Pinned(level, start[0], free), WarmStart(start[:, free])
    limits: dict[str, Any] = {
        "target_mcse": budget.target_mcse,
        "max_evaluations": int(budget.max_evaluations),
    }
    integrate: Callable[[], Integral] = partial(log_integral, target, None, warm, rng=rng, **limits)
    terrain = replace(terrain, target=OnLevelSet(terrain.target, chart)).pinned(start[0], free)
    found = integral_over_modes(target, integrate, warm.points[None], terrain, budget, rng).whole
    bases = target.filled(found.points)
    with np.errstate(all="ignore"):
        return replace(found, points=chart.placed(pooled(bases))[0].reshape(bases.shape))
