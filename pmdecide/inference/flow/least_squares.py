"""One weighted regression for each of several children, solved together."""

from collections.abc import Sequence

import numpy as np

from pmdecide.inference.flow.conditional import Parents, Predictor, Term
from pmdecide.numerics.target import Array

# Draws are assumed to be worth this share of their number, when noise is shrunk away.
EFFICIENCY = 0.5
# Curved terms are nearly collinear. Unchecked, they cancel among the draws and not beyond them.
CURVE_RIDGE = 1e-4


class Regression:
    """Features are shaped (children, features, points)."""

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
