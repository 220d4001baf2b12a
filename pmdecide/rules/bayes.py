"""The Bayes rule: for each data set, the action of least posterior expected loss.

The posteriors come from `posteriors`, with no MCMC. Data sets simulated from the prior, whose true
parameters are exact posterior draws, choose among its kinds of node and then check the rule, as in
simulation-based calibration.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.arguments import check_positive
from pmdecide.decisions.losses.estimates import ZeroOne
from pmdecide.display.content import Check
from pmdecide.display.progress import progress
from pmdecide.errors import ConvergenceError, InputError, ModelError
from pmdecide.model.density import Density
from pmdecide.model.simulation.likelihood import Likelihood
from pmdecide.model.simulation.simulate import Simulator
from pmdecide.model.variables import Values, take, with_rows
from pmdecide.results import RandomSeed, resolve_seed
from pmdecide.rules.bayes_actions import BestActions
from pmdecide.rules.grid import MAX_VALUES, check_draws, check_work, count_of, describe
from pmdecide.rules.posteriors import (
    MAX_ERROR,
    BayesActions,
    Enumeration,
    ImportanceSampling,
    Joint,
    LaplaceNodes,
    NodeKind,
    PriorSampling,
    Quadrature,
    SlicedSampling,
    refine,
)
from pmdecide.rules.rule import Designs, ModelRule, in_order
from pmdecide.rules.sample_space import layout_of, list_outcomes
from pmdecide.rules.scoring import Scoring
from pmdecide.streams import fixed_stream, stream
from pmdecide.target import Array

QUADRATURE_TOLERANCE, TOLERANCE = 1e-4, 2e-3
"""The default `tolerance` for one parameter, where precision is cheap, and for more."""
FEW_DATA_SETS = 40
"""With no more distinct ones than this among those simulated, the tolerance is a tenth."""
KNOWN_TRUTHS, MAX_MISSED = 400, 0.006
"""The data sets simulated, and the share whose truths the nodes may miss: two of them."""
CHECKED_VALUES, MAX_Z = 1600, 6
"""The rule is tried on about this many true values. Losses are skewed, so the limit is wide."""
TYPICAL_NODES = 1000
"""For each data set, to judge the work before it is done."""
MAX_DISCRETE, MAX_LAPLACE_SIZE, MAX_SLICED_SIZE = 20_000, 100, 40
"""Enumeration costs the number of values, and a Hessian by differences the size squared."""
MAX_SCALES, MISFIT_ROWS, FUNNEL = 4, 100, 3.0
"""The scales tried for slicing, on how many data sets, and the misfit that shows a funnel."""
VALUES_PER_DRAW = 32
"""A wider model gets fewer than `max_draws` prior draws, which bounds their memory."""
NODES_FOR_LOSS = 3000
"""A few dozen nodes can settle an action, and leave its expected loss some percent off."""
POOL = 12
"""Prior draws that Newton's method may start from."""
SATURATED = 25
"""Past this in unconstrained space, a constrained value rounds to its bound."""


