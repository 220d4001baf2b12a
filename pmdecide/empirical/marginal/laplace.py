"""The marginal likelihood by Laplace's approximation."""

from dataclasses import replace
from typing import Self

from pmdecide.empirical.marginal.apart import Apart
from pmdecide.empirical.marginal.guide import Guide
from pmdecide.empirical.marginal.joint import Joint
from pmdecide.inference import laplace
from pmdecide.inference.block_arrow import BlockArrow
from pmdecide.inference.laplace import GaussianFit
from pmdecide.numerics.target import Array


class Laplace(Guide):
    """It has an `apart` if the groups are independent and the density shows the share of each."""

    def __init__(
        self, joint: Joint, groups: BlockArrow, apart: Apart | None = None, converged: float = 1e-10
    ) -> None:
        super().__init__(joint)
        self.groups, self.apart = groups, apart
        self.solver = laplace.Laplace(joint, groups, converged)

    def loosened(self, converged: float) -> Self:
        twin = self.fork()
        twin.solver = replace(self.solver, tolerance=max(converged, self.solver.tolerance))
        return twin

    def gradient(self, hyper: Array) -> Array | None:
        if self.joint.slope_cost > 4 * len(hyper) or not (gaussian := self.fit(hyper).gaussian):
            return None
        return self.solver.gradient(hyper, gaussian)

    def _fit(self, hyper: Array) -> GaussianFit:
        return self.solver.at(hyper, self.last)
