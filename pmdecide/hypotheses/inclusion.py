"""Read which elements get a spike, where it is, and their prior chance of inclusion."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.errors import InputError, ModelError
from pmdecide.hypotheses.atoms import check_not_recentred, check_support, labels_of
from pmdecide.hypotheses.jumps.prior import InclusionPrior
from pmdecide.model.audited import Audited
from pmdecide.model.elements import element_names, read_values
from pmdecide.model.fixing import refuse_other_roles
from pmdecide.model.variables import Labels
from pmdecide.numerics.target import Array

BETA_BINOMIAL = "beta-binomial"


@dataclass(frozen=True)
class Elements:
    """The elements with a spike, in one flat order. `spikes` are masked where there is none."""

    spikes: dict[str, np.ma.MaskedArray]
    labels: Labels

    @classmethod
    def read(cls, full: Audited, var_names: str | Sequence[str], spike: Any) -> "Elements":
        names = [var_names] if isinstance(var_names, str) else var_names
        if not np.iterable(names) or not len(names) or not all(isinstance(n, str) for n in names):
            raise InputError(f"var_names is {var_names!r}. Pass the name of a variable, or a list.")
        refuse_other_roles(full.model, dict.fromkeys(names))
        labels = labels_of(full)
        chosen = cls(read_values(dict.fromkeys(names, 0.0), labels), labels)
        if improper := [name for name in chosen.spikes if name in full.findings.improper]:
            raise ModelError(
                f"The prior of {improper[0]!r} is improper, so as a slab it gives arbitrary "
                "inclusion probabilities. Give it a proper prior that states what sizes are "
                "plausible."
            )
        elements = cls(chosen.spread(chosen.flat("spike", spike)), labels)
        check_not_recentred(full, elements.spikes)
        check_support(full, elements.spikes)
        return elements

    @property
    def count(self) -> int:
        return sum(int(value.count()) for value in self.spikes.values())

    @property
    def values(self) -> Array:
        return np.concatenate([value.compressed() for value in self.spikes.values()])

    @property
    def names(self) -> list[str]:
        everything = {name: np.array(element_names(name, self.labels)) for name in self.spikes}
        return [str(x) for name, own in self._chosen.items() for x in everything[name][own.ravel()]]

    @property
    def _chosen(self) -> dict[str, Any]:
        return {name: ~np.ma.getmaskarray(value) for name, value in self.spikes.items()}

    def flat(self, option: str, given: Any) -> Array:
        """A value for each element: from one for all, or from some by variable or by label."""
        if isinstance(given, xr.Dataset):
            given = dict(given)
        keys = list(given.keys()) if isinstance(given, Mapping | pd.Series) else []
        by_name = bool(keys) and all(str(key).partition("[")[0] in self.labels.dims for key in keys)
        arrays = read_values(
            dict(given) if by_name else dict.fromkeys(self.spikes, given), self.labels
        )
        if stray := [name for name in arrays if name not in self.spikes]:
            raise InputError(f"{option} names {stray[0]!r}, which is not in var_names.")
        parts = [arrays.get(n, np.ma.masked_all(own.shape))[own] for n, own in self._chosen.items()]
        flat = np.ma.concatenate(parts)
        if (missing := np.ma.getmaskarray(flat)).any():
            raise InputError(
                f"{option} has no value for {self.names[missing.argmax()]}. Give one for every "
                "element in var_names, or one number for all."
            )
        return np.asarray(flat)

    def spread(self, flat: Any) -> dict[str, np.ma.MaskedArray]:
        """The inverse of `flat`. Masked values stay masked."""
        arrays, start = {}, 0
        for name, chosen in self._chosen.items():
            arrays[name] = np.ma.masked_all(chosen.shape)
            arrays[name][chosen] = flat[start : start + chosen.sum()]
            start += chosen.sum()
        return arrays

    def dataset(self, flat: Array) -> xr.Dataset:
        """Labelled as the variables are, with NaN for an element that has no spike."""
        arrays = {name: value.filled(np.nan) for name, value in self.spread(flat).items()}
        return self.labels.dataset(arrays, {}).copy(deep=True)

    def prior(self, given: Any) -> tuple[InclusionPrior, str]:
        """The prior over sub-models, and a sentence that states it."""
        if (shapes := _beta_shapes(given)) is not None:
            told = "Elements are included at one rate, with the prior Beta({:g}, {:g}).".format(
                *shapes
            )
            return InclusionPrior.beta_binomial(self.count, *shapes), told
        chances = self.flat("prior_inclusion", given)
        if (bad := ~((chances > 0) & (chances < 1))).any():
            raise InputError(
                f"prior_inclusion is {chances[bad][0]:g} for {self.names[bad.argmax()]}. Pass "
                "probabilities above 0 and below 1, or scipy.stats.beta(a, b) for a beta-binomial "
                "prior. To keep an element in every model, leave it out of var_names."
            )
        chance = f"{chances[0]:g}" if (chances == chances[0]).all() else "as given"
        told = f"Elements are included independently, with prior probability {chance}."
        return InclusionPrior.independent(chances), told


def _beta_shapes(given: Any) -> tuple[float, float] | None:
    if not isinstance(given, str) and not hasattr(given, "dist"):
        return None
    if isinstance(given, str) and given == BETA_BINOMIAL:
        return 1.0, 1.0
    if getattr(getattr(given, "dist", None), "name", "") == "beta":
        shapes = dict(zip("ab", given.args, strict=False)) | given.kwds
        if np.ndim(given.mean()) == 0 and given.support() == (0, 1):
            return float(shapes["a"]), float(shapes["b"])
    raise InputError(
        f"prior_inclusion is {given!r}. Pass probabilities, {BETA_BINOMIAL!r}, or "
        "scipy.stats.beta(a, b) with a and b above 0."
    )
