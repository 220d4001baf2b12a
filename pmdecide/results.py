"""What every result can do."""

import os
import pickle
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.arguments import check_methods, checked
from pmdecide.display.charts import Chart
from pmdecide.display.content import Check, Content, Methods
from pmdecide.display.document import Briefing
from pmdecide.errors import InputError

RandomSeed = int | np.random.Generator | None


def resolve_seed(random_seed: RandomSeed) -> int:
    """The integer that repeats a call, so that an unseeded result can be repeated too."""
    try:
        rng = np.random.default_rng(random_seed)  # noqa: TID251 (the user's own stream)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"random_seed is {random_seed!r}. Pass a non-negative integer, a NumPy Generator "
            "or None."
        ) from error
    return int(random_seed if isinstance(random_seed, int | np.integer) else rng.integers(2**31))


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Result(ABC):
    """An estimate with its Monte Carlo error and its checks.

    Attributes
    ----------
    checks
        The diagnostics behind the answer, with those of the results it was built on.
    random_seed
        The seed that repeats the call, or None if it used no random numbers.
    methods
        The estimator and the model as it stood at the call, for the methods section of a report.
    """

    checks: tuple[Check, ...] = ()
    random_seed: int | None = None
    methods: Methods | None = None

    def __init_subclass__(cls) -> None:
        check_methods(cls)

    @abstractmethod
    def content(self) -> Content:
        """What the text and HTML displays say."""

    @abstractmethod
    def chart(self) -> Chart:
        """What `plot` draws."""

    @abstractmethod
    def summary(self) -> pd.DataFrame:
        """The numbers at full precision."""

    @abstractmethod
    def datasets(self) -> dict[str, xr.Dataset]:
        """The numbers that `to_datatree` exports, by group."""

    @property
    def briefing(self) -> Briefing | None:
        """What a report shows, if that is more than `content` and `chart`."""
        return None

    @checked
    def plot(self, ax: Any = None, *, units: str = "") -> Any:
        """Draw the result in the active matplotlib style.

        Parameters
        ----------
        ax
            The axes to draw on. By default, those of a new figure.
        units
            The units of the loss or utility, such as ``"$"``, for the axis that shows it.

        Returns
        -------
        matplotlib.axes.Axes
        """
        from pmdecide.display.figures import draw

        return draw(self.chart(), ax, units)

    def to_datatree(self) -> xr.DataTree:
        """The numbers and checks, in a form that xarray and ArviZ can write to NetCDF."""
        from pmdecide.display.export import to_datatree

        return to_datatree(self.datasets(), self.content(), self.random_seed)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Store the result in a NetCDF file, for `load`. A file is replaced whole or not at all.

        Parameters
        ----------
        path
            The file, such as ``"launch.nc"``. If it exists, it keeps its permissions.

        Returns
        -------
        pathlib.Path
            The file that was written.
        """
        from pmdecide.storage.saving import save

        return save(self, path)

    def __getstate__(self) -> bytes:
        """Models and our own closures need cloudpickle, whichever pickler the user calls."""
        return cloudpickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))

    def __repr__(self) -> str:
        from pmdecide.display.text import render

        return render(self.content())

    def _repr_html_(self) -> str:
        from pmdecide.display.html import render

        return render(self.content())
