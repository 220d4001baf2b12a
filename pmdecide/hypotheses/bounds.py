"""Lower bounds on the Bayes factor of a point null, over whole classes of priors.

These are the bounds of Berger and Sellke (1987), and -e p log p of Sellke, Bayarri and Berger
(2001). Theirs are for a normal mean. Here the likelihood may also be that of one number in any
model, and each prior is cut to that number's support.
"""

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.integrate import cumulative_trapezoid
from scipy.special import log_ndtr, ndtr, ndtri_exp

from pmdecide.arguments import log_odds_of
from pmdecide.batches import serial_blas
from pmdecide.display.charts import Intervals, Mark, Series
from pmdecide.display.content import Cell, Check, Content, Methods, Specification, Table
from pmdecide.display.progress import progress
from pmdecide.errors import InputError
from pmdecide.hypotheses.display import exp, factor, probability_of_null
from pmdecide.model.specification import specification
from pmdecide.optimize.lines import least_of_smooth
from pmdecide.results import RandomSeed, Result, resolve_seed
from pmdecide.streams import stream
from pmdecide.target import Array

CLASSES = ("all", "symmetric", "symmetric unimodal", "normal")
PRIORS = [*CLASSES, "-e p log p"]
# Further out, a float can't hold the likelihood's shape beside its height.
MAX_Z = 1e6


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class BayesFactorBound(Result):
    """The most evidence against a point null that any prior of each class gives.

    The arrays run over ``"priors"``: ``"all"``, ``"symmetric"``, ``"symmetric unimodal"``,
    ``"normal"`` and ``"-e p log p"``. Symmetry is about the null value.

    Attributes
    ----------
    bf01, posterior_null
        Lower bounds on BF01 and on the posterior probability of H0.
    bf10, log_bf10, mcse
        Upper bounds on BF10, and the error of their logs. It is zero for a z or a p-value.
    z, p_value
        The two-sided test that the bounds refer to. For a model, that of its likelihood ratio.
    """

    log_bf10: xr.DataArray
    mcse: xr.DataArray
    prior_null: float
    z: float
    p_value: float
    null: str
    assumptions: tuple[str, ...]

    def _like(self, values: Any) -> xr.DataArray:
        return self.log_bf10.copy(data=np.array(list(values)))

    @property
    def bf10(self) -> xr.DataArray:
        return self._like(map(exp, self.log_bf10.values))

    @property
    def bf01(self) -> xr.DataArray:
        return self._like(map(exp, -self.log_bf10.values))

    @property
    def posterior_null(self) -> xr.DataArray:
        chances = (probability_of_null(self.prior_null, x, 0.0) for x in self.log_bf10.values)
        return self._like(chance.value for chance in chances)

    def content(self) -> Content:
        return _content(self)

    def chart(self) -> Intervals:
        return _chart(self)

    def summary(self) -> pd.DataFrame:
        return self.datasets()["bound"].to_dataframe()

    def datasets(self) -> dict[str, xr.Dataset]:
        numbers = {n: getattr(self, n) for n in ("bf01", "posterior_null", "log_bf10", "mcse")}
        attributes = {n: getattr(self, n) for n in ("z", "p_value", "prior_null", "null")}
        return {"bound": xr.Dataset(numbers, attrs=attributes)}


