"""Choose how a Bayes rule finds its posteriors, from data sets simulated with a known truth."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pmdecide.decisions.losses.windows import ZeroOne
from pmdecide.errors import InputError
from pmdecide.model.density import Density
from pmdecide.model.likelihood import Likelihood
from pmdecide.model.simulate import Simulator
from pmdecide.model.variables import Values, take
from pmdecide.numerics.outcomes import list_outcomes
from pmdecide.numerics.target import Array
from pmdecide.rules.best_actions import BestActions
from pmdecide.rules.joint import Joint
from pmdecide.rules.local_posteriors import Local
from pmdecide.rules.nested_posteriors import Nested
from pmdecide.rules.posteriors import Discrete, Method, Sampled
from pmdecide.rules.sample_space import layout_of
from pmdecide.streams import fixed_stream

LINE_TOLERANCE, TOLERANCE = 1e-4, 2e-3
MAX_MISSED = 0.006
MAX_LOCAL_SIZE, MAX_SLICED_SIZE, MAX_DISCRETE = 100, 40, 20_000
MAX_SCALES, FIT_ROWS, FUNNEL = 4, 100, 3.0
FEW_DATA_SETS = 40
VALUES_PER_DRAW = 32
POOL = 12
# Past this in unconstrained space, a constrained value rounds to its bound.
SATURATED = 25


def choose_methods(
    simulator: Simulator,
    best: BestActions,
    trial: Values,
    tolerance: float | None,
    max_draws: int,
    rng: np.random.Generator,
    backend: str | None,
) -> list[Method]:
    """An exact sum if there is one. Else local nodes, if they miss no mode, then prior draws."""
    _refuse_mode(best, trial)
    likelihood, names = Likelihood(simulator, backend), _names_read(best, trial, simulator)
    methods: list[Method] = []
    # Where the same few data sets keep coming, each is solved once, and precision is cheap.
    seen = {name: trial[name] for name in simulator.observed}
    share = 0.1 if len(np.unique(layout_of(seen).join(seen), axis=0)) <= FEW_DATA_SETS else 1.0
    if set(simulator.sources(names)) == set(simulator.free):
        prior = Density(simulator.space, without=simulator.observed, backend=backend)
        if listed := _listed(simulator, prior, names, trial):
            return [Discrete(likelihood, best, *listed)]
        if found := _unconstrained(simulator, trial):
            rows, points = found
            ends = points[np.unique([points.argmin(axis=0)[:2], points.argmax(axis=0)[:2]])]
            joint = Joint(simulator, likelihood, prior, names, np.vstack([points[:POOL], ends]))
            own = tolerance or share * (LINE_TOLERANCE if joint.size == 1 else TOLERANCE)
            data = {name: trial[name][rows] for name in simulator.observed}
            methods = _about_modes(joint, best, own, data, points)
    drawn = dict.fromkeys([*likelihood.parameters, *names])
    width = sum(simulator.examples[name].size for name in drawn)
    draws = simulator.draw(
        {}, max_draws * VALUES_PER_DRAW // max(width, VALUES_PER_DRAW), rng, drawn
    )
    return [*methods, Sampled(likelihood, best, draws, tolerance or share * TOLERANCE)]


def _about_modes(
    joint: Joint, best: BestActions, tolerance: float, data: Values, truth: Array
) -> list[Method]:
    """Slices along a scale come first if the whole posterior is much further from normal."""
    local, simulator = Local(joint, best, tolerance), joint.simulator
    columns = simulator.space.layout.slices
    scales = [
        n for n in simulator.free if _is_bounded(simulator, n) and simulator.examples[n].size == 1
    ]
    sliced = [Nested(joint, best, tolerance, n, columns[n].start) for n in scales[:MAX_SCALES]]
    candidates: list[Local | Nested] = [local]
    if sliced and 1 < joint.size <= MAX_SLICED_SIZE:

        def misfit(method: Local | Nested) -> float:
            found = method.misfit(take(data, slice(FIT_ROWS)), truth[:FIT_ROWS])
            return float(np.quantile(np.nan_to_num(abs(found), nan=1e300), 0.9))

        least, place = min((misfit(method), place) for place, method in enumerate(sliced))
        is_funnel = misfit(local) > max(2 * least, FUNNEL)
        candidates = [sliced[place]] if is_funnel else [local, sliced[place]]
    return [method for method in candidates if method.missed(data, truth) <= MAX_MISSED]


def _is_bounded(simulator: Simulator, name: str) -> bool:
    return simulator.model.rvs_to_transforms[simulator.model[name]] is not None


def _refuse_mode(best: BestActions, trial: Values) -> None:
    loss = best.scoring.loss
    if isinstance(loss, ZeroOne) and not loss.half_width:
        values = loss.values(best.scoring.dataset({n: v[:, None] for n, v in trial.items()}, 1))
        if values.dtype.kind == "f" and len(np.unique(values)) == values.size:
            raise InputError(
                f"{loss.subject} is continuous, so under zero_one every action misses and every "
                "rule has the same risk. Give zero_one a half_width."
            )


def _names_read(best: BestActions, trial: Values, simulator: Simulator) -> list[str]:
    """The free variables, and only those Deterministics without which the loss fails."""
    values = {name: trial[name][:8, None] for name in simulator.parameters}
    weights = np.full((8, 1), 1 / 8)
    best(values, weights)
    for name in [name for name in values if name not in simulator.free]:
        fewer = {other: value for other, value in values.items() if other != name}
        try:
            best.losses(fewer, best(fewer, weights))
        except (ValueError, KeyError, AttributeError):
            continue
        values = fewer
    return list(values)


def _listed(
    simulator: Simulator, prior: Density, names: Sequence[str], trial: Values
) -> tuple[Values, Any] | None:
    """The values and log probabilities of a discrete prior, if they are few."""
    if len(simulator.space.discrete_names) < len(simulator.free):
        return None
    layout = simulator.space.layout

    def log_mass(points: Any) -> Any:
        return np.nan_to_num(prior.log_density(points.astype(float)), nan=-np.inf)[None]

    if (found := list_outcomes(log_mass, layout.join(trial), MAX_DISCRETE)) is None:
        return None
    points, (probability,) = found
    rng = fixed_stream()
    return simulator.draw(layout.split(points), len(points), rng, names), np.log(probability)


def _unconstrained(simulator: Simulator, trial: Values) -> tuple[Any, Any] | None:
    """Rows of the trial, and their parameters in the sampler's space, unless those have atoms."""
    space = simulator.space
    if space.discrete_names or space.layout.size > MAX_LOCAL_SIZE:
        return None
    points = space.unconstrain({name: trial[name] for name in simulator.free})
    bounded = np.array([_is_bounded(simulator, n) for n in simulator.free])[space.layout.blocks]
    # A very vague prior puts draws on a bound by rounding, and then others come close to it.
    extreme = bounded & ~(abs(points) < SATURATED)
    rounded = extreme & (extreme & np.isfinite(points)).any(axis=0)
    others = np.sort(np.where(rounded, np.nan, points), axis=0)
    if (others[1:] == others[:-1]).any() or (~np.isfinite(points) & ~rounded).any():
        return None
    rows = np.flatnonzero(np.isfinite(points).all(axis=1))
    return (rows, points[rows]) if len(rows) > 4 * POOL else None
