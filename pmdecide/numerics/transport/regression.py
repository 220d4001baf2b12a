"""Fit a conditional layer by maximum likelihood, with the gradients as control variates.

Fitted to draws alone, each parameter costs 1/2n nats, and a thousand children have tens of
thousands. But the target's gradient has mean zero against any function of the parents, and it
cancels the likelihood's own score as the fit becomes exact, so the noise vanishes with the misfit.
"""

from dataclasses import dataclass

import numpy as np

from pmdecide.numerics.batches import map_batches
from pmdecide.numerics.target import Array
from pmdecide.numerics.transport.conditional import Conditional, Family, Parents, Predictor, Term
from pmdecide.numerics.transport.linear import robust_location_and_scale
from pmdecide.numerics.transport.shape import Shape, fit_score

CHILDREN_AT_A_TIME = 24
# Draws are assumed to be worth this share of their number, when noise is shrunk away.
EFFICIENCY = 0.5
# Most features of one kind of interaction, and most values (children x draws) in one fit.
MAX_INTERACTIONS = 24
MAX_VALUES = 1_000_000


def fit_conditional(family: Family, state: Array, gradient: Array) -> Conditional:
    """Each child is its own regression, so they are fitted a few at a time."""
    wanted = max(500, 20 * len(family.shared), MAX_VALUES // len(family.children))
    thinned = slice(None, None, max(1, state.shape[1] // wanted))
    state, gradient = state[:, thinned], gradient[:, thinned]

    def run(part: slice) -> Conditional:
        few = Family(family.children[part], family.shared, family.local[:, part])
        with np.errstate(all="ignore"):
            return _fit_few(few, state, gradient[few.children])

    fits = map_batches(run, len(family.children), CHILDREN_AT_A_TIME)

    def joined(predictors: list[Predictor]) -> Predictor:
        return Predictor(
            {t: np.vstack([p.terms[t] for p in predictors]) for t in predictors[0].terms}
        )

    return Conditional(
        family,
        np.vstack([fit.index for fit in fits]),
        joined([fit.location for fit in fits]),
        joined([fit.log_scale for fit in fits]),
        Shape(np.vstack([f.shape.values for f in fits]), np.vstack([f.shape.slopes for f in fits])),
    )


def _terms(family: Family, count: int) -> tuple[list[Term], list[Term], list[Term]]:
    """The straight-line terms, then all terms of the location and of the log scale."""
    width, slots = len(family.shared) + 1, range(len(family.local))
    lines = [Term(0, None, width), *(Term(0, slot, 1) for slot in slots)]
    if width + len(slots) == 1 or count < 10 * (width + len(slots) + MAX_INTERACTIONS):
        return lines, lines, lines
    reach = min(width, max(1, MAX_INTERACTIONS // max(len(slots), 1)))
    location = [lines[0], *(Term(0, slot, reach) for slot in slots)]
    location += [Term(1, None, min(width, MAX_INTERACTIONS))]
    location += [Term(2, None, width if width <= 4 else 1), Term(3, None, 1)]
    location += [Term(power, slot, 1) for power in (1, 2) for slot in slots if len(slots) <= 2]
    return lines, location, [*lines, *(Term(power, None, 1) for power in (1, 2, 3))]


class _Regression:
    """Weighted least squares for each child, with features shaped (children, features, points)."""

    def __init__(self, terms: list[Term], parents: Parents) -> None:
        self._terms = terms
        self._ends = np.cumsum([term.width for term in terms])
        children, count = parents.local.shape[1:]
        self._features = np.empty((children, self._ends[-1], count))
        for term, end in zip(terms, self._ends, strict=True):
            multiplier = np.atleast_2d(parents.multiplier(term))[:, None]
            self._features[:, end - term.width : end] = multiplier * parents.shared[: term.width]
        self.coefficients = np.zeros(self._features.shape[:2])
        self._weighted, self._root = self._features, np.empty(0)

    def weigh(self, weight: Array | None = None) -> "_Regression":
        weighted = self._features if weight is None else self._features * weight[:, None]
        gram = weighted @ weighted.swapaxes(1, 2) / weighted.shape[2]
        diagonal = np.arange(gram.shape[1])
        gram[:, diagonal, diagonal] += 1e-7 * gram[:, diagonal, diagonal] + 1e-9 * gram[:, :1, 0]
        self._weighted, self._root = weighted, np.linalg.cholesky(gram)
        return self

    def move(self, response: Array, *, shrink: bool = True) -> Array:
        """Add the fit to `response`, and return the new fitted values.

        In an orthonormal basis, each coefficient is shrunk by the share of it that is noise,
        pooled over the children.
        """
        children, _, count = self._weighted.shape
        upper = self._root.swapaxes(1, 2)
        step = np.linalg.solve(self._root, self._weighted @ response[..., None] / count)
        orthonormal = upper @ self.coefficients[..., None] + step
        if shrink:
            unexplained = (response**2).mean(axis=1) - (step**2).sum(axis=(1, 2))
            noise = unexplained.sum() / (EFFICIENCY * count) * (1 + children**-0.5)
            kept = np.maximum(1 - noise / ((orthonormal**2).sum(axis=0) + 1e-300), 0)
            orthonormal[:, 1:] *= kept[1:]
        self.coefficients = np.linalg.solve(upper, orthonormal)[..., 0]
        return (self.coefficients[:, None] @ self._features)[:, 0]

    def predictor(self) -> Predictor:
        columns = np.split(self.coefficients, self._ends[:-1], axis=1)
        return Predictor(dict(zip(self._terms, columns, strict=True)))


@dataclass
class _Fit:
    """The state of Fisher scoring for a few children."""

    values: Array
    slopes: Array
    location: Array
    log_scale: Array
    score: Array | None = None

    def standardised(self, shaped: bool) -> tuple[Array, Array, Array]:
        """Residuals, the likelihood's score in location, and the weighted control variate."""
        scale = np.exp(self.log_scale)
        residual = (self.values - self.location) / scale
        slopes = np.clip(self.slopes * scale, -1e3, 1e3)
        fitted = -np.clip(residual, -4, 4)
        if shaped:
            for _ in range(1 if self.score is not None else 2):
                noise = self._noise(slopes, fitted) if self.score is None else self.noise
                trust = 1 / (1 + noise)
                self.score, fitted = fit_score(
                    residual, slopes, trust, noise * trust / EFFICIENCY * 4
                )
                self.noise = self._noise(slopes, fitted)
        return residual, fitted, slopes

    @staticmethod
    def _noise(slopes: Array, fitted: Array) -> Array:
        return ((slopes - fitted) ** 2).mean(axis=1, keepdims=True)

    def improve(self, location: _Regression, log_scale: _Regression, shaped: bool) -> None:
        residual, fitted, slopes = self.standardised(shaped)
        information = (fitted**2).mean(axis=1, keepdims=True) + 1e-2
        trust = information / (information + self._noise(slopes, fitted))
        shift = np.clip((trust * slopes - fitted) / information, -6, 6)
        spread = -(residual * fitted + 1)
        widen = spread + trust * (residual * slopes + 1)
        widen /= np.clip((spread**2).mean(axis=1, keepdims=True), 1.0, 3.0) if shaped else 2.0
        self.location = location.move(shift)
        self.log_scale = log_scale.move(np.clip(widen, -3, 3))


def _fit_few(family: Family, state: Array, slopes: Array) -> Conditional:
    values = state[family.children]
    lines, location_terms, scale_terms = _terms(family, state.shape[1])
    parents = Parents.read(family, state)
    location, log_scale = _Regression(lines, parents), _Regression(lines, parents).weigh()
    fit = _first_guess(values, slopes, location, log_scale)
    for _ in range(2):
        fit.improve(location.weigh(np.exp(-fit.log_scale)), log_scale, shaped=False)

    index = log_scale.coefficients.copy()
    index[:, 0] -= fit.log_scale.mean(axis=1)
    index /= fit.log_scale.std(axis=1, keepdims=True) + 1e-9
    parents = Parents.read(family, state, index)
    weight = np.exp(-fit.log_scale)
    location = _Regression(location_terms, parents).weigh(weight)
    log_scale = _Regression(scale_terms, parents).weigh()
    fit.location = location.move(fit.location * weight, shrink=False)
    fit.log_scale = log_scale.move(fit.log_scale, shrink=False)
    for step in range(4):
        if step:
            location.weigh(np.exp(-fit.log_scale))
        fit.improve(location, log_scale, shaped=step > 0)
    fit.standardised(shaped=True)
    assert fit.score is not None
    shape = Shape.from_score(fit.score)
    return Conditional(family, index, location.predictor(), log_scale.predictor(), shape)


def _first_guess(
    values: Array, slopes: Array, location: _Regression, log_scale: _Regression
) -> _Fit:
    """Regressions on logs and clipped values, which funnels and heavy tails do not throw."""
    centre = location.weigh().move(np.clip(values, -6, 6))
    distance, steepness = np.abs(values - centre), np.abs(slopes)
    distance += 0.05 * distance.mean(axis=1, keepdims=True) + 1e-12
    steepness += 0.05 * np.median(steepness, axis=1, keepdims=True) + 1e-12
    guess = log_scale.move(0.5 * np.log(distance / steepness))
    level = np.log(robust_location_and_scale((values - centre) * np.exp(-guess))[1])
    log_scale.coefficients[:, :1] += level
    return _Fit(values, slopes, centre, guess + level)
