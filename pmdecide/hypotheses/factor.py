"""Bayes factors for point and region hypotheses, and the Bayes test that weighs their costs.

A Bayes factor is the ratio of two marginal likelihoods, and each is found by bridge sampling. The
user fits only the continuous model: `family` derives an atom's model from it, and `regions` cuts it
down to a region.
"""

from collections.abc import Hashable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.arguments import check_positive, log_odds_of
from pmdecide.batches import MEMORY_ELEMENTS, serial_blas
from pmdecide.display.charts import Chart, Curves
from pmdecide.display.content import Check, Content, Estimate, Methods
from pmdecide.display.progress import progress
from pmdecide.errors import ConvergenceError, InputError
from pmdecide.evidence.points import doubt_about, model_of, posterior_points
from pmdecide.evidence.prior import prior_points
from pmdecide.hypotheses import display
from pmdecide.hypotheses.averaging import allot, as_container, mixture_values, names_to_keep
from pmdecide.hypotheses.conditions import Condition, OfDraws
from pmdecide.hypotheses.equalities import Equal, Equality, fit_equality, split_atom
from pmdecide.hypotheses.family import (
    Atom,
    Fit,
    Member,
    ModelFamily,
    Neighbour,
    Setting,
    Settings,
    check_improper_cancel,
    pooled,
    reader,
)
from pmdecide.hypotheses.regions import Region, fit_regions
from pmdecide.inference.budget import MAX_EVALUATIONS, equal_share, remaining_share
from pmdecide.inference.hmc import CHAINS_RETURNED
from pmdecide.inference.sampler import DRAWS
from pmdecide.model.audit.audited import Audited
from pmdecide.model.discrete.summed import MAX_DISCRETE_TERMS
from pmdecide.model.elements import element_names
from pmdecide.model.specification import specification
from pmdecide.model.terms import notes_on_tests
from pmdecide.model.variables import Labels
from pmdecide.results import RandomSeed, Result, resolve_seed
from pmdecide.streams import stream
from pmdecide.target import Advance, Array

if TYPE_CHECKING:
    from pmdecide.hypotheses.sequential import SequentialBayesFactor

Stated = Mapping[str, Any] | Equal | OfDraws | Literal["unconstrained"]
"""A hypothesis as the user writes it."""

ACTIONS = ["accept", "reject"]
UNCONSTRAINED = "unconstrained"
# A figure shows only the middle of a wide prior, and gives no curve to a region that few draws hit.
PLOTTED_PRIOR_DRAWS, FEWEST_PLOTTED = 20_000, 50


@dataclass(frozen=True)
class Hypothesis:
    """A member of a family, cut down to a region or an equality if there is one."""

    family: ModelFamily
    member: Member
    region: Region | Equality | None = None

    @property
    def name(self) -> str:
        if self.region and self.member.atom:
            return f"{self.member.name} and {self.region.name}"
        return self.region.name if self.region else self.member.name