def bayes_factor_bound(
    idata: Any = None,
    null: Mapping[str, Any] | None = None,
    *,
    z: float | None = None,
    p_value: float | None = None,
    prior_null: float = 0.5,
    target_mcse: float = 0.01,
    potentials: Mapping[str, str] | None = None,
    model: Any = None,
    executor: Executor | None = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    backend: str | None = None,
) -> BayesFactorBound:
    """Find how strong the evidence against a point null could be, under the kindest prior for H1.

    Give one of: `z`, `p_value`, or `idata` with `null`.

    Parameters
    ----------
    idata, null
        Posterior draws of a model, and an atom on one scalar or element: ``{"delta": 0}``. All
        other variables are integrated out. The tested one's own prior only sets its support.
    z, p_value
        A normal test statistic, or its two-sided p-value.
    prior_null
        The prior probability of H0.
    target_mcse, potentials, model, random_seed, progressbar, backend
        As in `bayes_factor`. They apply to a model only.
    executor
        A `concurrent.futures.Executor` to spread the fits over. It does not change the result.

    Returns
    -------
    BayesFactorBound

    Examples
    --------
    >>> round(float(bayes_factor_bound(p_value=0.05).posterior_null.sel(priors="all")), 4)
    0.1278
    """
    log_odds_of("prior_null", prior_null)
    given = [idata is not None or null is not None, z is not None, p_value is not None]
    if sum(given) != 1 or (given[0] and (idata is None or not isinstance(null, Mapping))):
        raise InputError(
            "Give exactly one of z=, p_value=, or draws with a null such as {'delta': 0}. A number "
            "needs its keyword, since a z and a p-value can look alike."
        )
    if not given[0]:
        z = _z_of(z, p_value)
        notes = ("The test statistic is normal with known variance, and the test is two-sided.",)
        return _result(
            _normal_curve(z).largest_log_bf10(), np.zeros(4), z, prior_null, "no effect", notes
        )
    # These load PyMC, which a z or a p-value has no need of.
    from pmdecide.evidence.points import model_of, posterior_points
    from pmdecide.hypotheses.family import Member, ModelFamily, Settings
    from pmdecide.hypotheses.likelihood import IntegratedLikelihood

    settings, seed = Settings(potentials, backend, target_mcse), resolve_seed(random_seed)
    rng = stream(seed, "bounds")
    with progress("Bayes factor bound", progressbar) as advance, serial_blas():
        full = settings.audit(model_of(idata, model))
        family = ModelFamily(full, posterior_points(full, idata), settings)
        member = Member.of_atom(full, null or {}, settings)
        likelihood, fit = IntegratedLikelihood(family, member), family.fit(member, rng)
        likelihood.explore(rng, advance, executor, whole=True)
    curves = [_LikelihoodCurve(*curve) for curve in likelihood.curves(fit.log_evidence)]
    one, other = (curve.largest_log_bf10() for curve in curves)
    errors = np.sqrt(fit.mcse**2 + likelihood.mcse**2 + (one - other) ** 2)
    told = [
        "Every other variable is integrated out under its prior, as it is written.",
        "The p-value is that of a two-sided test of the likelihood ratio, in large samples.",
    ]
    if np.isfinite(curves[0].support).any():
        told.append("Each prior is cut to the bounds that the model gives the variable.")
    detail = f"error {errors.max():.2g} in log BF10, target {target_mcse:g}"
    checks = (Check("Precision", errors.max() <= target_mcse, detail), *fit.checks_of("H0"))
    z = float(np.sqrt(2 * one[0]))
    common = {"checks": checks, "random_seed": seed}
    model = specification(full.bambi or full.model)
    return _result(one, errors, z, prior_null, member.name, tuple(told), model, **common)


def _z_of(z: Any, p_value: Any) -> float:
    if p_value is None:
        if not isinstance(z, Real) or not abs(float(z)) <= MAX_Z:
            raise InputError(f"z is {z!r}. Pass one number between {-MAX_Z:g} and {MAX_Z:g}.")
        return abs(float(z))
    if not isinstance(p_value, Real) or not 0 < float(p_value) <= 1:
        raise InputError(f"p_value is {p_value!r}. Pass one number above 0 and at most 1.")
    return abs(float(ndtri_exp(np.log(float(p_value)) - np.log(2))))


def _result(
    log_bf10: Array,
    errors: Array,
    z: float,
    prior_null: float,
    null: str,
    assumptions: tuple[str, ...],
    model: Specification | None = None,
    **common: Any,
) -> BayesFactorBound:
    log_p = float(np.log(2) + log_ndtr(-z))
    return BayesFactorBound(
        log_bf10=xr.DataArray([*log_bf10, _sellke_log_bf10(log_p)], {"priors": PRIORS}, "priors"),
        mcse=xr.DataArray([*errors, errors[0]], {"priors": PRIORS}, "priors"),
        prior_null=float(prior_null),
        z=z,
        p_value=float(np.exp(log_p)),
        null=null,
        assumptions=assumptions,
        methods=Methods(
            "Each bound is the greatest Bayes factor against the null over a class of priors on "
            "the tested value (Berger and Sellke 1987).",
            model,
        ),
        **common,
    )