class BayesRule(ModelRule):
    """Takes the action of least posterior expected loss. Each kind of node tries what is left."""

    def __init__(self, simulator: Simulator, best: BestActions, kinds: Sequence[NodeKind]) -> None:
        super().__init__(simulator, best.coords)
        self._best, self._kinds = best, kinds

    def choose(self, data: Values) -> tuple[Any, Any]:
        action = self._solve(data).action
        return np.ones((1, len(action))), action[None]

    def expected_loss(self, data: Any) -> xr.DataArray:
        """The posterior expected loss of the action taken, for each data set."""
        rows = self._read(data)
        found = [
            (where, rule._solve(own, fewest=NODES_FOR_LOSS).expected)
            for where, rule, own in self._by_design(rows)
        ]
        return rows.label(in_order(*zip(*found, strict=True)))

    def _solve(self, data: Values, least: float = 1.0, fewest: int = 0) -> BayesActions:
        """Solve each distinct data set once, and refuse if less than a share `least` can be."""
        _, pending, copies = np.unique(layout_of(data).join(data), True, True, axis=0)
        firsts = pending[copies]
        parts: list[BayesActions] = []
        for kind in self._kinds:
            parts += refine(kind, data, pending, partial(kind.decide, self._best), fewest)
            pending = np.setdiff1d(pending, np.concatenate([pending[:0], *(p.rows for p in parts)]))
        rows = np.flatnonzero(~np.isin(firsts, pending))
        if len(rows) < least * len(firsts):
            raise ConvergenceError(
                f"The Bayes rule found no posterior for {describe(take(data, pending[0]))}. "
                "Correct these data if the model and its prior can't give them. Otherwise the "
                "posterior is too hard for it: raise max_draws, give the priors lighter tails, or "
                "write the rule yourself."
            )
        solved = BayesActions.joined(parts)
        solved = solved[np.argsort(solved.rows)]
        return replace(solved[np.searchsorted(solved.rows, firsts[rows])], rows=rows)

    def try_out(self, data: Values, truth: Values) -> Check:
        """Over data from the prior, the losses met must average the losses expected."""
        solved = self._solve(data, least=0.5)
        met = self._best.losses({n: v[None, solved.rows] for n, v in truth.items()}, solved.action)
        # Weights that depend on the data alone keep the mean at zero, and tame heavy-tailed priors.
        scale = abs(solved.expected) + np.median(abs(solved.expected)) + 1e-300
        excess = (met[0] - solved.expected) / scale
        # The floor on the variance allows for rare losses that these few data sets have not met.
        z = abs(excess.mean()) / np.sqrt((excess.var() + 0.25) / len(excess))
        detail = (
            f"by {self._kinds[0].name}; on {len(excess)} data sets from the prior its error is "
            f"{np.median(solved.error):.1g}, and the losses met are {z:.1f} standard errors "
            "from those expected"
        )
        if not z < MAX_Z:
            raise ConvergenceError(
                f"The Bayes rule failed its own check: posteriors {detail}. Check that each "
                "CustomDist draws from the distribution that its logp states."
            )
        if unsolved := count_of(data) - len(excess):
            return Check("posterior", False, f"{detail}; it would refuse {unsolved} others")
        return Check("posterior", True, detail)