@dataclass(frozen=True)
class Origin:
    """What a Bayes factor was computed from, so that it can be repeated under other priors."""

    idata: Any
    hypotheses: Sequence[Hypothesis]
    fits: Sequence[Fit]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class BayesTest(Result):
    """The action with the smaller posterior expected loss.

    Attributes
    ----------
    action
        ``"accept"`` or ``"reject"``, said of H0.
    expected_loss, mcse
        The expected loss of each action, and its Monte Carlo error.
    tied, is_tied
        Both actions if they are too close to call, and nothing if one is clearly better.
    threshold
        H0 is accepted when its posterior probability is above this.
    """

    null: str
    false_rejection: float
    false_acceptance: float
    log_bf10: float
    log_bf10_mcse: float
    log_prior_odds: float

    @property
    def threshold(self) -> float:
        return self.false_acceptance / (self.false_rejection + self.false_acceptance)

    @property
    def log_critical_bf10(self) -> float:
        return self.log_prior_odds + float(np.log(self.false_rejection / self.false_acceptance))

    @property
    def action(self) -> str:
        return ACTIONS[self.log_bf10 >= self.log_critical_bf10]

    @property
    def is_tied(self) -> bool:
        return abs(self.log_bf10 - self.log_critical_bf10) <= display.TIE * self.log_bf10_mcse

    @property
    def tied(self) -> tuple[str, ...]:
        return tuple(ACTIONS) * self.is_tied

    def probability(self, sign: int = 1) -> Estimate:
        """The posterior probability of H0, or with a sign of -1 that of H1."""
        return display.probability(sign * (self.log_prior_odds - self.log_bf10), self.log_bf10_mcse)

    def _by_action(self, wrongly_accept: float, wrongly_reject: float) -> xr.DataArray:
        values = [self.false_acceptance * wrongly_accept, self.false_rejection * wrongly_reject]
        return xr.DataArray(values, {"action": ACTIONS}, "action")

    @property
    def expected_loss(self) -> xr.DataArray:
        return self._by_action(self.probability(-1).value, self.probability().value)

    @property
    def mcse(self) -> xr.DataArray:
        return self._by_action(self.probability().mcse, self.probability().mcse)

    def content(self) -> Content:
        return display.bayes_test_content(self)

    def chart(self) -> Curves:
        return display.bayes_test_chart(self)

    def summary(self) -> pd.DataFrame:
        return self.datasets()["bayes_test"].to_dataframe()

    def datasets(self) -> dict[str, xr.Dataset]:
        numbers = {"expected_loss": self.expected_loss, "mcse": self.mcse}
        attributes = {"action": self.action, "threshold": self.threshold}
        return {"bayes_test": xr.Dataset(numbers, attrs=attributes)}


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
    picture: display.Picture = field(repr=False)
    origin: Origin = field(repr=False)

    @property
    def log_bf01(self) -> float:
        return -self.log_bf10

    @property
    def bf10(self) -> float:
        return display.exp(self.log_bf10)

    @property
    def bf01(self) -> float:
        return display.exp(-self.log_bf10)

    @property
    def posterior_null(self) -> float:
        return self.probability_of_null(self.prior_null)

    @property
    def posterior_null_mcse(self) -> float:
        return display.probability_of_null(self.prior_null, self.log_bf10, self.mcse).mcse

    def probability_of_null(self, prior_null: float) -> float:
        """The posterior probability of H0 under any prior probability."""
        return display.probability_of_null(prior_null, self.log_bf10, self.mcse).value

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
            methods=self.methods,
            random_seed=self.random_seed,
        )

    def sequential(
        self,
        dim: str,
        sizes: Sequence[int] | None = None,
        *,
        target_mcse: float = 0.02,
        random_seed: RandomSeed = None,
        progressbar: bool = True,
    ) -> "SequentialBayesFactor":
        """The Bayes factor after the first n observations, for several n.

        Parameters
        ----------
        dim
            The dimension of the observed variables along which the data came in.
        sizes
            The values of n. By default 20 even steps, less any that leave the posterior improper.
        target_mcse
            The Monte Carlo error of each log Bayes factor to work towards.
        random_seed, progressbar
            As in `bayes_factor`.

        Returns
        -------
        SequentialBayesFactor

        Raises
        ------
        ModelError
            If the rows have one joint density, or too few leave the posterior improper.
        """
        from pmdecide.hypotheses.sequential import sequential

        return sequential(self, dim, sizes, target_mcse, random_seed, progressbar)

    def content(self) -> Content:
        return display.factor_content(self)

    def chart(self) -> Chart:
        return self.picture.chart(self.prior_null, self.posterior_null)

    def summary(self) -> pd.DataFrame:
        names = ["log_bf10", "mcse", "bf10", "bf01", "prior_null", "posterior_null"]
        return pd.DataFrame([{n: getattr(self, n) for n in [*names, "posterior_null_mcse"]}])

    def datasets(self) -> dict[str, xr.Dataset]:
        numbers = {name: column.iloc[0] for name, column in self.summary().items()}
        attributes = {"null": self.null, "alternative": self.alternative}
        return {"bayes_factor": xr.Dataset(numbers, attrs=attributes)}


