"""Choose how to integrate: exactly where the model's structure allows, else with a guide."""

from dataclasses import dataclass

import numpy as np

from pmdecide.empirical.marginal.apart import Apart, owners_of_elements
from pmdecide.empirical.marginal.joint import Joint
from pmdecide.empirical.marginal.laplace import Laplace
from pmdecide.empirical.marginal.nodes import Rule
from pmdecide.empirical.marginal.peak import Point
from pmdecide.empirical.marginal.quadrature import Quadrature
from pmdecide.empirical.marginal.surface import Direct, Integrated
from pmdecide.inference.block_arrow import BlockArrow
from pmdecide.inference.colouring import find_pattern
from pmdecide.inference.laplace import Given
from pmdecide.numerics.target import Array
from pmdecide.streams import fixed_stream

MAX_WIDTH = 3
# Newton's method is exact for a normal, from any point near enough that rounding does no harm.
ONE_STEP = 1e3
# In nats and in standard errors: for the search and the profiles, and for the estimate.
ROUGH, FINE = 0.02, 0.002
# A rule that is fine and wide enough to see a second mode, which is cheap in one dimension.
THOROUGH_LEVEL = 6


@dataclass(frozen=True)
class Method:
    """`rough` is for searching. If there is no `exact` surface, it can only guide Monte Carlo.

    `finer` is a still more accurate surface, by which to measure the error of `exact`.
    """

    name: str
    rough: Integrated
    exact: Integrated | None = None
    finer: Integrated | None = None
    laplace: Laplace | None = None
    level: int = 0

    def same_as(self, other: "Method") -> bool:
        if self.laplace and other.laplace and not self.laplace.groups.same_as(other.laplace.groups):
            return False
        return self.name == other.name and self.level >= other.level


def choose(joint: Joint, hyper: Array, basis: Array | None, last: Method | None) -> Method | None:
    """The best method at this point, or None if there is no mode to work from.

    Without a `basis` the point is only a start, and no rule is tested for accuracy there.
    """
    if not len(joint.start):
        return Method("direct", Direct(joint), Direct(joint))
    near = last.laplace.gaussian(hyper) if last and last.laplace else None
    jitter = fixed_stream().uniform(0.2, 0.4, (2, len(joint.start)))
    point, step = jitter * near.conditional_scale if near else jitter
    point = point + (near.mean if near else joint.start)
    if (groups := find_pattern(Given(joint, hyper), point, step)) is None:
        return None
    owners = None if len(groups.border) else owners_of_elements(joint, groups, hyper, point, step)
    if owners is None and groups.size <= MAX_WIDTH:
        groups = BlockArrow(groups.size, np.arange(groups.size)[None], np.empty(0, np.intp))
        owners = owners_of_elements(joint, groups, hyper, point, step)
    apart = None if owners is None else Apart(joint, groups, owners)
    laplace, width = Laplace(joint, groups, apart), groups.members.shape[1]
    laplace.last = near if near and near.pattern.same_as(groups) else None
    if laplace.fit(hyper).gaussian is None:
        return None
    if laplace.is_exact(hyper):
        laplace = laplace.loosened(ONE_STEP)
        exact = laplace if apart is None else Quadrature(laplace, apart, Rule.for_normal(width))
        return Method("normal", exact, exact, laplace=laplace)
    if apart is None or width > MAX_WIDTH:
        return Method("laplace", laplace, laplace=laplace)
    levels = range(2 if width == 1 else 0, 12)
    rules = [rule for level in levels if (rule := Rule.at_level(level, width))]
    ladder = [Quadrature(laplace, apart, rule) for rule in rules]
    if basis is None:
        return Method("quadrature", ladder[0], ladder[0], laplace=laplace)
    return _calibrated(
        ladder, Point(hyper, 0.0, basis), THOROUGH_LEVEL - levels[0] if width == 1 else 0
    )


def _calibrated(ladder: list[Quadrature], point: Point, thorough: int) -> Method:
    """The coarsest rules that agree with finer ones."""
    measured: dict[int, Array] = {}

    def error(level: int) -> float:
        others = {level + 1, max(level + 1, thorough)}
        for k in {level, *others} - set(measured):
            slope = ladder[k].slope(point.hyper, point.basis)
            measured[k] = np.append(slope, ladder[k].value(point.hyper))
        return max(np.abs(measured[level] - measured[k]).max() for k in others)

    levels, laplace = range(len(ladder) - 1), ladder[0].laplace
    rough = next((level for level in levels if error(level) < ROUGH), None)
    if rough is None:
        return Method("laplace", laplace, laplace=laplace)
    # The trapezoid rule converges so fast that the last rule is far better than its neighbour.
    fine = next((level for level in levels[rough:] if error(level) < FINE), levels[-1] + 1)
    finer = ladder[fine + 1 if fine in levels else fine - 1]
    return Method("quadrature", ladder[rough], ladder[fine], finer, laplace, rough)
