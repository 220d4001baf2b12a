"""A model of other observations: those of a planned study, or only the first few of its own.

Either has a `pm.Data` that tells the data sets apart, so that one density serves them all.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size

from pmdecide.errors import InputError, ModelError
from pmdecide.model.derived.fixing import Builder, unused_name
from pmdecide.model.graph.function import evaluate
from pmdecide.model.graph.rewriting import GRAPH_LOCK, as_tensor, substituted, typed_like
from pmdecide.model.imputed import is_tied_to_data, log_density_of_data, places_of, whole_of
from pmdecide.model.prediction.dependencies import Dependencies
from pmdecide.model.prediction.new_data import (
    axes_of,
    data_value,
    dims_of,
    model_labels,
    read_new_data,
)
from pmdecide.model.prediction.predict import without_size
from pmdecide.model.resolve import is_bambi
from pmdecide.model.variables import parents
from pmdecide.wording import listed

RESIZING = (
    "Whatever changes length must be a pm.Data, or have dims and no fixed shape. Otherwise pass "
    "as model= a function that builds the model for a size."
)


@dataclass(frozen=True)
class Planned:
    """The model of a study. `holders` names the `pm.Data` with each variable's observations."""

    model: Any
    holders: dict[str, str]

    @classmethod
    def of(
        cls, model: Any, names: Sequence[str], data: Any, coords: Mapping[str, Any]
    ) -> "Planned":
        """`names` are observed anew, at these `data` and `coords`. All else stays as it is."""
        if is_bambi(model):
            from pmdecide.model.bambi.rebuilding import on_other_rows

            return cls.of(on_other_rows(model, data), names, None, {})
        observed = [rv.name for rv in model.observed_RVs]
        if partial := [name for name in names if f"{name}_observed" in observed]:
            raise ModelError(
                f"{partial[0]!r} has missing values, so PyMC has split it in two. Its values only "
                "give it its form here: build the model on rows that have none."
            )
        if not names or not set(names) <= set(observed):
            raise InputError(
                f"The experiment names {list(names)}, but a study yields observed variables. "
                f"The model's are {observed}."
            )
        with GRAPH_LOCK:
            unnamed = {axis for name in names for axis in axes_of(model, name)} - {*model.coords}
            named = {dim: own for dim, own in coords.items() if dim not in unnamed}
            values, labels = _design(model, names, {} if data is None else data, named)
            builder = _Planning(model, values)
            builder.relabel(labels)
            lengths = {dim: len(own) for dim, own in {**coords, **labels}.items()}
            try:
                for rv in model.free_RVs:
                    builder.add_free(rv, None, None, None)
                holders = {n: builder.observe_anew(n, lengths) for n in observed if n in names}
                builder.add_others({})
            except (ValueError, TypeError, AssertionError, NotImplementedError) as error:
                cause = str(error).partition("\n")[0].rstrip(".")
                raise ModelError(f"The model can't be resized: {cause}. {RESIZING}") from error
        return cls(builder.model, holders)

    def hold(self, observations: Mapping[str, Any]) -> None:
        """Set one data set, given by the names of its holders."""
        for holder, values in observations.items():
            self.model[holder].set_value(np.array(values, self.model[holder].dtype))


def _design(
    model: Any, names: Sequence[str], data: Any, coords: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, pd.Index]]:
    """The new value of each `pm.Data` that changes, and the new labels."""
    new, dependencies = read_new_data(model, data, coords), Dependencies(model, names)
    fewer = {d: own for d, own in new.shown.items() if len(own) != len(model_labels(model, d))}
    labels, values = {**new.labels, **fewer}, dict(new.values)
    read = {name for user in dependencies.informed for name in dependencies.read[user]}
    used = {dim for name in dependencies.upstream(names) for dim in dims_of(model, name)}
    if idle := [dim for dim in coords if dim not in used]:
        raise InputError(
            f"Nothing that {listed(names)} follows from has dims={idle[0]!r}, so its length "
            "would change no data. Give the observed variable that dimension."
        )
    for name in names:
        holder = model.rvs_to_values[model[name]]
        if reused := [
            v.name for v in [holder, *parents(holder, model.data_vars)] if v.name in read
        ]:
            raise ModelError(
                f"The model reads {reused[0]!r}, the observations of {name!r}, as a predictor or "
                "in a prior, so new ones can't be simulated. Write a series with pm.AR, and give "
                "priors fixed numbers."
            )
    for variable in (v for v in model.data_vars if v.name not in values):
        for axis, dim in enumerate(dims_of(model, variable.name)):
            if dim is not None and dim in labels:
                where = model_labels(model, dim).get_indexer_for(labels[dim])
                if variable.name in read and (dim in new.unrelated or (where < 0).any()):
                    raise InputError(
                        f"{variable.name!r} has no values for the new labels of {dim!r}. Add it "
                        "to the experiment's data=."
                    )
                old = values.get(variable.name, data_value(variable))
                values[variable.name] = old.take(where.clip(0), axis)
    return values, labels


