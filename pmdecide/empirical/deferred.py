"""What follows from a maximum and costs far more: profiles, draws, shrinkage and any bridge.

Each part is computed when it is first asked for. It has a random stream of its own and reads a copy
of the model, so neither the order of asking nor a later edit of the model changes it.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtri

from pmdecide.caching import cached_property
from pmdecide.display.progress import progress
from pmdecide.empirical import shrinkage
from pmdecide.empirical.estimates import Estimates
from pmdecide.empirical.hyperparameters import MAX_FIXED_EFFECTS, Hyperparameters
from pmdecide.empirical.joint import limited
from pmdecide.empirical.normalising import LogMaximum, Maximum
from pmdecide.empirical.profiles import ElementProfile, Profile, profiles_of
from pmdecide.empirical.solution import Solution
from pmdecide.empirical.uncertainty import with_uncertainty
from pmdecide.errors import LimitError, PmdecideError
from pmdecide.inference.hmc import CHAINS_RETURNED
from pmdecide.model.derived.fixing import fix
from pmdecide.model.elements import element_names
from pmdecide.model.latent.conditioned import flat_variables
from pmdecide.model.variables import Labels
from pmdecide.streams import fixed_stream, stream
from pmdecide.target import Advance, Array

# Of each chain. Four such chains put ten draws beyond each end of a 95% interval.
FEWEST_DRAWS = 100
# If a whole set of draws is over the limit, tables come from one that holds this share of it.
SHARE_FOR_TABLES = 1 / 6


@contextmanager
def working(progressbar: bool) -> Iterator[Advance]:
    """A search visits places where the model can't be evaluated, and treats them as such."""
    with progress("Empirical Bayes", progressbar) as advance, np.errstate(all="ignore"):
        yield advance


