"""An empirical-Bayes fit, and how it shows itself."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd
import xarray as xr

from pmdecide.display.charts import Chart
from pmdecide.display.content import Content
from pmdecide.empirical.charting import estimates_chart, profile_chart, shrinkage_chart
from pmdecide.empirical.wording import describe
from pmdecide.errors import InputError
from pmdecide.results import Result

COLUMNS = ("estimate", "standard_error", "mcse", "at_boundary", "lower", "upper")


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class EmpiricalBayes(Result):
    """The values that maximise the marginal likelihood, and the posterior that they give.

    Attributes
    ----------
    estimate, standard_error
        Of each named variable. A standard error is NaN on a boundary, where it has no meaning.
    mcse
        The numerical error of `estimate`, from Monte Carlo or from quadrature.
    at_boundary
        Whether the maximum is at the end of a variable's range.
    lower, upper
        The ends of the intervals. `summary` says which are profile intervals and which are Wald's.
    log_marginal_likelihood, log_marginal_likelihood_mcse
        The maximum, with all constants, and its numerical error.
    model
        A PyMC model in which the named variables are fixed at `estimate`.
    idata
        Draws of that model's posterior, with the fixed values among its variables.
    idata_with_uncertainty
        Draws in which the named variables vary as the marginal likelihood allows. Use these for
        intervals and for decisions that depend on spread.
    profiles
        For each profiled element, its values and the log marginal likelihood at each.
    effects
        For each latent variable, what `shrinkage` tabulates.
    other_maxima
        A row for each lower maximum that was found.
    level
        The probability of the intervals.
    method, assumptions
        How the latent variables were integrated out, and what was corrected or taken on trust.
    """

    estimate: xr.Dataset
    standard_error: xr.Dataset
    mcse: xr.Dataset
    at_boundary: xr.Dataset
    lower: xr.Dataset
    upper: xr.Dataset
    log_marginal_likelihood: float
    log_marginal_likelihood_mcse: float
    model: Any
    idata: Any
    idata_with_uncertainty: Any
    profiles: Mapping[str, pd.DataFrame]
    effects: Mapping[str, xr.Dataset]
    other_maxima: pd.DataFrame
    level: float
    method: str
    assumptions: tuple[str, ...]
    _table: pd.DataFrame

    def summary(self) -> pd.DataFrame:
        """A row for each element of the named variables, and of Deterministics of them alone."""
        return self._table.copy()

    def shrinkage(self, var_name: str | None = None) -> pd.DataFrame:
        """Raw against shrunken estimates, with a row for each element of a latent variable.

        Parameters
        ----------
        var_name
            One of `effects`. By default, the first.

        Returns
        -------
        pandas.DataFrame
            ``raw`` maximises the likelihood alone, and ``shrunken`` is the mean of `idata`. ``sd``,
            ``lower`` and ``upper`` are from `idata_with_uncertainty`. If draws of the full model
            were given, the ``hierarchical`` columns summarise them.
        """
        table = self.effects[_chosen(var_name, self.effects, "latent variable")]
        return (
            table
            if table.dims
            else table.expand_dims(element=[var_name or next(iter(self.effects))])
        ).to_dataframe()[list(table)]

    def profile(self, element: str | None = None) -> pd.DataFrame:
        """The profile log likelihood of an element, such as ``"tau"`` or ``"beta[age]"``."""
        return self.profiles[_chosen(element, self.profiles, "profile")].copy()

    def plot(
        self,
        ax: Any = None,
        *,
        kind: Literal["shrinkage", "profile"] | None = None,
        var_name: str | None = None,
        units: str = "",
    ) -> Any:
        """Draw the shrinkage of a latent variable, or the profile likelihood of a named one.

        Parameters
        ----------
        ax
            The axes to draw on. By default, those of a new figure.
        kind
            By default the one that fits `var_name`, or shrinkage if there are latent values.
        var_name
            One of `effects` or of `profiles`. By default, the first.
        units
            Unused, since no axis shows a loss.

        Returns
        -------
        matplotlib.axes.Axes
        """
        from pmdecide.display.figures import draw

        return draw(self.chart(kind, var_name), ax, units)

    def chart(self, kind: str | None = None, var_name: str | None = None) -> Chart:
        if kind not in (None, "shrinkage", "profile"):
            raise InputError(f"kind is {kind!r}. Pass 'shrinkage' or 'profile'.")
        if kind is None and not self.effects and not self.profiles:
            return estimates_chart(self)
        if kind == "profile" or (
            kind is None and (var_name in self._table.index or not self.effects)
        ):
            return profile_chart(self, _chosen(var_name, self.profiles, "profile"))
        return shrinkage_chart(self, _chosen(var_name, self.effects, "latent variable"))

    def datasets(self) -> dict[str, xr.Dataset]:
        scalars = ["log_marginal_likelihood", "log_marginal_likelihood_mcse", "level"]
        groups = {name: getattr(self, name) for name in COLUMNS}
        groups["maximum"] = xr.Dataset({name: getattr(self, name) for name in scalars})
        groups |= {f"shrinkage_{name}": table for name, table in self.effects.items()}
        curves = {name: curve.rename_axis("point") for name, curve in self.profiles.items()}
        return groups | {f"profile_{name}": curve.to_xarray() for name, curve in curves.items()}

    def content(self) -> Content:
        return describe(self)


def _chosen(name: str | None, options: Mapping[str, Any], kind: str) -> str:
    if name is None and options:
        return next(iter(options))
    if name is None or name not in options:
        remedy = " Ask for it with empirical_bayes(..., profile=)." * (kind == "profile")
        which = f"no {kind}" + (f" {name!r}" if name else "")
        raise InputError(f"This fit has {which}. It has {list(options)}.{remedy}")
    return name
