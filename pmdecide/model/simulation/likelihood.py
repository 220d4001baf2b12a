"""The log likelihood of many data sets at many parameter values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pytensor.tensor.random.op import RandomVariable

from pmdecide.batches import fitting
from pmdecide.model.graph.function import BatchedFunction
from pmdecide.model.graph.rewriting import GRAPH_LOCK, as_tensor, stand_in, substituted
from pmdecide.model.imputed import log_density_of_data
from pmdecide.model.simulation.simulate import Simulator
from pmdecide.model.variables import Values, parents


class ConditionalDensity:
    """log p(observed | parameters), with all constants, for any of a model's variables.

    Parameters
    ----------
    parameters, observed
        One value of each variable. The attributes of these names hold their names.
    new_data
        What to put in the place of the model's data and the lengths of its dimensions.
    """

    def __init__(
        self,
        model: Any,
        parameters: Values,
        observed: Values,
        backend: str | None,
        new_data: Mapping[Any, Any] | None = None,
    ) -> None:
        self.parameters, self.observed = tuple(parameters), tuple(observed)
        examples = {**parameters, **observed}
        with GRAPH_LOCK:
            pairs = {model[name]: stand_in(model[name], x.shape) for name, x in examples.items()}
            typed = {variable: pair[1] for variable, pair in pairs.items()} | dict(new_data or {})
            terms = [
                _log_density(model[name], typed, x.shape if new_data else None)
                for name, x in observed.items()
            ]
        inputs = [tensor for tensor, _ in pairs.values()]
        total = pt.add(pt.zeros((), "float64"), *terms)
        self._function = BatchedFunction(
            inputs, [total], list(examples.values()), backend, tolerant=True
        )
        self._width = sum(example.size for example in examples.values())

    def paired(self, parameters: Values, data: Values) -> Any:
        """One value for each row of parameters with the same row of data."""
        values = [*(parameters[n] for n in self.parameters), *(data[n] for n in self.observed)]
        (log_likelihood,) = self._function(*values)
        return np.where(np.isnan(log_likelihood), -np.inf, log_likelihood)

    def table(self, parameters: Values, data: Values) -> Any:
        """Shaped (points, data sets), from parameters shaped (points, data sets or 1, ...)."""
        points = max((len(value) for value in parameters.values()), default=1)
        count = len(data[self.observed[0]])
        table = np.empty((points, count))
        columns = min(count, fitting(self._width))
        rows = fitting(self._width * columns)
        arrays = {name: parameters[name] for name in self.parameters}
        arrays |= {name: data[name][None] for name in self.observed}
        arrays = {n: np.broadcast_to(x, (points, count, *x.shape[2:])) for n, x in arrays.items()}
        for row in range(0, points, rows):
            for column in range(0, count, columns):
                part = np.s_[row : row + rows, column : column + columns]
                size = table[part].size
                flat = {name: x[part].reshape(size, *x.shape[2:]) for name, x in arrays.items()}
                table[part] = self.paired(flat, flat).reshape(table[part].shape)
        return table


class Likelihood(ConditionalDensity):
    """That of a simulator's observed variables, given the fixed and free ones that they read."""

    def __init__(self, simulator: Simulator, backend: str | None = None) -> None:
        model, examples = simulator.model, simulator.examples
        named = {*model.basic_RVs, *(model[name] for name in simulator.fixed)}
        read = {v.name for rv in model.observed_RVs for v in parents(rv, named)}
        observed = {name: examples[name] for name in simulator.observed}
        parameters = {name: examples[name] for name in sorted(read - set(observed))}
        super().__init__(model, parameters, observed, backend)


def _log_density(rv: Any, typed: dict[Any, Any], new_shape: tuple[int, ...] | None) -> Any:
    (cut,) = substituted([rv], {v: value for v, value in typed.items() if v is not rv})
    # The old observations may have given it their size.
    if new_shape is not None and isinstance(cut.owner.op, RandomVariable):
        cut = change_dist_size(cut, new_shape[: len(new_shape) - cut.owner.op.ndim_supp])
    return as_tensor(log_density_of_data(cut, typed[rv], rv.name)).sum()