def bayes_factor(
    idata: Any,
    null: Stated,
    *,
    alternative: Stated | None = None,
    prior_null: float = 0.5,
    target_mcse: float = 0.01,
    potentials: Mapping[str, str] | None = None,
    model: Any = None,
    max_evaluations: int = MAX_EVALUATIONS,
    max_discrete_terms: int = MAX_DISCRETE_TERMS,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    backend: str | None = None,
) -> BayesFactor:
    """Test an exact value, an equality or a region of a model's parameters.

    Parameters
    ----------
    idata
        Posterior draws of the ordinary, continuous model.
    null
        An atom, an equality or a region. An atom maps free variables to values: ``{"delta": 0}``,
        ``{"beta": {"age": 0}}``. It replaces their prior, and every other prior stays as written.
        `Equal` conditions the prior on the value of a function, and so does an atom on a
        Deterministic. A region is a function of the draws: ``lambda d: d["delta"] < 0``.
    alternative
        Any of those too. Either side may be ``"unconstrained"``: the model as written. That is the
        default, but against a region the default is the rest of the parameter space.
    prior_null
        The prior probability of H0. It sets `posterior_null` and the mixture in `idata`, and has
        no effect on the Bayes factor.
    target_mcse
        The Monte Carlo standard error of `log_bf10` to work towards.
    max_evaluations
        The most evaluations of the density to spend on any one integral.
    potentials, model, max_discrete_terms, random_seed, progressbar, backend
        As in `marginal_likelihood`.

    Returns
    -------
    BayesFactor

    Raises
    ------
    ModelError
        If a tested variable has an improper prior, a region is empty, or an equality has no limit.
    DrawsError
        If the draws are not posterior draws of the model as it now stands.
    ConvergenceError
        If no estimate passes its checks.
    """
    settings = Settings(
        deepcopy(potentials), backend, target_mcse, max_evaluations, max_discrete_terms
    )
    log_odds_of("prior_null", prior_null)
    seed = resolve_seed(random_seed)
    rng = stream(seed, "Bayes factor")
    with progress("Bayes factor", progressbar) as advance, serial_blas():
        advance("checking the model and its draws", 0.0)
        full = settings.audit(model_of(idata, model))
        family = ModelFamily(full, posterior_points(full, idata), settings, doubt_about(idata))
        hypotheses = hypotheses_of(family, null, alternative, rng)
        if hypotheses[1].member.fixed is None and hypotheses[1].region is None:
            fits = _fit_against_written(hypotheses[0], rng, advance)
        else:
            fits = fit_hypotheses(hypotheses, rng, advance=advance)
        log_bf10, mcse = log_bayes_factor(fits)
        advance("mixing the draws", 0.95)
        null_share = display.probability_of_null(prior_null, log_bf10, mcse).value
        mixture = _mixture(family, fits, null_share, idata, rng)
        picture = _picture(hypotheses, fits, rng)
    detail = f"error {mcse:.2g} in log BF10, target {target_mcse:g}"
    checks = [*fits[0].checks_of("H0"), *fits[1].checks_of("H1")]
    return BayesFactor(
        log_bf10=log_bf10,
        mcse=mcse,
        prior_null=float(prior_null),
        idata=mixture,
        null=hypotheses[0].name,
        alternative=hypotheses[1].name,
        assumptions=_assumptions(hypotheses, fits),
        picture=picture,
        origin=Origin(idata, hypotheses, fits),
        checks=(Check("Precision", mcse <= target_mcse, detail), *checks),
        methods=Methods(_estimator(hypotheses), specification(full.bambi or full.model)),
        random_seed=seed,
    )


def _estimator(hypotheses: Sequence[Hypothesis]) -> str:
    null, other = hypotheses
    found = f"The Bayes factor (Kass and Raftery 1995) compares {other.name} with {null.name}."
    if any(each.member.fixed for each in hypotheses):
        found += (
            " Marginal likelihoods were estimated by bridge sampling (Meng and Wong 1996), or "
            "found exactly where no continuous parameter is left."
        )
    if any(isinstance(each.region, Equality) for each in hypotheses):
        found += (
            " An equality is the limit of ever narrower intervals of its function. Its marginal "
            "likelihood is the ratio of two integrals over the level set, of posterior and prior, "
            "each estimated by bridge sampling (Meng and Wong 1996)."
        )
    if any(isinstance(each.region, Region) for each in hypotheses):
        found += (
            " A region's prior is the model's own, cut to the region, so that its evidence is the "
            "ratio of its posterior to its prior probability (Klugkist, Kato and Hoijtink 2005)."
        )
    return found


def fit_hypotheses(
    hypotheses: Sequence[Hypothesis],
    rng: np.random.Generator,
    *,
    setting: Setting | None = None,
    near: Sequence[Neighbour | None] = (None, None),
    advance: Advance = lambda stage, done: None,
) -> list[Fit]:
    """Fit each hypothesis: as it is written, or at another `setting` of the model's data."""
    fits: list[Fit] = []
    while len(fits) < len(hypotheses):
        i, own = len(fits), hypotheses[len(fits)]
        family, member = own.family, own.member
        # Two regions share one fit of the whole model.
        regions = [each.region for each in hypotheses[i:] if isinstance(each.region, Region)]
        regions = regions if isinstance(own.region, Region) else []
        span = np.array([i, i + max(len(regions), 1)]) / len(hypotheses)
        report = _during(advance, own.name, *(0.05 + 0.9 * span))
        if not own.region:
            at = {**member.atom, **setting} if setting else member
            fits.append(family.fit(at, rng, near[i], report))
            continue
        if setting:
            member = Member.of(family.full, {**member.atom, **setting}, family.settings)
            regions = [region.on(member.audited) for region in regions]
        if isinstance(own.region, Equality):
            fits.append(fit_equality(family, member, own.region, rng, near[i], report))
        else:
            fits += fit_regions(family, member, regions, rng, near[i], report)
    return fits


