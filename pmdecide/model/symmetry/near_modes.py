"""Nearly symmetric modes: like the sampled one, but not its image under any symmetry found.

Such a mode is looked for where components are swapped and their weights fitted anew, and where a
phase is moved by whole or half periods. It counts only once it has been evaluated, and the
model is refused if it can't be added.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from pytensor.graph.traversal import ancestors
from pytensor.scalar import Cos, Sin
from scipy.optimize import minimize

from pmdecide.errors import ModelError
from pmdecide.model.audit.audited import Audited
from pmdecide.model.symmetry.components import PLAIN, Slots
from pmdecide.model.symmetry.label_switching import ORDER_THEM, Permutations, equalised
from pmdecide.model.symmetry.probe import LEAST_BARRIER, Probe, thinned
from pmdecide.target import Array, Indices
from pmdecide.wording import listed

# A mode that is lower by this much holds under 1% of the mass.
_NEGLIGIBLE_DROP = 5.0
# Chains that go between two modes this often have found their shares.
_CROSSINGS = 40
_MOST_STEPS, _MOST_PHASES = 25, 16
# Each order of components that the data tell apart costs an evaluation of the whole density.
_MOST_NEAR = 4


def near_relabellings(probe: Probe, slots: Sequence[Slots]) -> Iterator[Permutations]:
    """Those among `slots` that lead to another mode. It is refused if weights must change too."""
    plain = [each for each in slots if each.chart is PLAIN and probe.is_read[each.columns].any()]
    for count in sorted({each.count for each in plain}):
        pool = [each for each in plain if each.count == count]
        weights = probe.silent(probe.slopes(equalised(pool, probe.points[:1]))[0])
        if not (group := [each for each in pool if not {*each.names} <= {*weights}]):
            continue
        swapped, third = Permutations(group), min(2, count - 1)
        pairs = {(0, 1), (0, third), (1, third), (0, count - 1)} - {(1, 1)}
        starts = swapped.moved(probe.points[[0] * len(pairs)], swapped.swaps(sorted(pairs)))
        if not _has_rival(probe, starts, probe.audited.columns(weights)):
            continue
        if weights or count > _MOST_NEAR:
            raise ModelError(
                f"The {count} components of {listed(swapped.names)} fit the data about as well in "
                "another order, but are not quite alike, and the chains don't move between these "
                "modes. The marginal likelihood would be too low. Make them alike, with Dirichlet "
                f"weights and an even chance for a chain's first state, or {ORDER_THEM}"
            )
        swapped.is_near = True
        yield swapped


def check_phases(probe: Probe) -> None:
    audited = probe.audited
    values = {name: x.astype(float) for name, x in audited.constrain(probe.points[:1]).items()}
    for name, index, period in audited.built(_Phases).periods(audited, values):
        column = audited.columns([name])[[index]]
        is_angle = name in audited.findings.circular
        for shift in period * np.array([1, -1, 0.5, -0.5]):
            if is_angle and (shift < 0 or abs(np.cos(shift) - 1) < 1e-6):
                continue
            start = _best_start(probe, _shifted(values, name, index, shift), name, index, shift)
            if _has_rival(probe, start, column[: not is_angle]):
                raise ModelError(
                    f"{name!r} enters a sine or cosine, and the data fit about as well where it is "
                    f"moved by {shift:+.3g}. The chains don't reach that mode, so the marginal "
                    "likelihood would be too low. Write the wave as a * sin(t) + b * cos(t), or "
                    "give the phase a VonMises prior and the amplitude a positive one, or keep the "
                    "prior of a frequency below its first alias. Then sample again."
                )


def _shifted(values: dict[str, Array], name: str, index: int, shift: float) -> dict[str, Array]:
    moved = values[name].copy()
    moved.flat[index] += shift
    return values | {name: moved}


def _best_start(
    probe: Probe, values: dict[str, Array], name: str, index: int, shift: float
) -> Array:
    """With the sign of an amplitude turned, if that fits better."""
    audited, options = probe.audited, [values]
    for other, variable in probe.variables.items():
        if other != name and variable.image in ("real", "interval"):
            options.append(values | {other: -values[other]})
            if 1 < values[other].size == values[name].size:
                options.append(_shifted(values, other, index, -2 * values[other].flat[index]))
    points = audited.unconstrain(
        {n: np.vstack([each[n][None] for each in options])[:, 0] for n in values}
    )
    # Where the phase would leave its range, a mode may still lean on that end.
    column = audited.columns([name])[index]
    points[np.isnan(points[:, column]), column] = 4 * np.sign(shift)
    points = points[np.isfinite(points).all(axis=1)]
    return points[[np.nan_to_num(probe.target.log_density(points), nan=-np.inf).argmax()]]


class _Phases:
    """The arguments of the sines and cosines in a density, and the variables that they read."""

    def __init__(self, audited: Audited) -> None:
        terms = [term for group in audited.findings.terms.values() for term in group]
        angles = [
            variable.owner.inputs[0]
            for variable in ancestors(terms)
            if variable.owner
            and isinstance(getattr(variable.owner.op, "scalar_op", None), Sin | Cos)
        ]
        read, inputs = set(ancestors(angles)), audited.space.inputs
        self._names = [
            n for n in audited.layout.shapes if inputs[n] in read and n not in audited.pinned
        ]
        self._angles = audited.space.function([a.ravel() for a in angles]) if self._names else None

    def periods(self, audited: Audited, values: dict[str, Any]) -> Iterator[tuple[str, int, float]]:
        """The elements in which the angles are linear, with the period of the slowest."""
        for name in self._names:
            if values[name].size != len(audited.columns([name])):
                continue
            for index in range(min(values[name].size, _MOST_PHASES)):
                assert self._angles is not None
                steps = [
                    audited.unconstrain(_shifted(values, name, index, s)) for s in (-1e-5, 0, 1e-5)
                ]
                angles = np.hstack(self._angles(audited.in_space(np.vstack(steps))))
                before, after = np.abs(np.diff(angles, axis=0)) / 1e-5
                if (rates := after[after > 1e-4]).size and np.allclose(before, after, 1e-7, 1e-4):
                    yield name, index, 2 * np.pi / rates.min()


def _has_rival(probe: Probe, starts: Array, free: Indices) -> bool:
    """Whether a climb in the `free` coordinates from some start ends on a mode that matters."""
    target, scale = probe.target, thinned(probe.draws, 200).std(axis=0) + 1e-12
    home, height = _climbed(probe, probe.points[0], free, scale)
    for start in starts:
        rival, level = _climbed(probe, start, free, scale)
        if not level > height - _NEGLIGIBLE_DROP:
            continue
        way = home + np.linspace(0, 1, 9)[1:-1, None] * (rival - home)
        if (target.log_density(way) > min(level, height) - LEAST_BARRIER).all():
            continue
        is_beyond = (probe.draws - (home + rival) / 2) @ ((rival - home) / scale**2) > 0
        if np.count_nonzero(np.diff(is_beyond)) < _CROSSINGS:
            return True
    return False


def _climbed(probe: Probe, start: Array, free: Indices, scale: Array) -> tuple[Array, float]:
    point = start.copy()
    if not len(free):
        return point, float(probe.target.log_density(point[None])[0])

    def fall(steps: Array) -> tuple[float, Array]:
        point[free] = start[free] + steps * scale[free]
        value, gradient = probe.target.value_and_gradient(point[None])
        slope = np.nan_to_num(gradient[0, free] * scale[free])
        return (-value[0], -slope) if np.isfinite(value[0]) else (1e100, 0 * slope)

    options = {"maxfun": _MOST_STEPS, "gtol": 0.1}
    found = minimize(fall, np.zeros(len(free)), jac=True, method="L-BFGS-B", options=options)
    point[free] = start[free] + found.x * scale[free]
    return point, -float(found.fun)