class _Planning(Builder):
    def relabel(self, labels: Mapping[str, pd.Index]) -> None:
        for dim, own in labels.items():
            if hasattr(length := self._copy(self.original.dim_lengths[dim]), "set_value"):
                length.set_value(len(own))
            self.model.coords[dim] = tuple(own)

    def observe_anew(self, name: str, lengths: Mapping[str, int]) -> str:
        """Each length is the one asked for, or else that of new data, or of the parameters."""
        rv, new = self.original[name], self._copy(self.original[name])
        stored = self.original.rvs_to_values[rv]
        tensors = stored, self._copy(stored), new, *without_size(new)
        before, given, own, *implied = evaluate([as_tensor(x).shape for x in tensors])
        # The old observations may have given it a size that its parameters no longer have.
        least = [1] * len(own) + [int(length) for shape in implied for length in shape]
        least = least[len(least) - len(own) :]
        found = np.where(given != before, given, np.where(np.equal(least, 1), own, least))
        axes = zip(axes_of(self.original, name), found, strict=True)
        shape = [int(lengths.get(axis, length)) for axis, length in axes]
        if any(forced not in (1, length) for forced, length in zip(least, shape, strict=True)):
            raise ValueError(f"{name!r} is to have shape {shape}, and its parameters have {least}")
        if shape != list(own):
            self._memo[rv] = change_dist_size(new, shape[: len(shape) - new.owner.op.ndim_supp])
        holder = unused_name(self.original, f"{name}_simulated")
        values = pm.Data(holder, np.zeros(shape), model=self.model)
        self._memo[stored] = typed_like(rv, values)
        return holder


@dataclass(frozen=True)
class FirstRows:
    """A model whose likelihood counts only the first observations along one dimension.

    Attributes
    ----------
    count, length
        The name of the `pm.Data` that says how many, and how many there are in all.
    terms
        The Potentials in the place of the observed variables, with one element for each row.
    potentials
        The role of each Potential.
    whole
        The parts of the likelihood that lack the dimension.
    """

    model: Any
    count: str
    length: int
    terms: tuple[str, ...]
    potentials: dict[str, str]
    whole: tuple[str, ...]

    @classmethod
    def of(cls, model: Any, dim: str, potentials: Mapping[str, str]) -> "FirstRows":
        scores = [term for term in model.potentials if potentials[term.name] == "likelihood"]
        wholes = {v.name: whole_of(model, v) for v in model.observed_RVs}
        axes = {
            v.name: axes_of(model, getattr(wholes.get(v.name), "name", v.name))
            for v in [*model.observed_RVs, *scores]
        }
        terms = [name for name in axes if dim in axes[name]]
        if not terms:
            known = dict.fromkeys(axis for own in axes.values() for axis in own)
            raise InputError(
                f"No observed variable has the dimension {dim!r}. "
                + (f"They have {listed(known)}." if known else "Give the data one row each.")
            )
        for name in (term.name for term in scores if term.name not in terms):
            # It may correct the density of these very rows, as for censoring or selection.
            if not any(dims_of(model, name)):
                raise ModelError(
                    f"The Potential {name!r} has no dims, so it is not known which observations it "
                    "scores. Write it with one term for each, and give it and the observed "
                    "variable the same dims=. If it scores other data, which are to count at every "
                    "look, give it a dimension of its own."
                )
        with GRAPH_LOCK:
            builder = _Masking(model, {})
            for rv in model.free_RVs:
                builder.add_free(rv, None, None, None)
            rows = {name: builder.by_row(name, axes[name].index(dim)) for name in terms}
            (length,) = evaluate([rows[terms[0]].shape[0]])
            name = unused_name(model, "observations_so_far")
            is_seen = pt.arange(int(length)) < pm.Data(name, float(length), model=builder.model)
            builder.add_others_but(terms)
            for term, log_density in rows.items():
                pm.Potential(term, pt.where(is_seen, log_density, 0.0), builder.model)
        roles = {**potentials, **dict.fromkeys(terms, "likelihood")}
        whole = tuple(name for name in axes if name not in terms)
        return cls(builder.model, name, int(length), tuple(terms), roles, whole)


class _Masking(Builder):
    def by_row(self, name: str, axis: int) -> Any:
        """The log density of each row. From here on an observed variable stands for its data."""
        variable = self.original[name]
        log_density = as_tensor(self._copy(variable))
        if variable in self.original.observed_RVs:
            if is_tied_to_data(variable):
                raise ModelError(
                    f"PyMC gives {name!r} one density with its missing values, so its first rows "
                    "have none of their own. Leave the incomplete rows out of the model."
                )
            data = self._copy(self.original.rvs_to_values[variable])
            log_density = _log_density(self._copy(variable), data, self.model.free_RVs)
            self._memo[variable] = data
            if whole_of(self.original, variable) is not None:
                has_data = places_of(self.original, variable)
                log_density = pt.zeros(has_data.shape)[has_data].set(log_density)
        if axis >= log_density.ndim:
            raise ModelError(
                f"{name!r} has one joint density along that dimension, as a series or a "
                "multivariate distribution has, so its first rows have none of their own. Write "
                "each observation given the earlier ones."
            )
        return log_density.sum([other for other in range(log_density.ndim) if other != axis])

    def add_others_but(self, names: Sequence[str]) -> None:
        original, self.original = self.original, pm.Model(model=None)
        for role in ("observed_RVs", "potentials", "deterministics"):
            kept = (v for v in getattr(original, role) if v.name not in names)
            getattr(self.original, role).extend(kept)
        for table in ("rvs_to_values", "rvs_to_transforms", "named_vars_to_dims", "dim_lengths"):
            getattr(self.original, table).update(getattr(original, table))
        self.add_others({})


def _log_density(rv: Any, data: Any, free: Sequence[Any]) -> Any:
    """PyMC's rewrites would clone the parents, so those are cut off meanwhile."""
    stand_ins, value = {parent: parent.type() for parent in parents(rv, free)}, data.type()
    term = log_density_of_data(substituted([rv], stand_ins)[0], value, rv.name)
    restored = {value: data} | {stand_in: parent for parent, stand_in in stand_ins.items()}
    return as_tensor(substituted([term], restored)[0])
