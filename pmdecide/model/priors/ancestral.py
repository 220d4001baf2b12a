"""Draw free variables from their distributions, and weigh them by what the sampler also saw."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pmdecide.caching import cached_property
from pmdecide.model.forward import Forward
from pmdecide.model.graph.rewriting import GRAPH_LOCK
from pmdecide.model.priors.distribution import Distribution, kinds
from pmdecide.model.priors.findings import Findings
from pmdecide.model.priors.samplers import follows_its_density
from pmdecide.model.space import SpaceFunction
from pmdecide.model.variables import Values, columns_of, on_stand_ins, parents
from pmdecide.numerics.target import Array

# Where a draw that rounds to the edge of its support is put.
_EDGE = 700.0


class Ancestral:
    """The prior run forwards, from parents to children."""

    def __init__(self, findings: Findings) -> None:
        self._findings, self._space, self._model = findings, findings.space, findings.model
        self._observed = {name: value[None] for name, value in self._space.observed.items()}
        self._steps: dict[str, tuple[list[str], Forward]] = {}
        self._drawable: dict[str, bool] = {}

    def can_draw(self, name: str) -> bool:
        """Whether its forward draws stand for its prior. If not, its density must be sampled."""
        if name not in self._drawable:
            distribution = Distribution(self._model, self._model[name])
            is_known = name not in self._findings.unnormalised and not distribution.has({"ICARRV"})
            self._drawable[name] = is_known and (
                "PartialObservedRV" in kinds(distribution.node.op)
                or follows_its_density(self._space, name, partial(self._draw_one, name))
            )
        return self._drawable[name]

    def draw(
        self, names: Sequence[str], points: Array, count: int, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Replace the named variables in `points`, which has one row or `count`.

        Returns the new points, and the log of their weights as draws of the corrected prior.
        """
        space = self._space
        if not names:
            return np.array(np.broadcast_to(points, (count, points.shape[1]))), np.zeros(count)
        values = space.layout.split(points) | space.constrain(points)
        for name in names:
            values[name] = self._draw_one(name, values, count, rng)
        columns = columns_of(space.layout, names)
        drawn = np.array(np.broadcast_to(points, (count, points.shape[1])))
        drawn[:, columns] = np.nan_to_num(
            space.unconstrain(values)[:, columns], nan=np.nan, posinf=_EDGE, neginf=-_EDGE
        )
        log_weight = self._log_weights(drawn) if set(names) >= {*self._findings.weighted} else {}
        total = sum((w for name, w in log_weight.items() if name in ("", *names)), np.zeros(count))
        if cut := [name for name in names if name in self._findings.cut]:
            back = space.constrain(drawn)
            for name in cut:
                inside = np.isclose(back[name], values[name], rtol=1e-4, atol=1e-8)
                total[~inside.reshape(count, -1).all(axis=1)] = -np.inf
        return drawn, np.nan_to_num(total, nan=-np.inf, neginf=-np.inf, posinf=np.inf)

    def _draw_one(self, name: str, values: Values, count: int, rng: np.random.Generator) -> Any:
        if "PartialObservedRV" in kinds(self._model[name].owner.op):
            return rng.standard_normal((count, *values[name].shape[1:]))
        with GRAPH_LOCK:
            if name not in self._steps:
                self._steps[name] = self._step(name)
        above, forward = self._steps[name]
        return forward([{**values, **self._observed}[parent] for parent in above], count, rng)

    def _step(self, name: str) -> tuple[list[str], Forward]:
        space, model = self._space, self._model
        starts = space.layout.split(space.start) | space.constrain(space.start) | self._observed
        examples = {key: value[0] for key, value in starts.items()}
        above = parents(model[name], {model[key] for key in examples})
        inputs, (output,) = on_stand_ins([model[name]], above, examples)
        names, (output,) = [parent.name for parent in above], space.frozen([output])
        return names, Forward(inputs, output, [examples[key] for key in names], None)

    def _log_weights(self, points: Array) -> dict[str, Array]:
        """By variable, the closed form that was divided out. Under "", Potentials and checks."""
        return dict(zip(["", *self._findings.log_masses], self._weigh(points), strict=True))

    @cached_property
    def _weigh(self) -> SpaceFunction:
        findings = self._findings
        terms = [term.sum() for name in findings.potentials for term in findings.terms[name]]
        total = pt.add(pt.zeros((), "float64"), *terms, *findings.validity_terms)
        cut = findings.cut
        masses = [-mass * float(name in cut) for name, mass in findings.log_masses.items()]
        return self._space.function([total, *masses])
