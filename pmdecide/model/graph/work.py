"""What a step costs for one point, in elements that a plain NumPy pass could have covered."""

from collections.abc import Sequence
from typing import Any

from pytensor.compile.ops import FromFunctionOp
from pytensor.scan.op import Scan

from pmdecide.model.graph.elementwise import is_library, scalar_name

# An operation that runs point by point: PyTensor's own, and an ODE solver or a long loop.
CALL_WORK, BLACK_BOX_WORK = 20_000, 500_000
# BLAS does a matrix product, which so counts as this many times quicker than a plain pass.
_BLAS_GAIN = 8
# A factorisation or a solve goes over a small matrix about this many times.
_FACTORISATIONS, _FACTORISATION_PASSES = ("Cholesky", "SolveTriangular", "CholeskySolve"), 12
_PASSES = {
    "Switch": 3,
    **dict.fromkeys(["Exp", "Log", "Sigmoid"], 7),
    **dict.fromkeys(["Log1p", "Pow", "Erf", "Erfc", "Erfcx"], 12),
    **dict.fromkeys(["Softplus", "GammaLn", "Psi"], 22),
}


def is_black_box(op: Any) -> bool:
    """Whether it runs code of the user's, or a solver's."""
    op = getattr(op, "core_op", op)
    return not is_library(op) or isinstance(op, FromFunctionOp) or ".ode." in type(op).__module__


def work_of_kernel(op: Any, arrays: Sequence[Any]) -> int:
    """In a batch. `arrays` are the inputs and then the results."""
    elements = max(getattr(array, "size", 1) for array in arrays)
    if scalar_name(op) == "Dot":
        return max(elements // _BLAS_GAIN, arrays[-1].size)
    if type(getattr(op, "core_op", op)).__name__ in _FACTORISATIONS:
        return elements * _FACTORISATION_PASSES
    return elements * _PASSES.get(scalar_name(op), 1)


def work_of_call(op: Any, arrays: Sequence[Any]) -> int:
    """By the operation's own implementation."""
    elements = max(getattr(array, "size", 1) for array in arrays)
    if isinstance(op, Scan) and hasattr(steps := arrays[0], "item"):
        return elements + CALL_WORK * steps.item() * len(op.fgraph.apply_nodes)
    return elements + (BLACK_BOX_WORK if is_black_box(op) else CALL_WORK)
