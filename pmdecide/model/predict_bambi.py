"""Predictions from a Bambi model: its own linear predictors, and our random numbers."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from pmdecide.draws import SAMPLE_DIMS, container, posterior
from pmdecide.errors import InputError
from pmdecide.model.forward import Forward
from pmdecide.model.graph.rewriting import GRAPH_LOCK
from pmdecide.model.predict import Streams

ROWS = "__obs__"


class _Parameters(Exception):
    """Stands in for the response's distribution, to catch what Bambi would compile it with."""

    @classmethod
    def dist(cls, **parameters: Any) -> None:
        raise cls(parameters)


class BambiPredictor:
    """Predicts the response, or the parameters of its distribution, such as "mu"."""

    def __init__(self, model: Any, names: Sequence[str], backend: str | None) -> None:
        self.model, self.names, self.backend = model, names, backend
        self.notes: dict[str, None] = {}
        self._term = getattr(model, "response_term", None) or model.response_component.term
        self._response = self._term.alias or self._term.name
        self._forwards: dict[Any, Forward] = {}

    def __call__(
        self, draws: xr.Dataset, data: Any, coords: Mapping[str, Any], streams: Streams
    ) -> tuple[xr.Dataset, Collection[str]]:
        frame = None if data is None else self._frame(data, coords)
        stale = [str(name) for name, values in draws.items() if ROWS in values.dims]
        idata = container({"posterior": draws.drop_dims(ROWS, errors="ignore").compute()})
        # Older releases have to be told to draw the effects of new groups.
        option = inspect.signature(self.model.predict).parameters.get("sample_new_groups")
        options = {"sample_new_groups": True} if option and option.default is False else {}
        try:
            seed = int(streams("groups").integers(2**31))
            self.model.predict(idata, data=frame, random_seed=seed, **options)
        except (KeyError, ValueError) as error:
            raise InputError(
                f"Bambi cannot predict from these data ({error}). Give a column for each predictor."
            ) from error
        found = posterior(idata)
        if self._response in self.names or self._short_name in self.names:
            response = self._draw(found, frame, streams(self._response))
            found = found.assign({self._response: response, self._short_name: response})
        if unknown := [name for name in self.names if name not in found]:
            raise InputError(
                f"The model has no variable {unknown[0]!r} to predict. Name the response, "
                f"{self._response!r}, or one of {list(self.model.family.likelihood.params)}."
            )
        return self._relabelled(found[list(self.names)], frame, coords), stale

    @property
    def _short_name(self) -> str:
        """``y`` for ``p(y, n)`` or ``censored(y, status)``."""
        return self._response.partition("(")[2].partition(",")[0] or self._response

    def _frame(self, data: Any, coords: Mapping[str, Any]) -> pd.DataFrame:
        if isinstance(data, pd.DataFrame):
            return data
        columns = {
            name: value.to_pandas() if isinstance(value, xr.DataArray) else value
            for name, value in data.items()
        }
        index = pd.Index(next(iter(coords.values()))) if coords else None
        if index is None and not any(map(np.ndim, columns.values())):
            index = pd.RangeIndex(1)
        return pd.DataFrame(columns, index)

    def _relabelled(
        self, found: xr.Dataset, frame: pd.DataFrame | None, coords: Mapping[str, Any]
    ) -> xr.Dataset:
        """The rows take the one dimension in `coords`, or the name of the frame's index."""
        if not coords and frame is not None and frame.index.name:
            coords = {str(frame.index.name): frame.index}
        if not coords:
            return found
        (dim, labels), *others = coords.items()
        if others or len(labels) != found.sizes[ROWS]:
            raise InputError(
                "With a Bambi model, coords names one dimension: a label for each row."
            )
        return found.assign_coords({ROWS: np.asarray(labels)}).rename({ROWS: dim})

    def _draw(self, found: xr.Dataset, frame: Any, rng: np.random.Generator) -> xr.DataArray:
        stand_in = copy(self.model)
        stand_in.family = family = copy(self.model.family)
        family.likelihood = copy(family.likelihood)
        family.likelihood.dist = _Parameters
        try:
            own = family.posterior_predictive(stand_in, found, data=frame, random_seed=rng)
        except _Parameters as caught:
            parameters = {name: np.asarray(value) for name, value in caught.args[0].items()}
        else:
            return own
        values = self._forward(parameters)([p[None] for p in parameters.values()], 1, rng)[0]
        extra = [dim for dim in found.dims if str(dim).endswith(f"{self._response}_dim")]
        dims = [*SAMPLE_DIMS, ROWS, *(extra or [f"{self._response}_dim"])][: values.ndim]
        return xr.DataArray(values, dims=dims)

    def _forward(self, parameters: dict[str, np.ndarray]) -> Forward:
        key = tuple((name, p.shape, p.dtype) for name, p in parameters.items())
        with GRAPH_LOCK:
            if key not in self._forwards:
                inputs = {
                    k: pt.tensor(k, dtype=p.dtype.name, shape=p.shape)
                    for k, p in parameters.items()
                }
                likelihood = self.model.family.likelihood
                output = (likelihood.dist or getattr(pm, likelihood.name)).dist(**inputs)
                if self._term.is_constrained:
                    ends = [end if np.isfinite(end) else None for end in self._term.data[0, 1:]]
                    output = pm.Truncated.dist(output, *ends)
                examples = list(parameters.values())
                self._forwards[key] = Forward(list(inputs.values()), output, examples, self.backend)
            return self._forwards[key]