@dataclass(frozen=True)
class _LikelihoodCurve:
    """A likelihood at increasing `offsets` from the null value, over its value at the null.

    It is zero beyond them. Every prior is cut to `support` and scaled back up to 1, so that on a
    boundary a symmetric prior becomes a one-sided one.
    """

    offsets: Array
    log_ratio: Array
    support: tuple[float, float] = (-np.inf, np.inf)

    def largest_log_bf10(self) -> Array:
        """For each of `CLASSES`. Each holds the null itself as a limit, so none is below zero."""
        peak, (low, high) = self.log_ratio.max(), self.support
        offsets, heights = self.offsets, np.exp(self.log_ratio - peak)
        area = cumulative_trapezoid(heights, offsets, initial=0)

        def pair(radius: Array) -> Array:
            ends = np.stack([-radius, radius])
            inside = (low <= ends) & (ends <= high)
            return np.interp(ends, offsets, heights, 0, 0).sum(0) / np.maximum(inside.sum(0), 1)

        # Any symmetric unimodal prior is a mixture of uniform ones, so one of those is the best.
        def uniform(radius: Array) -> Array:
            ends = np.clip([-radius, radius], low, high)
            return np.diff(np.interp(ends, offsets, area), axis=0)[0] / (ends[1] - ends[0])

        def normal(scale: Array) -> Array:
            # In the lower tail, where the distribution function keeps its digits.
            tails = ndtr(-np.abs(offsets) / scale[:, None])
            masses = np.diff(np.where(offsets > 0, -tails, tails)) + np.diff(offsets > 0)
            inside = ndtr(high / scale) - ndtr(low / scale)
            return masses @ (heights[1:] + heights[:-1]) / 2 / inside

        radii = np.unique(np.abs(offsets[offsets != 0]))
        radii = radii[radii > 1e-9 * radii[-1]] if len(radii) > 2 else radii
        scales = np.geomspace(radii[0] / 4, 2 * radii[-1], 150)
        of_normals = -least_of_smooth(lambda x: -normal(np.exp([x]))[0], np.log(scales))
        best = [1.0, pair(radii).max(), uniform(radii).max(), of_normals]
        # Each class lies within the one before, so only the grid's error could put it higher.
        return np.maximum(peak + np.log(np.minimum.accumulate(best)), 0.0)


def _normal_curve(z: float) -> _LikelihoodCurve:
    """The likelihood of a normal mean with unit noise, seen `z` from the null."""
    errors = np.linspace(-10, 10, 8001)
    return _LikelihoodCurve(z + errors, (z**2 - errors**2) / 2)


def _sellke_log_bf10(log_p: float) -> float:
    """The bound -e p log p on BF01 (Sellke, Bayarri and Berger 2001), inverted."""
    return float(-1 - log_p - np.log(-log_p)) if log_p < -1 else 0.0


def _content(result: BayesFactorBound) -> Content:
    rows: list[list[Cell]] = [
        [
            str(name),
            factor(-value, error),
            factor(value, error),
            probability_of_null(result.prior_null, value, error),
        ]
        for name, value, error in result.summary()[["log_bf10", "mcse"]].itertuples()
    ]
    return Content(
        title="Bayes factor bound",
        conclusion=[
            f"No prior takes the probability of H0 ({result.null}) from {result.prior_null:g} to "
            "less than ",
            rows[0][3],
            ", and no symmetric unimodal one to less than ",
            rows[2][3],
            f". The p-value is {result.p_value:.2g}.",
        ],
        tables=[Table(["Priors", "Least BF01", "Greatest BF10", "Least P(H0)"], rows)],
        assumptions=result.assumptions,
        checks=result.checks,
        would_change=["A prior chosen before the data gives H0 more: see bayes_factor."],
    )


def _chart(result: BayesFactorBound) -> Intervals:
    marks = [Mark("p-value", result.p_value), Mark("Before the data", result.prior_null)]
    series = [Series("Bound", result.posterior_null.values)]
    labels = result.log_bf10["priors"].values.tolist()
    return Intervals(labels, series, "Least posterior probability of H0", "Bounds", marks)
