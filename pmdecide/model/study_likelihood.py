"""The likelihood of data that a model predicts for a new study, at posterior draws."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions.shape_utils import change_dist_size
from pytensor.tensor.random.op import RandomVariable

from pmdecide.model.graph.function import BatchedFunction
from pmdecide.model.graph.rewriting import GRAPH_LOCK, as_tensor, stand_in, substituted
from pmdecide.model.likelihood import Likelihood
from pmdecide.model.new_data import read_new_data
from pmdecide.model.predict import Predictor
from pmdecide.model.resolve import is_bambi
from pmdecide.model.variables import Values, parents, take
from pmdecide.streams import stream


class StudyLikelihood(Likelihood):
    """log p(study | draw), for a `Predictor`'s variables under new data and labels.

    Attributes
    ----------
    at
        The parameters that it reads at some draws, each shaped (draws, ...).
    """

    def __init__(
        self,
        model: Any,
        at: Values,
        example: Values,
        data: Mapping[str, Any],
        coords: Mapping[str, Any],
        backend: str | None,
    ) -> None:
        self.at, self.parameters, self.observed = at, tuple(at), tuple(example)
        examples = {name: value[0] for name, value in {**at, **example}.items()}
        new = read_new_data(model, data, coords)
        with GRAPH_LOCK:
            pairs = {model[name]: stand_in(model[name], x.shape) for name, x in examples.items()}
            known = {variable: typed for variable, (_, typed) in pairs.items()}
            known |= {model[name]: value for name, value in new.values.items()}
            for dim, labels in new.labels.items():
                if hasattr(length := model.dim_lengths[dim], "get_value"):
                    known[length] = pt.constant(len(labels), dtype=length.dtype)
            terms = []
            for rv in (model[name] for name in example):
                (cut,) = substituted([rv], {v: x for v, x in known.items() if v is not rv})
                if isinstance(cut.owner.op, RandomVariable):  # Old observations may have sized it.
                    shape = examples[rv.name].shape
                    cut = change_dist_size(cut, shape[: len(shape) - cut.owner.op.ndim_supp])
                terms.append(as_tensor(pm.logp(cut, known[rv], warn_rvs=False)).sum())
        inputs = [tensor for tensor, _ in pairs.values()]
        total = pt.add(pt.zeros((), "float64"), *terms)
        self._function = BatchedFunction(inputs, [total], list(examples.values()), backend)
        self._width = sum(value.size for value in examples.values())

    @property
    def anchors(self) -> Any:
        """The same parameters, as a row for each draw."""
        return np.hstack([value.reshape(len(value), -1) for value in self.at.values()])

    def thin(self, count: int) -> None:
        self.at = take(self.at, slice(None, None, max(1, len(self.anchors) // count)))

    def of(self, study: Sequence[Any]) -> Any:
        """Shaped (studies, draws), from the study's variables in their order."""
        data = dict(zip(self.observed, study, strict=True))
        return self.table(take(self.at, np.s_[:, None]), data).T


def study_likelihood(
    model: Any,
    draws: xr.Dataset,
    study: xr.Dataset,
    data: Any,
    coords: Mapping[str, Any],
    backend: str | None,
) -> StudyLikelihood | None:
    """`study` is simulated from the first few draws. None if it has no density given the draws.

    A Deterministic has none, and nor has a study that draws new latent values of its own.
    """
    if is_bambi(model) or any(model[name] not in model.basic_RVs for name in study):
        return None
    data, example = {} if data is None else data, _rows(study)
    above = {v.name for name in study for v in parents(model[name], set(model.basic_RVs))}
    names = sorted(above - set(study))
    if not names or (at := _stored(model, names, draws, data, coords, backend)) is None:
        return None
    try:
        likelihood = StudyLikelihood(model, at, example, data, coords, backend)
        is_possible = np.isfinite(likelihood.paired(take(at, slice(study.sizes["draw"])), example))
    except (ValueError, TypeError, IndexError, AssertionError, RuntimeError):
        return None
    return likelihood if is_possible.mean() > 0.5 else None


def _stored(
    model: Any,
    names: Sequence[str],
    draws: xr.Dataset,
    data: Any,
    coords: Mapping[str, Any],
    backend: str | None,
) -> dict[str, Any] | None:
    """The variables on the study's labels, if the draws determine them."""
    predictor = Predictor(model, names, backend)
    first, second = (
        predictor(draws, data, coords, lambda name, k=k: stream(k, "latent values", name))[0]  # type: ignore[misc]
        for k in range(2)
    )
    return _rows(first) if first.equals(second) else None


def _rows(draws: xr.Dataset) -> dict[str, Any]:
    return {str(name): x.values.reshape(-1, *x.shape[2:]) for name, x in draws.items()}