def _fit_against_written(null: Hypothesis, rng: np.random.Generator, advance: Advance) -> list[Fit]:
    """The model as written goes first, and the null may have all the error that it leaves."""
    family = null.family
    written = Member(family.full)
    whole = _kept_fit(family, written, _during(advance, written.name, 0.05, 0.5))
    share = remaining_share(family.settings.target_mcse, whole.mcse)
    # Settings give each integral an equal share of two.
    settings = replace(family.settings, target_mcse=share / equal_share(1.0, 2))
    null = replace(null, family=replace(family, settings=settings))
    return [*fit_hypotheses([null], rng, advance=_during(advance, "H0", 0.5, 0.97)), whole]


def _kept_fit(family: ModelFamily, written: Member, advance: Advance) -> Fit:
    """The last fit of the model as written serves again, if the same draws and options gave it.

    Its random numbers come from the draws, so that no result depends on the calls before it. An
    audit is dropped when its model or data change, and the fit with it. What a black box reads
    shows only in the density.
    """
    full, settings, points = family.full, family.settings, family.points
    heights = full.periodic.log_density(points[:, -1]).tobytes()
    key = _digest(points), points.shape, heights, family.doubt, *settings.limits.values()
    store = full.built(_store_of_fits)
    if (fit := store.get(key)) is None:
        # The last digits of the points differ from one machine to another.
        rng = stream(_digest(points.astype(np.float32)), "the model as written")
        fit = family.fit(written, rng, None, advance)
        store.clear()
        store[key] = replace(fit, audited=full.attached_to(None))
    return replace(fit, audited=full)


def _digest(points: Array) -> int:
    return int.from_bytes(blake2b(points.tobytes(), digest_size=16).digest())


def _store_of_fits(full: Audited) -> dict[Hashable, Fit]:
    return {}


def log_bayes_factor(fits: Sequence[Fit]) -> tuple[float, float]:
    """Of H1 over H0, with its error."""
    null, other = fits
    return other.log_evidence - null.log_evidence, float(np.hypot(null.mcse, other.mcse))


def _during(advance: Advance, what: str, start: float, end: float) -> Advance:
    """Progress within one part of a longer job."""
    return lambda stage, done: advance(f"{what}, {stage}", start + (end - start) * done)


def hypotheses_of(
    family: ModelFamily, null: Stated, alternative: Stated | None, rng: np.random.Generator
) -> list[Hypothesis]:
    """H0 and H1 from what the user states, checked before any long work."""
    first = _hypothesis(family, "null", null, rng)
    given = UNCONSTRAINED if alternative is None else alternative
    second = _hypothesis(family, "alternative", given, rng)
    if isinstance(null, str) and isinstance(given, str):
        raise InputError("Both hypotheses are the unconstrained model. State one to test.")
    if isinstance(first.region, Region) and isinstance(given, str):
        rest = first.region.whole_space(second.name) if alternative else first.region.complement()
        second = replace(second, region=rest)
    elif isinstance(second.region, Region) and isinstance(null, str):
        first = replace(first, region=second.region.whole_space(first.name))
    elif second.region and first.name == second.name:
        name = second.name.replace("a region", "another region")
        second = replace(second, region=replace(second.region, name=name))
    members = first.member, second.member
    tested = [name for member in members for name in member.atom]
    check_improper_cancel([member.audited for member in members], tested)
    return [first, second]


def _hypothesis(family: ModelFamily, side: str, given: Any, rng: np.random.Generator) -> Hypothesis:
    full, member = family.full, Member(family.full)
    if isinstance(given, Mapping):
        atom, given = split_atom(full, given)
        if atom or not given:
            member = Member.of_atom(full, atom, family.settings)
        if not given:
            return Hypothesis(family, member)
    if isinstance(given, Equal):
        return Hypothesis(family, member, Equality.stated(full, given, family.points, rng))
    if callable(given):
        return Hypothesis(family, member, Region.named(full, given, family.points, rng))
    if isinstance(given, str) and given == UNCONSTRAINED:
        return Hypothesis(family, member)
    raise InputError(
        f"{side} is {given!r}. Pass a dict such as {{'delta': 0}} for an exact value, "
        "Equal(function, value) for that of a function, a function such as "
        f"lambda d: d['delta'] < 0 for a region, or {UNCONSTRAINED!r}."
    )


