"""Posterior predictive draws for new data, from a graph that is built once and never compiled."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.random.op import RandomVariable

from pmdecide.draws import SAMPLE_DIMS
from pmdecide.errors import DrawsError, InputError, ModelError
from pmdecide.model.forward import Forward
from pmdecide.model.graph.function import check_backend
from pmdecide.model.graph.rewriting import GRAPH_LOCK, as_tensor, substituted
from pmdecide.model.new_data import NewData, dims_of, model_labels, read_new_data
from pmdecide.model.stored import read_stored
from pmdecide.model.variables import on_stand_ins, parents

Streams = Callable[[str], np.random.Generator]
"""The random numbers of each variable."""
MAX_PLANS = 16
"""How many graphs are kept, for data whose form changes with the action."""


class Predictor:
    """Free variables come from the draws, by label. All that follows from them is drawn afresh.

    Attributes
    ----------
    notes
        What was drawn from its prior and not taken from the posterior, in words.
    """

    def __init__(self, model: Any, names: Sequence[str], backend: str | None) -> None:
        check_backend(backend)
        self.model, self.names, self.backend = model, names, backend
        self.notes: dict[str, None] = {}
        self._plans: dict[Any, _Plan] = {}
        known = [v.name for v in [*model.basic_RVs, *model.deterministics]]
        if unknown := [name for name in names if name not in known]:
            raise InputError(f"The model has no variable {unknown[0]!r} to predict, only {known}.")

    def __call__(
        self, draws: xr.Dataset, data: Any, coords: Mapping[str, Any], streams: Streams
    ) -> tuple[xr.Dataset, Collection[str]]:
        """The predictions, and the names in the draws that the new data make stale."""
        if draws.attrs.get("modeling_interface") == "bambi":
            raise DrawsError(
                "These draws are from Bambi, which stores another intercept than its PyMC model "
                "has. Pass the Bambi model itself as model=."
            )
        new = read_new_data(self.model, {} if data is None else data, coords)
        key = new.form, frozenset(draws.data_vars) & frozenset(self.model.named_vars)
        with GRAPH_LOCK:
            if (plan := self._plans.get(key)) is None:
                plan = _Plan(self, draws, new)
                self._plans = dict([*self._plans.items(), (key, plan)][-MAX_PLANS:])
        return plan(draws, new, streams).sel(new.shown and plan.picks(new.shown)), plan.stale


class _Plan:
    """For each variable on the way: whether it is read from the draws, computed, or both."""

    def __init__(self, owner: Predictor, draws: xr.Dataset, new: NewData) -> None:
        self._owner = owner
        self._model = model = owner.model
        self._new_labels, self._unrelated = new.labels, new.unrelated
        named = {*model.basic_RVs, *model.deterministics, *model.data_vars}
        self._parents = {
            v.name: [p.name for p in parents(v, named)]
            for v in model.named_vars.values()
            if v in named
        }
        self._informed = {
            v.name for v in ancestors([*model.observed_RVs, *model.potentials]) if v in named
        }
        self._stored = {rv.name for rv in model.free_RVs if rv.name in draws}
        self._find_what_changes(new)
        self._constants: dict[str, np.ndarray] = {}
        self._steps: dict[str, Forward] = {}
        self._examples: dict[str, np.ndarray] = {}
        self._first = draws.isel(chain=slice(1), draw=slice(1))
        for name in owner.names:
            self._prepare(name, new)

    def _find_what_changes(self, new: NewData) -> None:
        model, self.stale = self._model, set(new.values)
        for name, above in self._parents.items():
            is_forecast = name in self._owner.names and name not in self._informed and above
            moved = [p for p in above if p in self.stale and self._reads_values(name, p)]
            if name in self._stored and moved and name in self._informed:
                self._refuse_new_prior(name, moved, new)
            if moved or is_forecast or self._unrelated & set(dims_of(model, name)):
                self.stale.add(name)

    def _reads_values(self, name: str, parent: str) -> bool:
        """Whether a variable uses more than the shape of its parent."""
        above = [self._model[p] for p in self._parents[name]]
        return self._model[parent] in _values_read(self._model[name], above)

    def _refuse_new_prior(self, name: str, moved: list[str], new: NewData) -> None:
        """A latent value for each row follows its row's data, but a parameter was learnt."""
        along = {dim for data in new.values for dim in dims_of(self._model, data)}
        if not along & set(dims_of(self._model, name)):
            raise ModelError(
                f"The prior of {name!r} depends on {moved[0]!r}, which changes, so its posterior "
                "draws no longer apply. Refit the model, or give the data for prediction a pm.Data "
                "of their own."
            )

    def _prepare(self, name: str, new: NewData) -> None:
        model = self._model
        if name in self._examples:
            return
        if model[name] in model.data_vars:
            if name not in new.values:
                self._constants[name] = self._old_data(name, new)
            self._examples[name] = {**self._constants, **new.values}[name]
            return
        if name in self._stored and name not in self.stale:
            values, is_new = self._read(self._first, name)
            self._examples[name] = values[0]
            if not is_new.any():
                return
            self._owner.notes[f"For new labels, {name} is drawn given its parents."] = None
        elif model[name] in model.free_RVs and name in self._informed:
            if name not in self._stored:
                raise DrawsError(
                    f"The prediction needs {name!r}, which is not in the draws. Pass draws of this "
                    "model that hold all of its free variables."
                )
            self._owner.notes[f"For the new data, {name} is drawn given its parents."] = None
        for parent in self._parents[name]:
            self._prepare(parent, new)
        self._steps[name] = self._forward(name)
        self._examples[name] = self._steps[name].example

    def _old_data(self, name: str, new: NewData) -> np.ndarray:
        """Data that were not given, on the new labels. One that only lends a shape may lack any."""
        model, variable = self._model, self._model[name]
        values = variable.get_value() if hasattr(variable, "get_value") else variable.data
        for axis, dim in enumerate(dims_of(model, name)):
            if dim is not None and dim in new.labels:
                where = model_labels(model, dim).get_indexer_for(new.labels[dim])
                users = [user for user, above in self._parents.items() if name in above]
                users = [user for user in users if self._is_upstream(user)]
                is_missing = dim in new.unrelated or (where < 0).any()
                if is_missing and any(self._reads_values(user, name) for user in users):
                    raise InputError(
                        f"{name!r} has no values for the new labels of {dim!r}. Add it to data=."
                    )
                values = values.take(where.clip(0), axis)
        return values

    def _is_upstream(self, name: str) -> bool:
        return self._model[name] in ancestors([self._model[n] for n in self._owner.names])

    def _forward(self, name: str) -> Forward:
        model, above = self._model, self._parents[name]
        if model[name] in model.basic_RVs and model[name] in ancestors(model.potentials):
            raise ModelError(
                f"A Potential changes the distribution of {name!r}, and prediction would ignore "
                "it. State it as a distribution, such as pm.Truncated."
            )
        lengths = {
            model.dim_lengths[dim]: pt.constant(len(labels), dtype=model.dim_lengths[dim].dtype)
            for dim, labels in self._new_labels.items()
            if hasattr(model.dim_lengths[dim], "get_value")
        }
        examples = [self._examples[p] for p in above]
        for variable in (model[name], *_without_size(model[name])):
            try:
                inputs, output = on_stand_ins([variable], [model[p] for p in above], self._examples)
                return Forward(
                    inputs, substituted(output, lengths)[0], examples, self._owner.backend
                )
            except (
                ValueError,
                TypeError,
                IndexError,
                AssertionError,
                NotImplementedError,
            ) as error:
                cause = error
        shapes = {p: example.shape for p, example in zip(above, examples, strict=True)}
        raise ModelError(
            f"{name!r} cannot be predicted from {shapes}: {str(cause).splitlines()[0]}. Check "
            "the new data. Whatever changes length must be a pm.Data or have dims, and a "
            "CustomDist needs dist= or random=."
        ) from cause

    def _dims(self, name: str) -> list[str]:
        return [d or f"{name}_dim_{axis}" for axis, d in enumerate(dims_of(self._model, name))]

    def _labels(self, dim: str) -> pd.Index | None:
        if dim in self._new_labels:
            return self._new_labels[dim]
        return model_labels(self._model, dim) if dim in self._model.coords else None

    def _read(self, draws: xr.Dataset, name: str) -> tuple[np.ndarray, np.ndarray]:
        """A variable's draws on the labels to predict for, and which of those they lack."""
        return read_stored(self._model, draws, name, self._new_labels)

    def picks(self, shown: Mapping[str, pd.Index]) -> dict[str, pd.Index]:
        used = {dim for name in self._owner.names for dim in self._dims(name)}
        return {dim: labels for dim, labels in shown.items() if dim in used}

    def __call__(self, draws: xr.Dataset, new: NewData, streams: Streams) -> xr.Dataset:
        shape = tuple(draws.sizes[dim] for dim in SAMPLE_DIMS)
        count = shape[0] * shape[1]
        values = {name: v[None] for name, v in {**self._constants, **new.values}.items()}
        for name in (name for name in self._parents if name in self._examples):
            if name in self._steps:
                try:
                    arguments = [values[parent] for parent in self._parents[name]]
                    values[name] = self._steps[name](arguments, count, streams(name))
                except (ValueError, IndexError) as error:
                    raise ModelError(
                        f"{name!r} cannot be drawn for the data {_brief(new.values)}: {error}. "
                        "Keep the data and the actions within what its distribution allows."
                    ) from error
            if name in self._stored and name not in self.stale:
                stored, is_new = self._read(draws, name)
                values[name] = np.where(is_new, values[name], stored) if is_new.any() else stored
        arrays, coords = {}, {}
        for name in self._owner.names:
            own, dims = values[name].shape[1:], self._dims(name)
            full = np.broadcast_to(values[name], (count, *own)).reshape(shape + own)
            arrays[name] = ((*SAMPLE_DIMS, *dims), full)
            for dim, length in zip(dims, own, strict=True):
                labels = self._labels(dim)
                fits = labels is not None and len(labels) == length
                coords[dim] = (dim, labels if fits else np.arange(length))
        return xr.Dataset(arrays, coords)


def _brief(values: Mapping[str, np.ndarray]) -> dict[str, Any]:
    return {name: value.ravel()[:3].tolist() for name, value in values.items()}


def _values_read(variable: Any, blockers: list[Any]) -> set[Any]:
    read = {variable}
    for node in reversed(list(toposort([variable], blockers=blockers))):
        if read & set(node.outputs) and type(node.op).__name__ not in ("Shape", "Shape_i"):
            read.update(node.inputs)
    return read


def _without_size(variable: Any) -> list[Any]:
    """The same distribution, shaped by its parameters and not by the old observations."""
    node = variable.owner
    if node is None or not isinstance(node.op, RandomVariable):
        return []
    return [node.op.make_node(node.inputs[0], None, *node.inputs[2:]).outputs[1]]


def draw_distribution(distribution: Any, shape: tuple[int, ...], rng: np.random.Generator) -> Any:
    """Independent draws of something like ``pm.Normal.dist(10, 2)``."""
    with GRAPH_LOCK:
        forward = Forward([], as_tensor(distribution), [], None)
    count = int(np.prod(shape))
    return np.broadcast_to(forward([], count, rng), (count, *forward.example.shape))
