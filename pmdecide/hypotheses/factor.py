"""Bayes factors for point and region hypotheses, from one fit of the continuous model."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import xarray as xr

from pmdecide.arguments import check_positive, log_odds_of
from pmdecide.display.charts import Chart
from pmdecide.display.content import Cell, Check, Content, Estimate, Sentence, Table
from pmdecide.display.progress import progress
from pmdecide.evidence.points import doubt_about, model_of, posterior_points
from pmdecide.hypotheses import mixing, wording
from pmdecide.hypotheses.comparison import NAMES, Comparison, Hypotheses
from pmdecide.hypotheses.costs import BayesTest
from pmdecide.hypotheses.picture import Picture
from pmdecide.hypotheses.regions import RegionFunction
from pmdecide.hypotheses.sides import Settings
from pmdecide.inference.integral import MAX_EVALUATIONS
from pmdecide.numerics.batches import serial_blas
from pmdecide.results import RandomSeed, Result, resolve_seed
from pmdecide.streams import stream

Hypothesis = Mapping[str, Any] | RegionFunction


@dataclass(frozen=True)
class Origin:
    """What a Bayes factor was computed from, so that it can be repeated under other priors."""

    idata: Any
    null: Hypothesis
    alternative: Hypothesis | None
    settings: Settings
    comparison: Comparison


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class BayesFactor(Result):
    """How much better one hypothesis predicted the data than another.

    Attributes
    ----------
    log_bf10, mcse
        The log Bayes factor of H1 over H0, and its Monte Carlo error. That is also the relative
        error of `bf10` and `bf01`.
    bf10, bf01
        The Bayes factor and its inverse. Only the logs stay finite beyond 1e308.
    prior_null, posterior_null, posterior_null_mcse
        The probability of H0 before and after the data.
    idata
        Draws from the mixture of both posteriors, with exact atoms and recomputed Deterministics.
        `sample_stats["hypothesis"]` is 0 for a draw under H0, and 1 under H1.
    null, alternative
        The hypotheses, in words.
    assumptions
        What the answer takes on trust.
    """

    log_bf10: float
    mcse: float
    prior_null: float
    idata: Any
    null: str
    alternative: str
    assumptions: tuple[str, ...]
    picture: Picture = field(repr=False)
    origin: Origin = field(repr=False)

    @property
    def log_bf01(self) -> float:
        return -self.log_bf10

    @property
    def bf10(self) -> float:
        return wording.exp(self.log_bf10)

    @property
    def bf01(self) -> float:
        return wording.exp(-self.log_bf10)

    @property
    def posterior_null(self) -> float:
        return self.probability_of_null(self.prior_null)

    @property
    def posterior_null_mcse(self) -> float:
        return self._probability(self.prior_null).mcse

    def probability_of_null(self, prior_null: float) -> float:
        """The posterior probability of H0 under any prior probability."""
        return self._probability(prior_null).value

    def _probability(self, prior_null: float, sign: int = 1) -> Estimate:
        log_odds = log_odds_of("prior_null", prior_null) - self.log_bf10
        return wording.probability(sign * log_odds, self.mcse)

    def decide(
        self,
        false_rejection: float = 1.0,
        false_acceptance: float = 1.0,
        *,
        prior_null: float | None = None,
    ) -> BayesTest:
        """Accept or reject H0, whichever has the smaller expected loss.

        Parameters
        ----------
        false_rejection, false_acceptance
            The cost of rejecting H0 when it is true, and of accepting it when it is false.
        prior_null
            The prior probability of H0. By default, that of this result.

        Returns
        -------
        BayesTest
            With `action` (``"accept"`` or ``"reject"``), `expected_loss`, `mcse` and `tied`.
        """
        check_positive(false_rejection=false_rejection, false_acceptance=false_acceptance)
        prior_null = self.prior_null if prior_null is None else prior_null
        return BayesTest(
            null=self.null,
            false_rejection=float(false_rejection),
            false_acceptance=float(false_acceptance),
            log_bf10=self.log_bf10,
            log_bf10_mcse=self.mcse,
            log_prior_odds=log_odds_of("prior_null", prior_null),
            checks=self.checks,
            random_seed=self.random_seed,
        )

    def _conclusion(self) -> list[Cell]:
        null, other = f"H0 ({self.null})", f"H1 ({self.alternative})"
        if abs(self.log_bf10) <= wording.TIE * self.mcse:
            start = f"The data favour neither {null} nor {other}: BF10 = "
            return [start, wording.factor(self.log_bf10, self.mcse), "."]
        first, second, label = (other, null, "BF10") if self.log_bf10 > 0 else (null, other, "BF01")
        start = f"The data give {wording.grade(self.log_bf10)} evidence for {first} over {second}"
        return [f"{start}: {label} = ", wording.factor(abs(self.log_bf10), self.mcse), "."]

    def content(self) -> Content:
        prior = self.prior_null
        hypotheses: list[list[Cell]] = [
            [f"H0: {self.null}", prior, self._probability(prior)],
            [f"H1: {self.alternative}", 1 - prior, self._probability(prior, -1)],
        ]
        factors = [
            wording.factor(self.log_bf10, self.mcse),
            wording.factor(-self.log_bf10, self.mcse),
            Estimate(self.log_bf10, self.mcse),
        ]
        even = wording.probability(-abs(self.log_bf10), self.mcse)
        favoured = NAMES[self.log_bf10 > 0]
        would_change: list[Sentence] = [
            [
                f"{favoured} would be the less probable if its prior probability were below ",
                even,
                ".",
            ],
            "A wider or narrower prior on the tested variable would change the Bayes factor, even "
            "if the posterior hardly moved. prior_sensitivity shows by how much.",
        ]
        return Content(
            title="Bayes factor",
            conclusion=self._conclusion(),
            tables=[
                Table(["Hypothesis", "Prior", "Posterior"], hypotheses),
                Table(["BF10", "BF01", "log BF10"], [factors]),
            ],
            assumptions=self.assumptions,
            checks=self.checks,
            would_change=would_change,
        )

    def chart(self) -> Chart:
        return self.picture.chart(self.prior_null, self.posterior_null)

    def summary(self) -> pd.DataFrame:
        names = ["log_bf10", "mcse", "bf10", "bf01", "prior_null", "posterior_null"]
        return pd.DataFrame([{n: getattr(self, n) for n in [*names, "posterior_null_mcse"]}])

    def datasets(self) -> dict[str, xr.Dataset]:
        numbers = {name: column.iloc[0] for name, column in self.summary().items()}
        attributes = {"null": self.null, "alternative": self.alternative}
        return {"bayes_factor": xr.Dataset(numbers, attrs=attributes)}


def _own_copy(hypothesis: Any) -> Any:
    return deepcopy(hypothesis) if isinstance(hypothesis, Mapping) else hypothesis


def bayes_factor(
    idata: Any,
    null: Hypothesis,
    *,
    alternative: Hypothesis | None = None,
    prior_null: float = 0.5,
    target_mcse: float = 0.01,
    potentials: Mapping[str, str] | None = None,
    model: Any = None,
    max_evaluations: int = MAX_EVALUATIONS,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    backend: str | None = None,
) -> BayesFactor:
    """Test an exact value or a region of a model's parameters.

    Parameters
    ----------
    idata
        Posterior draws of the ordinary, continuous model.
    null
        An atom or a region. An atom maps free variables to values: ``{"delta": 0}``,
        ``{"beta": {"age": 0}}``. It replaces their prior, and every other prior stays as written.
        A region is a function of the draws: ``lambda d: d["delta"] < 0``.
    alternative
        An atom or a region too. By default, the model as written against an atom, and the rest of
        the parameter space against a region.
    prior_null
        The prior probability of H0. It sets `posterior_null` and the mixture in `idata`, and has
        no effect on the Bayes factor.
    target_mcse
        The Monte Carlo standard error of `log_bf10` to work towards.
    max_evaluations
        The most evaluations of the density to spend on any one integral.
    potentials, model, random_seed, progressbar, backend
        As in `marginal_likelihood`.

    Returns
    -------
    BayesFactor

    Raises
    ------
    ModelError
        If a tested variable has an improper prior or is a Deterministic, or a region is empty.
    DrawsError
        If the draws are not posterior draws of the model as it now stands.
    ConvergenceError
        If no estimate passes its checks.
    """
    settings = Settings(deepcopy(potentials), backend, target_mcse, max_evaluations)
    prior_odds, seed = log_odds_of("prior_null", prior_null), resolve_seed(random_seed)
    rng = stream(seed, "Bayes factor")
    null, alternative = _own_copy(null), _own_copy(alternative)
    with progress("Bayes factor", progressbar) as advance, serial_blas():
        advance("checking the model and its draws", 0.0)
        full = settings.audit(model_of(idata, model))
        hypotheses = Hypotheses(full, null, alternative, settings)
        points = posterior_points(full, idata)
        found = hypotheses.compare(points, rng, advance, doubt_about(idata))
        advance("mixing the draws", 0.95)
        share = wording.probability(prior_odds - found.log_bf10, 0.0).value
        mixture = mixing.mixture_of(found, share, mixing.shape_for(points), idata, rng)
        picture = Picture.of(found, rng)
    detail = f"error {found.mcse:.2g} in log BF10, target {target_mcse:g}"
    checks = [
        c for name, side in zip(NAMES, found.sides, strict=True) for c in side.checks_of(name)
    ]
    return BayesFactor(
        log_bf10=found.log_bf10,
        mcse=found.mcse,
        prior_null=float(prior_null),
        idata=mixture,
        null=found.sides[0].name,
        alternative=found.sides[1].name,
        assumptions=tuple(dict.fromkeys(note for side in found.sides for note in side.notes)),
        picture=picture,
        origin=Origin(idata, null, alternative, settings, found),
        checks=(Check("Precision", found.mcse <= target_mcse, detail), *checks),
        random_seed=seed,
    )
