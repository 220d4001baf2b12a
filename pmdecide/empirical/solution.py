"""The maximum of a marginal likelihood, by the most exact method that the model allows.

The first of these that applies is used:

1. With no continuous latent value, the likelihood itself.
2. With normal latent values, Laplace's approximation, which is then exact.
3. With small independent groups, adaptive quadrature, if a rule agrees with a finer one.
4. Monte Carlo maximum likelihood, from the maximum of Laplace's approximation, or else from that of
   a variational bound, or else from the start.

Laplace's approximation takes its Hessian from the model's design matrices if it is large and has
them, and otherwise by colouring.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import numpy as np

from pmdecide.caching import cached_property
from pmdecide.empirical.approximations import Approximation, LaplaceLikelihood, VariationalBound
from pmdecide.empirical.barrier import EXTRAPOLATION_ERROR, off_boundary
from pmdecide.empirical.bfgs import Optimum, Point, profile_direction, with_diagonal_basis
from pmdecide.empirical.joint import IndependentGroups, Joint
from pmdecide.empirical.likelihood import DirectLikelihood, Evaluation, Integral
from pmdecide.empirical.monte_carlo import MonteCarloLikelihood
from pmdecide.empirical.monte_carlo_search import FEW_DRAWS, FinalDraws, MonteCarloSearch
from pmdecide.empirical.multistart import first_ascent, refined, search, survey
from pmdecide.empirical.quadrature import MAX_WIDTH, SPACINGS, QuadratureLikelihood, Rule
from pmdecide.errors import ConvergenceError, ModelError
from pmdecide.inference.block_arrow import BlockArrow, Gaussian
from pmdecide.inference.colouring import find_pattern
from pmdecide.inference.hmc import CHAINS_RETURNED
from pmdecide.inference.laplace import Given, Laplace
from pmdecide.streams import fixed_stream
from pmdecide.target import Advance, Array

# Tolerances of Laplace's fit. Newton's method is exact for a normal, from any point near enough
# that rounding does no harm. A transport's error need only be small beside the Monte Carlo noise,
# and a quadrature rule hardly feels where it is centred.
ONE_STEP, FOR_TRANSPORT, FOR_NODES = 1e3, 1e-7, 1e-6
# A rule's error in nats and in standard errors: for search and profiles, and for the estimate.
ROUGH, FINE = 0.02, 0.002
# Nodes are cheap in one dimension. There, rules start at the first of these levels, and must agree
# with the second, which is fine and wide enough to see another mode.
FIRST_LEVEL, THOROUGH_LEVEL = 2, 6
# Over this move in a log, a maximum beside a plateau falls by more than this share of a parabola's
# fall. A ripple of a rule's error does not.
PLATEAU_MOVE, LEAST_FALL = 0.5, 0.1
# No error is claimed to be below this many standard errors.
MIN_ERROR = 1e-4
# Beside a scale of this size, a difference over a hundredth of a unit keeps only half its digits.
HUGE_SCALE = 1e6

MethodName = Literal["direct", "normal", "quadrature", "Monte Carlo"]


@dataclass(frozen=True)
class Method:
    """A way to integrate, and `start`, a warm start at the point where it was chosen.

    `rough` is for searching. If there is no `exact` likelihood, it only leads the way for Monte
    Carlo. `finer` is a still more accurate one, by which to measure the error of `exact`.
    """

    name: MethodName
    start: Evaluation | None
    rough: Integral
    exact: Integral | None = None
    finer: Integral | None = None
    laplace: LaplaceLikelihood | None = None
    level: int = 0

    def is_as_good_as(self, other: "Method") -> bool:
        one, two = self.laplace, other.laplace
        if one and two and not one.solver.pattern.same_as(two.solver.pattern):
            return False
        return self.name == other.name and self.level >= other.level


@dataclass(frozen=True)
class ExactDraws:
    """From the `exact` integral's evaluation at the optimum. `likelihood` may be a rougher one."""

    likelihood: Integral
    exact: Integral
    here: Evaluation

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        length = -(-count // CHAINS_RETURNED)
        return np.stack([self.exact.draw(self.here, length, rng) for _ in range(CHAINS_RETURNED)])


@dataclass(frozen=True)
class GivenDraws:
    """Those of the `likelihood` at its anchor."""

    likelihood: MonteCarloLikelihood

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        length = -(-count // CHAINS_RETURNED)
        rows = self.likelihood.draw(self.likelihood.anchor, CHAINS_RETURNED * length, rng)
        return rows.reshape(CHAINS_RETURNED, length, -1)


@dataclass(frozen=True)
class Solution:
    """A maximum, and the way to draw the latent values there.

    Attributes
    ----------
    log_value
        The maximum. Under Monte Carlo it is NaN: it is still to be estimated from the draws.
    errors, value_error
        Numerical errors: a root of their covariance in the hyperparameters, and that of the value.
    latent
        The source of draws, and of the likelihood for profiles.
    is_guided
        Whether Monte Carlo only had to correct a close approximation, of a log-concave density.
    others
        Lower maxima, with values relative to the optimum's.
    effort
        The nodes for each group, or the draws that located the optimum.
    """

    method: MethodName
    optimum: Optimum
    log_value: float
    errors: Array
    value_error: float
    latent: ExactDraws | FinalDraws | GivenDraws
    others: Sequence[Evaluation]
    laplace: LaplaceLikelihood | None
    effort: int
    is_guided: bool = False

    @property
    def likelihood(self) -> Integral:
        return self.latent.likelihood

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """At least that many, shaped (chain, draw, size)."""
        return self.latent.draw(count, rng)

    @cached_property
    def inside(self) -> Evaluation:
        """The optimum, or a point a little way off its boundaries."""
        return off_boundary(self.likelihood, self.optimum)


def solve(
    joint: Joint,
    starts: Sequence[Array],
    rng: np.random.Generator,
    *,
    draws: int,
    target_mcse: float,
    advance: Advance,
) -> Solution:
    """`target_mcse` is in standard errors."""
    advance("maximising", 0.1)
    method, optimum, others = _search_by_structure(joint, starts) or (None, None, [])
    if method and method.exact and optimum:
        if solution := _exact(method, optimum, others):
            return solution
        optimum, others = None, []

    laplace = method.laplace.loosened(FOR_TRANSPORT) if method and method.laplace else None
    bound, guided = VariationalBound(joint), None
    if laplace and optimum:
        guided = MonteCarloSearch(joint, [laplace], rng, advance).from_guide(
            optimum, target_mcse, draws
        )
    refusal = None
    if optimum is None:
        with suppress(ConvergenceError):
            if gaussian := (first := first_ascent(bound, starts)).here.gaussian:
                joint.check_spreads(gaussian.conditional_scale)
            optimum, others, refusal = survey(bound, first)
    if isinstance(refusal, ModelError):
        raise refusal
    start, basis = Evaluation(starts[0], np.nan), None
    if optimum and refusal:
        # A bound often shrinks a scale onto a plateau, which draws from there could not leave.
        is_weak = joint.logarithmic & (optimum.errors > 1)
        start = Evaluation(np.where(is_weak, starts[0], optimum.hyper), np.nan)
    elif optimum:
        start, basis = optimum.here, optimum.basis
    transports: list[Approximation] = [laplace, bound] if laplace else [bound]
    found = guided or MonteCarloSearch(joint, transports, rng, advance).in_rounds(
        start, basis, target_mcse, draws
    )
    return Solution(
        method="Monte Carlo",
        optimum=replace(found.optimum, coverage=optimum.coverage if optimum else "none"),
        log_value=np.nan,
        errors=np.hstack([found.errors, MIN_ERROR * found.optimum.basis]),
        value_error=0.0,
        latent=found.final,
        others=_relative(others, optimum.value) if optimum else [],
        laplace=laplace,
        effort=found.used,
        is_guided=bool(guided and laplace and laplace.has_one_mode(found.optimum.here)),
    )


def choose_method(
    joint: Joint,
    hyper: Array,
    basis: Array | None = None,
    near: Evaluation | None = None,
    may_be_normal: bool = True,
) -> Method | None:
    """The best method at this point, or None if there is no mode to work from.

    Without a `basis` the point is only a start, and no rule is tested for accuracy there.
    """
    if not len(joint.start):
        return Method("direct", None, DirectLikelihood(joint), DirectLikelihood(joint))
    if (laplace := _laplace_of(joint, hyper, near)) is None:
        return None
    if (here := laplace.at(hyper, near)).gaussian is None:
        return None
    groups, width = laplace.groups, laplace.solver.pattern.members.shape[1]
    if may_be_normal and laplace.is_exact(hyper, here.gaussian):
        laplace = laplace.loosened(ONE_STEP)
        return Method("normal", here, laplace, laplace, laplace=laplace)
    if groups and width <= MAX_WIDTH:
        first, thorough = (FIRST_LEVEL, THOROUGH_LEVEL) if width == 1 else (0, 0)
        rules = filter(None, (Rule.at_level(k, width) for k in range(first, len(SPACINGS))))
        centres = laplace.loosened(FOR_NODES)
        ladder = [QuadratureLikelihood(joint, centres, groups, rule) for rule in rules]
        if basis is None:
            return Method("quadrature", here, ladder[0], ladder[0], laplace=laplace)
        if method := _coarsest_rules(ladder, Point(here, basis), thorough - first):
            return method
    return Method("Monte Carlo", here, laplace, laplace=laplace)


def _laplace_of(joint: Joint, hyper: Array, near: Evaluation | None) -> LaplaceLikelihood | None:
    """With the structure that shows at a point near the mode, where nothing cancels by chance."""
    size, gaussian = len(joint.start), near.gaussian if near else None
    jitter = fixed_stream().uniform(0.2, 0.4, (2, size))
    offset, step = jitter * gaussian.conditional_scale if gaussian else jitter
    point = offset + (gaussian.mean if gaussian else joint.start)
    if (solver := _with_design(joint, hyper, point, step)) is not None:
        is_normal = joint.design and joint.design.predictors.is_whole
        found = (
            None
            if is_normal
            else IndependentGroups.probed(joint, solver.pattern, hyper, point, step)
        )
        return LaplaceLikelihood(joint, solver, found)
    if (pattern := find_pattern(Given(joint, hyper), point, step)) is None:
        return None
    groups = IndependentGroups.probed(joint, pattern, hyper, point, step)
    if groups is None and size <= MAX_WIDTH:
        pattern = BlockArrow(size, np.arange(size)[None], np.empty(0, np.intp))
        groups = IndependentGroups.probed(joint, pattern, hyper, point, step)
    return LaplaceLikelihood(joint, Laplace(joint, pattern), groups)


def _with_design(joint: Joint, hyper: Array, point: Array, step: Array) -> Laplace | None:
    if len(point) <= MAX_WIDTH or joint.design is None or joint.design.elimination is None:
        return None
    solver = Laplace.with_design(joint, joint.design, joint.design.elimination)
    # PyTensor lacks the derivative of some distributions in their shape.
    with suppress(NotImplementedError):
        return solver if solver.design_holds(hyper, point, step) else None
    return None


def _coarsest_rules(
    ladder: list[QuadratureLikelihood], point: Point, thorough: int
) -> Method | None:
    """Those that agree, in value and slope, with the next and with the `thorough` one."""

    @cache
    def measured(level: int) -> Array:
        here = point.on(ladder[level]).here
        return np.append(ladder[level].slope(here, point.basis), here.value)

    def error(level: int) -> float:
        others = {level + 1, max(level + 1, thorough)}
        return max(np.abs(measured(level) - measured(k)).max() for k in others)

    levels = range(len(ladder) - 1)
    if (rough := next((level for level in levels if error(level) < ROUGH), None)) is None:
        return None
    # The trapezoid rule converges so fast that the last rule is far better than its neighbour.
    fine = next((level for level in levels[rough:] if error(level) < FINE), levels[-1] + 1)
    finer, laplace = ladder[fine + 1 if fine in levels else fine - 1], ladder[0].laplace
    return Method("quadrature", point.here, ladder[rough], ladder[fine], finer, laplace, rough)


def _search_by_structure(
    joint: Joint, starts: Sequence[Array]
) -> tuple[Method, Optimum, list[Point]] | None:
    """Search, and search again if the structure at the maximum calls for another method.

    None if a search that rests on the mode of the latent values comes to nothing.
    """
    methods = filter(None, (_method_at_start(joint, start) for start in starts))
    # The structure is clearest at the likeliest start, where there is the least rounding.
    method = max(methods, key=lambda each: each.start.value if each.start else 0.0, default=None)
    if method is None:
        return None
    top = None
    try:
        top = first_ascent(method.rough, starts, method.start)
        # Near a boundary every model looks normal.
        basis, is_normal = with_diagonal_basis(method.rough, top).basis, method.name == "normal"
        method = choose_method(joint, top.hyper, basis, top.here, is_normal)
        for _ in range(4):
            if method is None:
                break
            rough = method.rough
            optimum, others = search(rough, top.on(rough), starts if len(starts) > 1 else ())
            inside = off_boundary(rough, optimum)
            better = choose_method(joint, inside.hyper, optimum.basis, inside, is_normal)
            if better and method.is_as_good_as(better):
                return (better if better.level == method.level else method), optimum, others
            method, top = better, Point(optimum.here, top.basis)
    except ConvergenceError:
        if method and method.name in ("direct", "normal"):
            raise
    if method and top and method.name == "quadrature":
        _check_spreads(method.rough, top)
    return None


def _method_at_start(joint: Joint, hyper: Array) -> Method | None:
    """Probes of unit length are lost in rounding if the latent values share a huge scale."""
    scales = np.full(len(joint.start), np.exp(hyper[joint.logarithmic].max(initial=0.0)))
    if (method := choose_method(joint, hyper)) or not (scales > HUGE_SCALE).any():
        return method
    wide = Evaluation(hyper, np.nan, Gaussian.independent(joint.start, scales))
    return choose_method(joint, hyper, None, wide)


def _exact(method: Method, rough: Optimum, others: list[Point]) -> Solution | None:
    """None if no quadrature rule has a maximum that a finer one confirms."""
    exact = method.exact
    assert exact is not None
    optimum = rough.on(exact) if exact is method.rough else refined(exact, rough)
    finer = method.finer or exact
    check = optimum.on(finer)
    shift = optimum.basis @ finer.slope(check.here, optimum.basis)
    if isinstance(exact, QuadratureLikelihood) and not _is_top_of(finer, check):
        _check_spreads(exact, optimum)
        return _by_next_rule(method, exact, optimum)
    left = exact.tolerance / 100 + EXTRAPOLATION_ERROR * abs(optimum.shortfall)
    return Solution(
        method=method.name,
        optimum=optimum,
        log_value=optimum.value + optimum.shortfall,
        errors=np.column_stack([shift, MIN_ERROR * optimum.basis]),
        value_error=abs(check.value - optimum.value) + left,
        latent=ExactDraws(method.rough, exact, optimum.here),
        others=_relative(others, rough.value),
        laplace=method.laplace,
        effort=len(exact.rule.nodes) if isinstance(exact, QuadratureLikelihood) else 0,
    )


def _by_next_rule(method: Method, last: QuadratureLikelihood, top: Point) -> Solution | None:
    """A rule's error that grows on the way to a boundary makes a maximum of its own."""
    if (rule := last.finer) is None or (finer := rule.finer) is None:
        return None
    try:
        optimum, others = search(rule, first_ascent(rule, [top.hyper], top.here))
    except ConvergenceError:
        return None
    return _exact(replace(method, rough=rule, exact=rule, finer=finer), optimum, others)


def _is_top_of(finer: Integral, optimum: Optimum) -> bool:
    """Whether it falls both ways in each log that is known too roughly for slopes to tell."""
    for j in np.flatnonzero(finer.logarithmic & (optimum.errors > 1)):
        move = profile_direction(optimum.basis, np.eye(len(optimum.hyper))[j])
        length = PLATEAU_MOVE / finer.reach(move)
        falls = optimum.value - finer.beside(optimum.here, length * move)
        if not falls.min() > LEAST_FALL * length**2 / 2:
            return False
    return True


def _check_spreads(quadrature: Integral, top: Point) -> None:
    """A tail that defeats quadrature is beyond Monte Carlo too, which is slow to show it."""
    if np.isfinite((here := top.on(quadrature).here).value):
        draws = quadrature.draw(here, FEW_DRAWS, fixed_stream())
        quadrature.joint.check_spreads(draws.std(axis=0))


def _relative(others: list[Point], top: float) -> list[Evaluation]:
    return [Evaluation(point.hyper, point.value - top) for point in others]
