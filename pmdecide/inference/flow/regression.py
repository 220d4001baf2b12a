"""Fit a conditional layer by maximum likelihood, with the gradients as control variates.

Fitted to draws alone, each parameter costs 1/2n nats, and a thousand children have tens of
thousands. But the target's gradient has mean zero against any function of the parents, and it
cancels the likelihood's own score as the fit becomes exact, so the noise vanishes with the misfit.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pmdecide.batches import map_batches
from pmdecide.inference.flow.conditional import (
    LEVEL_RANGE,
    Conditional,
    Family,
    Parents,
    Predictor,
    Term,
    joined,
)
from pmdecide.inference.flow.linear import robust_location_and_scale
from pmdecide.inference.flow.shape import Shape, fit_score, score_at
from pmdecide.target import Array

# Values (children x draws) in one fit, and in the part of it that one core takes at a time.
MAX_VALUES, VALUES_AT_A_TIME = 800_000, 32_000
# Products of a level or a local parent with shared parents, so that 400 draws can fit them all.
MAX_INTERACTIONS = 24
# The children on which a cheap plan is tried before all are fitted.
PILOT_CHILDREN = 32
# Children times features squared, up to which products of parents are features too.
MAX_PAIRED = 2_000_000
# Up to this many shared parents have no effect beyond their draws, plus a margin in sd.
MAX_LIMITED, MARGIN = 12, 0.3
# A child lies along a ridge with a parent from this correlation on.
RIDGE_CORRELATION = 0.8
# A tail that is too light hides mass, but this many that are too heavy would spoil the overlap.
MANY_CHILDREN = 500
# A shape's Fisher information, in units of its scale. A normal's is 1.
MAX_INFORMATION = 1.3
# The squared error in the score, summed over 1000 children, below which a simpler fit is kept.
TOLERATED_SCORE_ERROR = 0.1
# The ESS is assumed to be this share of the draws, when noise is shrunk away.
EFFICIENCY = 0.5
# Curved terms are nearly collinear. Unchecked, they cancel among the draws and not beyond them.
CURVE_RIDGE = 1e-4


@dataclass(frozen=True)
class _Plan:
    """How rich a fit is."""

    curved: bool
    shaped: bool
    steps: int
    draws: int = 400


_PLANS = (
    _Plan(False, False, 1),
    _Plan(True, False, 2),
    _Plan(True, True, 2),
    _Plan(True, True, 4, 1600),
)


def fit_conditional(family: Family, state: Array, gradient: Array) -> Conditional:
    """Each child is its own regression, so they are fitted a few at a time."""
    count = len(family.children)
    if 0 < len(family.shared) <= MAX_LIMITED:
        family = replace(family, limits=_limits(state[family.shared], state[family.children]))
    paired = replace(family, paired=True)
    features = sum(term.width for term in _curved_terms(paired)[0])
    if (
        len(family.shared) > 2
        and 8 * features <= state.shape[1]
        and count * features**2 < MAX_PAIRED
    ):
        family = paired

    def thinned(plan: _Plan) -> slice:
        wanted = max(
            400,
            20 * len(family.shared),
            8 * features * family.paired,
            min(plan.draws, MAX_VALUES // count),
        )
        return slice(None, None, max(1, state.shape[1] // wanted))

    def run(part: slice, plan: _Plan) -> tuple[Conditional, float]:
        with np.errstate(all="ignore"):
            seen = state[:, thinned(plan)], gradient[:, thinned(plan)]
            fit = StraightFit(family[part], *seen, lightest=0.9 * (count >= MANY_CHILDREN))
            return fit.finish(plan), float(fit.noise.mean())

    pilot = slice(None, None, -(-count // PILOT_CHILDREN))
    simpler = _PLANS[:-1] if count > 4 * PILOT_CHILDREN else ()
    enough = (
        plan for plan in simpler if run(pilot, plan)[1] * max(count, 1000) < TOLERATED_SCORE_ERROR
    )
    plan = next(enough, _PLANS[-1])
    size = max(1, VALUES_AT_A_TIME // state[0, thinned(plan)].size)
    return joined(family, map_batches(lambda part: run(part, plan)[0], count, size))


def _limits(parents: Array, children: Array) -> Array:
    """Past the draws, a curve that stays level is safer than one that runs on. But a ridge runs on.

    Were it cut, chains that the proposal steers would stop at the cut, and agree with it.
    """
    with np.errstate(all="ignore"):
        correlations = _standard(parents) @ _standard(children).T / parents.shape[1]
    margin = np.where((np.abs(correlations) > RIDGE_CORRELATION).any(axis=1), np.inf, MARGIN)
    return np.stack([parents.min(axis=1) - margin, parents.max(axis=1) + margin])[..., None]


def _standard(rows: Array) -> Array:
    return (rows - rows.mean(axis=1, keepdims=True)) / rows.std(axis=1, keepdims=True)


def _curved_terms(family: Family) -> tuple[list[Term], list[Term]]:
    """Those of the location and of the log scale."""
    width, slots, lines = len(family.shared) + 1, range(len(family.local)), family.lines()
    reach = min(width, max(1, MAX_INTERACTIONS // max(len(slots), 1)))
    if family.paired:
        pairs = width + width * (width - 1) // 2
        location = [
            Term(0, None, pairs),
            *(Term(0, s, pairs if width <= 8 else width) for s in slots),
        ]
        location += [Term(1, slot, width) for slot in (None, *slots)]
        location += [Term(2, slot, width if width <= 8 else 1) for slot in (None, *slots)]
        log_scale = [Term(0, None, pairs), *lines[1:], *(Term(p, None, 1) for p in (1, 2, 3))]
        return location, log_scale
    location = [lines[0], *(Term(0, slot, reach) for slot in slots)]
    location += [Term(1, None, min(width, MAX_INTERACTIONS))]
    location += [Term(2, None, width if width <= 4 else 1), Term(3, None, 1)]
    location += [Term(power, slot, 1) for power in (1, 2) for slot in slots if len(slots) <= 2]
    return location, [*lines, *(Term(power, None, 1) for power in (1, 2, 3))]


def _score_of_gradients(residual: Array, slopes: Array) -> Array:
    """Gradients alone show how noisy they are. Draws cut short would blur that."""
    return fit_score(residual, np.clip(slopes, -12, 12), 0 * residual)[1]


class StraightFit:
    """Fisher scoring for a few children. It starts with straight lines and a normal shape."""

    def __init__(
        self, family: Family, state: Array, gradient: Array, lightest: float = 0.0
    ) -> None:
        self.family, self.state, self._lightest = family, state, lightest
        self.values, self.slopes = state[family.children], gradient[family.children]
        self.score: Array | None = None
        self.noise = np.empty(0)
        parents = Parents.read(family, state)
        self.location, self.log_scale = (Regression(family.lines(), parents) for _ in range(2))
        self._first_guess()
        for _ in range(2):
            self._improve(shaped=False)

    def finish(self, plan: _Plan) -> Conditional:
        parents = self.family.parents
        enough = parents and self.values.shape[1] >= 10 * (parents + MAX_INTERACTIONS)
        index = self._curve() if plan.curved and enough else None
        for step in range(plan.steps):
            self._improve(shaped=plan.shaped and step > 0)
        self._standardised(plan.shaped)
        shape = None if self.score is None else Shape.from_score(self.score)
        predictors = self.location.predictor(), self.log_scale.predictor()
        return Conditional(self.family, index, *predictors, shape)

    def centred_log_scale(self) -> Array:
        """Its coefficients, with the mean taken out."""
        weights = self.log_scale.coefficients.copy()
        weights[:, 0] -= self.log_scale.fitted.mean(axis=1)
        return weights

    def _first_guess(self) -> None:
        """Regressions on logs and clipped values, which funnels and heavy tails do not throw."""
        self.location.weigh().project(np.clip(self.values, -6, 6))
        residual = self.values - self.location.fitted
        distance, steepness = np.abs(residual), np.abs(self.slopes)
        distance += 0.05 * distance.mean(axis=1, keepdims=True) + 1e-12
        steepness += 0.05 * np.median(steepness, axis=1, keepdims=True) + 1e-12
        self.log_scale.weigh().move(0.5 * np.log(distance / steepness))
        level = robust_location_and_scale(residual * np.exp(-self.log_scale.fitted))[1]
        self.log_scale.project(self.log_scale.fitted + np.log(level))

    def _curve(self) -> Array:
        """Change to the curved terms, and return the weights of their index."""
        location, log_scale = self.location.fitted, self.log_scale.fitted
        index = self.centred_log_scale() / (LEVEL_RANGE * log_scale.std(axis=1)[:, None] + 1e-9)
        parents = Parents.read(self.family, self.state, index)
        self.location, self.log_scale = (Regression(t, parents) for t in _curved_terms(self.family))
        self.location.fitted = location
        self.log_scale.weigh().project(log_scale)
        return index

    def _standardised(self, shaped: bool) -> tuple[Array, Array, Array]:
        """Residuals, the fit's score at them, and the target's."""
        scale = np.exp(self.log_scale.fitted)
        residual = (self.values - self.location.fitted) / scale
        slopes = np.clip(self.slopes * scale, -1e3, 1e3)
        if self.score is not None:
            fitted = score_at(self.score, residual)
        elif shaped:
            fitted = _score_of_gradients(residual, slopes)
            # Heavy tails inflate the scale, until the peak is narrower than the score's knots.
            sharpness = np.mean(fitted**2, axis=1, keepdims=True) / MAX_INFORMATION
            if sharpness.max() > 1:
                narrower = np.sqrt(np.clip(sharpness, 1, 9))
                self.log_scale.project(self.log_scale.fitted - np.log(narrower))
                residual, slopes = residual * narrower, slopes / narrower
                fitted = _score_of_gradients(residual, slopes)
        else:
            fitted = -np.clip(residual, -4, 4)
        # A few draws that earlier layers fit badly have gradients that would swamp the rest.
        error = slopes - fitted
        bound = 3 + 5 * np.minimum(np.abs(error), 20).mean(axis=1, keepdims=True)
        slopes = fitted + np.clip(error, -bound, bound, out=error)
        self.noise = np.square(error, out=error).mean(axis=1, keepdims=True)
        if shaped:
            self.score, fitted = fit_score(residual, slopes, error / EFFICIENCY, self._lightest)
        return residual, fitted, slopes

    def _improve(self, shaped: bool) -> None:
        residual, fitted, slopes = self._standardised(shaped)
        information = (fitted**2).mean(axis=1, keepdims=True) + 1e-2
        trust = information / (information + self.noise)
        shift = np.clip((trust * slopes - fitted) / information, -6, 6)
        shift *= np.exp(self.log_scale.fitted)
        spread = -(residual * fitted + 1)
        widen = spread + trust * (residual * slopes + 1)
        widen /= np.clip((spread**2).mean(axis=1, keepdims=True), 1.0, 3.0) if shaped else 2.0
        self.log_scale.move(np.clip(widen, -3, 3))
        self.location.weigh(np.exp(-self.log_scale.fitted)).move(shift)


class Regression:
    """Weighted least squares for several children at once.

    Features are shaped (children, features, points).
    """

    def __init__(self, terms: Sequence[Term], parents: Parents) -> None:
        self._terms = terms
        self._ends = np.cumsum([term.width for term in terms])
        children, count = parents.local.shape[1:]
        self._features = np.empty((children, self._ends[-1], count))
        for term, end in zip(terms, self._ends, strict=True):
            multiplier = np.atleast_2d(parents.multiplier(term))[:, None]
            self._features[:, end - term.width : end] = multiplier * parents.shared[: term.width]
        ridges = [CURVE_RIDGE if term.power else 1e-9 for term in terms]
        self._ridge = np.repeat(ridges, [term.width for term in terms])
        self.coefficients = np.zeros(self._features.shape[:2])
        self.fitted = np.zeros((children, count))

    def weigh(self, weight: Array | None = None) -> "Regression":
        self._weight, self._weighted = np.ones((1, 1)), self._features
        if weight is not None:
            self._weight, self._weighted = weight, self._features * weight[:, None]
        gram = self._weighted @ self._weighted.swapaxes(1, 2) / self._weighted.shape[2]
        diagonal = np.arange(gram.shape[1])
        gram[:, diagonal, diagonal] += 1e-9 * gram[:, diagonal, diagonal] + self._ridge
        self._whitener = np.linalg.inv(np.linalg.cholesky(gram))
        return self

    def project(self, values: Array) -> None:
        self._set(self._orthonormal(values * self._weight))

    def move(self, step: Array) -> None:
        """Add the fit to a noisy step.

        In an orthonormal basis, each coefficient is shrunk by the share of it that is noise,
        pooled over the children.
        """
        children, count = step.shape
        step = step * self._weight
        change = self._orthonormal(step)
        wanted = self._orthonormal(self.fitted * self._weight) + change
        unexplained = (step**2).sum() / count - (change**2).sum()
        noise = unexplained / (EFFICIENCY * count) * (1 + children**-0.5)
        wanted[:, 1:] *= np.clip(1 - noise / ((wanted[:, 1:] ** 2).sum(axis=0) + 1e-300), 0, 1)
        self._set(wanted)

    def _orthonormal(self, weighted: Array) -> Array:
        return self._whitener @ (self._weighted @ weighted[..., None]) / weighted.shape[1]

    def _set(self, orthonormal: Array) -> None:
        self.coefficients = (self._whitener.swapaxes(1, 2) @ orthonormal)[..., 0]
        self.fitted = (self.coefficients[:, None] @ self._features)[:, 0]

    def predictor(self) -> Predictor:
        columns = np.split(self.coefficients, self._ends[:-1], axis=1)
        return Predictor(dict(zip(self._terms, columns, strict=True)))
