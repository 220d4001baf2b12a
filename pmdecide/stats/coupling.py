"""A generator whose draws from one seed move smoothly with their parameters.

NumPy draws counts and gammas by rejection, so a small change in one parameter shifts the whole
stream after it. Here each element has random numbers of its own, whatever the parameters.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from pmdecide.streams import stream
from pmdecide.target import Array

NORMAL_ENOUGH = 1e8
"""From this variance on, the corrected normal quantile of a count is as good as exact."""


def _shaped(size: Any, *parameters: Any) -> list[Array]:
    shape = np.broadcast_shapes(*map(np.shape, parameters)) if size is None else size
    return [np.broadcast_to(np.asarray(p, float), shape) for p in parameters]


def _require(condition: Any, what: str) -> None:
    if not np.all(condition):
        raise ValueError(f"{what} is out of range or NaN")


class CoupledGenerator(np.random.Generator):
    """The same distributions as NumPy's, with common random numbers."""

    def poisson(self, lam: Any = 1.0, size: Any = None) -> Any:
        (mean,) = _shaped(size, lam)
        _require((mean >= 0) & (mean < 1e18), "a Poisson mean")
        flat = mean.ravel()
        return self._count(lambda k, at: special.pdtr(k, flat[at]), mean, mean, 1.0, np.inf)

    def binomial(self, n: Any, p: Any, size: Any = None) -> Any:
        n, p = _shaped(size, n, p)
        _require((n >= 0) & (p >= 0) & (p <= 1), "a binomial parameter")
        if (n == 1).all():
            return (self.random(p.shape) >= 1 - p).astype(np.int64)
        trials, failure = n.ravel(), 1 - p.ravel()

        def cdf(k: Array, at: np.ndarray) -> Array:
            below = special.betainc((trials[at] - k).clip(min=1), k + 1, failure[at])
            return np.where(k < trials[at], below, 1.0)

        return self._count(cdf, n * p, n * p * (1 - p), 1 - 2 * p, n)

    def _count(
        self, cdf: Callable[..., Array], mean: Array, variance: Array, skew: Any, most: Any
    ) -> np.ndarray:
        """Invert the distribution function, by steps from Cornish and Fisher's approximation."""
        uniform = self.random(mean.shape)
        z = special.ndtri(uniform.clip(min=1e-17))
        guess = np.ceil(mean + np.sqrt(variance) * z + skew * (z * z - 1) / 6 - 0.5).clip(0, most)
        count, uniform = np.ravel(guess), np.ravel(uniform)
        start = np.flatnonzero(variance < NORMAL_ENOUGH)
        short = cdf(count[start], start) < uniform[start]
        at = start[short]
        while len(at):
            count[at] += 1
            at = at[cdf(count[at], at) < uniform[at]]
        at = start[~short]
        while len(at := at[count[at] > 0]):
            at = at[cdf(count[at] - 1, at) >= uniform[at]]
            count[at] -= 1
        return count.reshape(mean.shape).astype(np.int64)

    def negative_binomial(self, n: Any, p: Any, size: Any = None) -> Any:
        n, p = _shaped(size, n, p)
        return self.poisson(self.standard_gamma(n) * (1 - p) / p)

    def geometric(self, p: Any, size: Any = None) -> Any:
        (p,) = _shaped(size, p)
        _require((p > 0) & (p <= 1), "a geometric probability")
        with np.errstate(divide="ignore"):
            return 1 + (self.standard_exponential(p.shape) / -np.log1p(-p)).astype(np.int64)

    def multinomial(self, n: Any, pvals: Any, size: Any = None) -> Any:
        left, *chances = _shaped(size, n, *np.moveaxis(np.asarray(pvals), -1, 0))
        remaining, counts = np.cumsum(chances[::-1], axis=0)[::-1], []
        for chance, rest in zip(chances[:-1], remaining, strict=False):
            counts.append(self.binomial(left, (chance / np.where(rest > 0, rest, 1)).clip(0, 1)))
            left = left - counts[-1]
        return np.stack([*counts, left], axis=-1).astype(np.int64)

    def _log_gamma(self, shape: Array) -> Array:
        """Marsaglia and Tsang's method, with a stream of its own for the rare second tries."""
        _require(shape > 0, "a gamma shape")
        own = stream(self.integers(2**63), "gamma")
        boost = -own.standard_exponential(shape.shape) / shape
        d = np.ravel(shape) + 2 / 3
        result, at = np.empty(d.size), np.arange(d.size)
        while len(at):
            z, e = own.standard_normal(d.size)[at], own.standard_exponential(d.size)[at]
            with np.errstate(invalid="ignore", divide="ignore"):
                log_v = 3 * np.log1p(z / np.sqrt(9 * d[at]))
            result[at] = np.log(d[at]) + log_v
            at = at[~(-e < z * z / 2 + d[at] * (log_v - np.expm1(log_v)))]
        return result.reshape(shape.shape) + boost

    def standard_gamma(self, shape: Any, size: Any = None) -> Any:  # type: ignore[override]
        return np.exp(self._log_gamma(*_shaped(size, shape)))

    def gamma(self, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
        shape, scale = _shaped(size, shape, scale)
        _require(scale >= 0, "a gamma scale")
        return self.standard_gamma(shape) * scale

    def chisquare(self, df: Any, size: Any = None) -> Any:
        return self.gamma(np.divide(df, 2), 2.0, size)

    def beta(self, a: Any, b: Any, size: Any = None) -> Any:
        a, b = _shaped(size, a, b)
        return special.expit(self._log_gamma(a) - self._log_gamma(b))

    def standard_t(self, df: Any, size: Any = None) -> Any:
        (df,) = _shaped(size, df)
        return self.standard_normal(df.shape) * np.sqrt(df / self.chisquare(df))