def _assumptions(hypotheses: Sequence[Hypothesis], fits: Sequence[Fit]) -> tuple[str, ...]:
    """Those of the fits. What is said of a Bambi model's terms is said of the tested ones."""
    tested = [name for own in hypotheses for name in own.member.atom]
    for own, fit in zip(hypotheses, fits, strict=True):
        if own.region and own.family.full.bambi:
            tested += own.region.on(fit.audited).deciding(fit.points)
    notes = [note for fit in fits for note in fit.notes]
    return notes_on_tests(hypotheses[0].family.full, notes, [tested])


def _mixture(
    family: ModelFamily,
    fits: Sequence[Fit],
    null_share: float,
    idata: Any,
    rng: np.random.Generator,
) -> Any:
    """Draws from both hypotheses, with the variables and the chains of the user's draws."""
    chains, length, _ = family.points.shape
    chains = chains if length > 1 else CHAINS_RETURNED
    count = chains * max(length, -(-DRAWS // chains))
    chosen = allot(np.array([null_share, 1 - null_share]), count, rng)
    values = mixture_values(fits, chosen, names_to_keep(family.full, idata), rng)
    draws = family.full.labelled(values, chains)
    return as_container(draws, "hypotheses", {"hypothesis": chosen}, idata)


def _picture(
    hypotheses: Sequence[Hypothesis], fits: Sequence[Fit], rng: np.random.Generator
) -> display.Picture:
    """Draws of the tested elements under each hypothesis, before and after the data."""
    full, atoms = hypotheses[0].family.full, [each.member.atom for each in hypotheses]
    conditions = [each.region for each in hypotheses if each.region]
    equality = next((each for each in conditions if isinstance(each, Equality)), None)
    if equality:
        names, labels = list(equality.reads), list(equality.labels)
    else:
        names = list(dict.fromkeys(name for atom in atoms for name in atom))
        names = names or list(dict.fromkeys(name for each in conditions for name in each.reads))
        examples = {n: x[0] for n, x in reader(full, names)(full.start, None, False).items()}
        tested = np.concatenate([_tested(atoms, name, examples[name]) for name in names])
        every = [each for n in names for each in element_names(n, Labels.of(full.model, examples))]
        labels = [str(label) for label in np.array(every)[tested]]

    def elements(own: Hypothesis, points: Array, prior: bool = False) -> Array:
        if equality and own.region is equality:
            return equality.value[None]
        audited = own.member.audited
        if equality:
            return equality.on(audited).values(points)
        points = points[:: 1 + len(points) * len(tested) // MEMORY_ELEMENTS]
        values = reader(audited, names)(points, rng, prior).values()
        return np.hstack([value.reshape(len(points), -1) for value in values])[:, tested]

    posteriors = [elements(own, pooled(f.points)) for own, f in zip(hypotheses, fits, strict=True)]
    posteriors = [x[:1] if (x == x[0]).all() else x for x in posteriors]
    priors: list[Array | None] = [x if len(x) == 1 else None for x in posteriors]
    if len(labels) == 1 and (drawn := _prior_draws(full, conditions, names, rng)) is not None:
        for i, own in enumerate(hypotheses):
            if atoms[i] or isinstance(region := own.region, Equality):
                continue
            inside = drawn[region.holds(drawn, rng, prior=True)] if region else drawn
            if len(inside) >= FEWEST_PLOTTED:
                priors[i] = elements(own, inside, prior=True)
    return display.Picture(labels, posteriors, priors)


def _tested(atoms: Sequence[Atom], name: str, example: Any) -> Any:
    masks = [~np.ma.getmaskarray(atom[name]) for atom in atoms if name in atom]
    return np.any(masks, axis=0).ravel() if masks else np.ones(example.size, bool)


def _prior_draws(
    full: Audited, regions: Sequence[Condition], names: list[str], rng: np.random.Generator
) -> Array | None:
    if full.findings.above(names).intersection(full.findings.improper):
        return None
    most = DRAWS if full.findings.weighted else PLOTTED_PRIOR_DRAWS
    count = min(most, max(400, MEMORY_ELEMENTS // full.space.layout.size))
    needed = set(names).union(*(region.sources for region in regions))
    try:
        return pooled(prior_points(full, rng, count, full.start[0], only=needed))
    except (ConvergenceError, ValueError, NotImplementedError):
        # A prior that can't be drawn from costs the figure a curve, and the answer nothing.
        return None
