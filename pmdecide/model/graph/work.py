"""What a step costs for one point, in elements that a plain NumPy pass could have covered."""

from collections.abc import Sequence
from typing import Any

from pmdecide.model.graph.elementwise import scalar_name
from pmdecide.model.graph.kernels import Kernel, PointByPoint

# An operation that runs point by point: PyTensor's own, and an ODE solver or a long loop.
_CALL_WORK = 20_000
BLACK_BOX_WORK = 500_000
_BLAS_GAIN = 8
_PASSES = {
    "Switch": 3,
    **dict.fromkeys(["Exp", "Log", "Sigmoid"], 7),
    **dict.fromkeys(["Log1p", "Pow", "Erf", "Erfc", "Erfcx"], 12),
    **dict.fromkeys(["Softplus", "GammaLn", "Psi"], 22),
}


def work_of_step(op: Any, kernel: Kernel, arrays: Sequence[Any]) -> int:
    """`arrays` are the inputs and then the results."""
    elements = max(getattr(array, "size", 1) for array in arrays)
    if scalar_name(op) == "Dot":
        return max(elements // _BLAS_GAIN, arrays[-1].size)
    if not isinstance(kernel, PointByPoint):
        return elements * _PASSES.get(scalar_name(op), 1)
    is_builtin = type(op).__module__.startswith("pytensor.tensor")
    return elements + (_CALL_WORK if is_builtin else BLACK_BOX_WORK)