@dataclass(eq=False)
class Deferred:
    """`elements` are those to profile, and `draws` is the number in each chain."""

    estimates: Estimates
    maximum: Maximum
    hierarchical: xr.Dataset | None
    elements: Collection[int] | None
    draws: int
    level: float
    max_values: int
    seed: int
    progressbar: bool

    def __post_init__(self) -> None:
        self._profiles: tuple[dict[int, Profile], dict[int, ElementProfile]] | None = None

    @property
    def hyperparameters(self) -> Hyperparameters:
        return self.estimates.hyperparameters

    @property
    def solution(self) -> Solution:
        return self.maximum.solution

    @cached_property
    def log_maximum(self) -> LogMaximum:
        with working(self.progressbar) as advance:
            advance("integrating", 0.62)
            with limited("integrating at the maximum", self.hyperparameters.max_evaluations):
                return self.maximum.log_maximum()

    def profiles(
        self, executor: Executor | None = None
    ) -> tuple[dict[int, Profile], dict[int, ElementProfile]]:
        """By coordinate, and by element."""
        if self._profiles is None:
            with working(self.progressbar) as advance:
                self._profiles = profiles_of(
                    self.estimates,
                    self.solution,
                    self.elements,
                    self.level,
                    self.seed,
                    executor,
                    advance,
                )
        return self._profiles

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each element, shown or not, with its profile interval if it has one."""
        with np.errstate(all="ignore"):
            intervals = {e: each.interval(self.level) for e, each in self.profiles()[1].items()}
            return self.estimates.table(self.solution.errors, intervals, self.level)

    @cached_property
    def fixed_effects(self) -> dict[str, xr.Dataset]:
        """The columns of `table` for latent variables with a flat prior, or none."""
        shapes = self.hyperparameters.conditioned.inner.shapes
        flat = flat_variables(self.hyperparameters.audited.space.model)
        names = [n for n in flat if n in shapes and np.prod(shapes[n]) <= MAX_FIXED_EFFECTS]
        if not names:
            return {}
        with np.errstate(all="ignore"):
            columns = shrinkage.fixed_effects(
                self.hyperparameters, self.solution, names, lambda: self._latent(self._for_tables)
            )
        mean, margin = columns["estimate"], ndtri((1 + self.level) / 2) * columns["standard_error"]
        never = xr.zeros_like(mean, bool)
        return columns | {"lower": mean - margin, "upper": mean + margin, "at_boundary": never}

    @cached_property
    def summary(self) -> pd.DataFrame:
        tables, columns = [self.table[self.estimates.is_shown]], self.fixed_effects
        means = columns.get("estimate", xr.Dataset())
        examples = {str(name): values for name, values in means.items()}
        labels = Labels.of(self.hyperparameters.audited.space.model, examples)
        for name in examples:
            cells = {column: values[name].to_numpy().ravel() for column, values in columns.items()}
            index = pd.Index(element_names(name, labels), name=self.table.index.name)
            tables.append(pd.DataFrame(cells | {"interval": "Wald", "derived": True}, index))
        return pd.concat(tables)

    @cached_property
    def model(self) -> Any:
        """On a boundary the draws are made from it, so the user gets a copy."""
        fixed = self._fixed_model
        return fix(fixed.model, {}).model if fixed.collapsed else fixed.model

    @cached_property
    def _fixed_model(self) -> shrinkage.FixedModel:
        gaussian = self.solution.optimum.here.gaussian
        with np.errstate(all="ignore"):
            latent = gaussian.mean if gaussian else self.solution.draw(1, fixed_stream())[0, 0]
            return shrinkage.FixedModel.at(self.estimates, latent)

    @property
    def notes(self) -> tuple[str, ...]:
        notes = (*self.log_maximum.notes, *(self._on_boundary.notes if self._on_boundary else ()))
        if self._for_tables < self.draws:
            notes += (
                f"The shrinkage tables rest on {CHAINS_RETURNED * self._for_tables:,} draws, since "
                "all of them would be over max_values.",
            )
        return notes

    @cached_property
    def idata(self) -> Any:
        self._check_size(self.draws)
        return shrinkage.as_idata(self.hyperparameters.audited, self._plug_in)

    @cached_property
    def idata_with_uncertainty(self) -> Any:
        self._check_size(self.draws)
        return shrinkage.as_idata(self.hyperparameters.audited, self._widened)

    @cached_property
    def effects(self) -> Mapping[str, xr.Dataset]:
        return _OnDemand(shrinkage.effect_names(self.hyperparameters, self._sizes), self._effect)

    def _effect(self, name: str) -> xr.Dataset:
        self._check_size(FEWEST_DRAWS)
        sets = self._plug_in, self._widened, self._raw, self.hierarchical
        with np.errstate(all="ignore"):
            return shrinkage.effect(name, *sets, self.level)

    @property
    def _on_boundary(self) -> shrinkage.FixedModel | None:
        return self._fixed_model if self.estimates.at_boundary.any() else None

    @cached_property
    def _sizes(self) -> dict[str, int]:
        audited = self.hyperparameters.audited
        with np.errstate(all="ignore"):
            values = audited.constrain(audited.start, deterministics=True)
        return {name: value.size for name, value in values.items()}

    @property
    def _for_tables(self) -> int:
        """The draws in each chain that are made: all of them, if they are within the limit."""
        most = self.max_values // (CHAINS_RETURNED * max(1, sum(self._sizes.values())))
        if self.draws <= most:
            return self.draws
        return max(FEWEST_DRAWS, int(most * SHARE_FOR_TABLES))

    def _check_size(self, draws: int) -> None:
        sizes = self._sizes
        if (count := CHAINS_RETURNED * draws * sum(sizes.values())) > self.max_values:
            remedy = "Lower draws, or raise" if draws > FEWEST_DRAWS else "Raise"
            raise LimitError(
                f"{CHAINS_RETURNED} chains of {draws:,} draws would hold {count:,} numbers, the "
                f"most in {max(sizes, key=sizes.__getitem__)!r}, and max_values is "
                f"{self.max_values:,}. {remedy} max_values."
            )

    @property
    def _source(self) -> Solution:
        """Of the draws. A guided solution's need not wait for the bridge."""
        better = None if self.solution.is_guided else self.log_maximum.of_all_modes
        return better or self.solution

    def _latent(self, draws: int) -> Array:
        rng = stream(self.seed, "latent values")
        with limited("drawing the latent values", self.hyperparameters.max_evaluations):
            return self._source.draw(CHAINS_RETURNED * draws, rng)[:, :draws]

    @cached_property
    def _plug_in(self) -> xr.Dataset:
        with working(self.progressbar) as advance:
            advance("drawing", 0.5)
            latent, rng = self._latent(self._for_tables), stream(self.seed, "pseudo-posterior")
            return shrinkage.pseudo_posterior(self.estimates, self._on_boundary, latent, rng)

    @property
    def _widened(self) -> xr.Dataset:
        if isinstance(found := self._widened_or_refusal, PmdecideError):
            raise found
        return found

    @cached_property
    def _widened_or_refusal(self) -> xr.Dataset | PmdecideError:
        """A refusal is kept too, since every printout would otherwise work up to it again."""
        try:
            return self._drawn_with_uncertainty()
        except PmdecideError as refusal:
            return refusal

    def _drawn_with_uncertainty(self) -> xr.Dataset:
        profiles, rng = self.profiles()[0], stream(self.seed, "uncertainty")
        with working(self.progressbar) as advance:
            advance("drawing with uncertainty", 0.8)
            count, limit = CHAINS_RETURNED * self._for_tables, self.hyperparameters.max_evaluations
            with limited("drawing with uncertainty", limit):
                points = with_uncertainty(self._source, profiles, count, rng, limit)
            values = self.hyperparameters.values(*points, rng)
            return self.hyperparameters.audited.labelled(values, CHAINS_RETURNED)

    @cached_property
    def _raw(self) -> xr.Dataset | None:
        with np.errstate(all="ignore"):
            return shrinkage.raw_estimates(self.hyperparameters, self.solution, self._widened)


class _OnDemand(Mapping[str, xr.Dataset]):
    """Tables whose names are known at once."""

    def __init__(self, names: list[str], make: Callable[[str], xr.Dataset]) -> None:
        self._tables: dict[str, xr.Dataset | None] = dict.fromkeys(names)
        self._make = make

    def __getitem__(self, name: str) -> xr.Dataset:
        if (table := self._tables[name]) is None:
            table = self._tables[name] = self._make(name)
        return table

    def __contains__(self, name: object) -> bool:
        return name in self._tables

    def __iter__(self) -> Iterator[str]:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)

    def __repr__(self) -> str:
        return f"<tables of {list(self)}>"