def bayes(
    loss: Any,
    actions: Any = None,
    *,
    tolerance: float | None = None,
    max_draws: int = 2**18,
    max_values: float = MAX_VALUES,
    model: Any = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    backend: str | None = None,
) -> BayesRule:
    """The rule that minimises posterior expected loss under the model's prior, with no MCMC.

    Each data set gets more nodes until two halves of them lead to nearly the same expected loss.
    The rule is also tried on data simulated from the prior, where the truth is known.

    Parameters
    ----------
    loss, actions
        As for `decide`. A ready-made loss needs no actions, and is the only kind that can have a
        vector of them.
    tolerance
        The expected loss that the approximation may give away, as a share of the posterior
        standard deviation of the loss. By default 0.0001 for one parameter, and otherwise 0.002.
    max_draws
        The most prior draws to weight, for posteriors that have several modes or discrete parts.
    max_values, model, random_seed, progressbar, backend
        As for `risk`.

    Returns
    -------
    BayesRule
        A rule, with `expected_loss(data)` and `checks`.
    """
    check_positive(max_draws=max_draws)
    if tolerance is not None and not 0 < tolerance <= MAX_ERROR:
        raise InputError(f"tolerance must be above 0 and at most {MAX_ERROR}, not {tolerance}.")
    simulator = Simulator(model, (), backend)
    max_draws = check_draws(max_draws, "max_draws", TYPICAL_NODES)
    check_work(KNOWN_TRUTHS * TYPICAL_NODES, simulator.width, max_values)
    if not simulator.free:
        raise ModelError("The model has no free variable, so it has no prior to be Bayes for.")
    simulator.require(simulator.free)
    simulator.check_transforms({})
    seed = resolve_seed(random_seed)
    rng = stream(seed, "Bayes rule")
    names = [*simulator.parameters, *simulator.free, *simulator.observed]
    trial = with_rows(simulator.draw({}, KNOWN_TRUTHS, rng, names), KNOWN_TRUTHS)
    truth = {name: trial[name] for name in simulator.parameters}
    best = BestActions(Scoring(loss, actions, simulator.labels, take(truth, None)))
    with progress("Bayes rule", progressbar) as advance:
        kinds = _choose_nodes(simulator, best, trial, tolerance, max_draws, rng, backend)
        rule = BayesRule(simulator, best, kinds)
        advance("trying it on known truths", 0.3)
        rows = slice(max(KNOWN_TRUTHS // 4, CHECKED_VALUES // simulator.space.layout.size))
        data = {name: trial[name][rows] for name in simulator.observed}
        rule.checks = (rule.try_out(data, take(truth, rows)),)

    def rebuilt(copy: Any, design: Values) -> BayesRule:
        return bayes(
            loss,
            actions,
            tolerance=tolerance,
            max_draws=max_draws,
            max_values=max_values,
            model=copy,
            random_seed=seed,
            progressbar=False,
            backend=backend,
        )

    rule.designs = Designs(model, simulator, {}, rebuilt)
    return rule


def _choose_nodes(
    simulator: Simulator,
    best: BestActions,
    trial: Values,
    tolerance: float | None,
    max_draws: int,
    rng: np.random.Generator,
    backend: str | None,
) -> list[NodeKind]:
    """An exact sum if there is one. Else nodes about modes, if they miss none, then prior draws."""
    _refuse_mode(best, trial)
    likelihood, names = Likelihood(simulator, backend), _names_read(best, trial, simulator)
    kinds: list[NodeKind] = []
    # Where the same few data sets keep coming, each is solved once, and precision is cheap.
    seen = {name: trial[name] for name in simulator.observed}
    share = 0.1 if len(np.unique(layout_of(seen).join(seen), axis=0)) <= FEW_DATA_SETS else 1.0
    if set(simulator.sources(names)) == set(simulator.free):
        prior = Density(simulator.space, without=simulator.observed, backend=backend)
        if listed := _enumerated(simulator, prior, names, trial):
            return [Enumeration(likelihood, *listed)]
        if found := _unconstrained(simulator, trial):
            rows, points = found
            ends = points[np.unique([points.argmin(axis=0)[:2], points.argmax(axis=0)[:2]])]
            joint = Joint(simulator, likelihood, prior, names, np.vstack([points[:POOL], ends]))
            own = tolerance or share * (QUADRATURE_TOLERANCE if joint.size == 1 else TOLERANCE)
            data = {name: trial[name][rows] for name in simulator.observed}
            kinds = _about_modes(joint, own, data, points)
    drawn = dict.fromkeys([*likelihood.parameters, *names])
    width = sum(simulator.examples[name].size for name in drawn)
    draws = simulator.draw(
        {}, max_draws * VALUES_PER_DRAW // max(width, VALUES_PER_DRAW), rng, drawn
    )
    return [*kinds, PriorSampling(likelihood, draws, tolerance or share * TOLERANCE)]


def _about_modes(joint: Joint, tolerance: float, data: Values, truth: Array) -> list[NodeKind]:
    """Slices along a scale come first if the whole posterior is much further from normal."""
    simulator = joint.simulator
    local = (Quadrature if joint.size == 1 else ImportanceSampling)(joint, tolerance)
    scales = [
        n for n in simulator.free if _is_bounded(simulator, n) and simulator.examples[n].size == 1
    ]
    sliced = [SlicedSampling(joint, tolerance, name) for name in scales[:MAX_SCALES]]
    candidates: list[LaplaceNodes] = [local]
    if sliced and 1 < joint.size <= MAX_SLICED_SIZE:

        def misfit(kind: LaplaceNodes) -> float:
            found = kind.misfit(take(data, slice(MISFIT_ROWS)), truth[:MISFIT_ROWS])
            return float(np.quantile(np.nan_to_num(abs(found), nan=1e300), 0.9))

        least, place = min((misfit(kind), place) for place, kind in enumerate(sliced))
        is_funnel = misfit(local) > max(2 * least, FUNNEL)
        candidates = [sliced[place]] if is_funnel else [local, sliced[place]]
    return [kind for kind in candidates if kind.missed(data, truth) <= MAX_MISSED]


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


def _enumerated(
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
    if space.discrete_names or space.layout.size > MAX_LAPLACE_SIZE:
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
