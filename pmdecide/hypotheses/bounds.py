"""The least favourable answer for a point null, over whole classes of priors."""

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import log_ndtr, ndtri_exp

from pmdecide.arguments import log_odds_of
from pmdecide.display.charts import Intervals, Mark, Series
from pmdecide.display.content import Cell, Check, Content, Estimate, Table
from pmdecide.display.progress import progress
from pmdecide.errors import InputError
from pmdecide.hypotheses import wording
from pmdecide.hypotheses.prior_classes import CLASSES, normal_curve, sellke_log_bf10
from pmdecide.numerics.batches import serial_blas
from pmdecide.numerics.target import Array
from pmdecide.results import RandomSeed, Result, resolve_seed
from pmdecide.streams import stream

PRIORS = [*CLASSES, "-e p log p"]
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
        return self._like(map(wording.exp, self.log_bf10.values))

    @property
    def bf01(self) -> xr.DataArray:
        return self._like(map(wording.exp, -self.log_bf10.values))

    @property
    def posterior_null(self) -> xr.DataArray:
        return self._like(chance.value for chance in self._probabilities())

    def _probabilities(self) -> list[Estimate]:
        odds = log_odds_of("prior_null", self.prior_null) - self.log_bf10.values
        return list(map(wording.probability, odds, self.mcse.values))

    def content(self) -> Content:
        columns = zip(
            PRIORS, self.log_bf10.values, self.mcse.values, self._probabilities(), strict=True
        )
        rows: list[list[Cell]] = [
            [name, wording.factor(-value, error), wording.factor(value, error), chance]
            for name, value, error, chance in columns
        ]
        return Content(
            title="Bayes factor bound",
            conclusion=[
                f"No prior takes the probability of H0 ({self.null}) from {self.prior_null:g} to "
                "less than ",
                rows[0][3],
                ", and no symmetric unimodal one to less than ",
                rows[2][3],
                f". The p-value is {self.p_value:.2g}.",
            ],
            tables=[Table(["Priors", "Least BF01", "Greatest BF10", "Least P(H0)"], rows)],
            assumptions=self.assumptions,
            checks=self.checks,
            would_change=["A prior chosen before the data gives H0 more: see bayes_factor."],
        )

    def chart(self) -> Intervals:
        marks = [Mark("p-value", self.p_value), Mark("Before the data", self.prior_null)]
        series = [Series("Bound", self.posterior_null.values)]
        return Intervals(PRIORS, series, "Least posterior probability of H0", "Bounds", marks)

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
            normal_curve(z).largest_log_bf10(), np.zeros(4), z, prior_null, "no effect", notes
        )
    # These load PyMC, which a z or a p-value has no need of.
    from pmdecide.evidence.points import model_of, posterior_points
    from pmdecide.hypotheses.likelihood import Likelihood
    from pmdecide.hypotheses.nodes import Nodes
    from pmdecide.hypotheses.refitting import Start
    from pmdecide.hypotheses.sides import Settings

    settings, seed = Settings(potentials, backend, target_mcse), resolve_seed(random_seed)
    rng = stream(seed, "bounds")
    with progress("Bayes factor bound", progressbar) as advance, serial_blas():
        full = settings.audit(model_of(idata, model))
        points = posterior_points(full, idata)
        nodes = Nodes(full, null or {}, points, settings)
        side, likelihood = nodes.null.fit(Start.of(full, points, rng), rng), Likelihood(nodes)
        likelihood.explore(rng, advance, executor, whole=True)
        curves, node_error = likelihood.curves(side.log_evidence)
    one, other = (curve.largest_log_bf10() for curve in curves)
    errors = np.sqrt(side.mcse**2 + node_error**2 + (one - other) ** 2)
    told = [
        "Every other variable is integrated out under its prior, as it is written.",
        "The p-value is that of a two-sided test of the likelihood ratio, in large samples.",
    ]
    if np.isfinite(curves[0].support).any():
        told.append("Each prior is cut to the bounds that the model gives the variable.")
    detail = f"error {errors.max():.2g} in log BF10, target {target_mcse:g}"
    checks = (Check("Precision", errors.max() <= target_mcse, detail), *side.checks_of("H0"))
    z = float(np.sqrt(2 * one[0]))
    return _result(
        one, errors, z, prior_null, side.name, tuple(told), checks=checks, random_seed=seed
    )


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
    **common: Any,
) -> BayesFactorBound:
    log_p = float(np.log(2) + log_ndtr(-z))
    return BayesFactorBound(
        log_bf10=xr.DataArray([*log_bf10, sellke_log_bf10(log_p)], {"priors": PRIORS}, "priors"),
        mcse=xr.DataArray([*errors, errors[0]], {"priors": PRIORS}, "priors"),
        prior_null=float(prior_null),
        z=z,
        p_value=float(np.exp(log_p)),
        null=null,
        assumptions=assumptions,
        **common,
    )
