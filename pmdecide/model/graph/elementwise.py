"""NumPy forms of PyTensor's scalar operations."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from scipy import special


def _softplus(x: Any) -> Any:
    return np.maximum(x, 0.0) + np.log1p(np.exp(-np.abs(x)))


def _log1mexp(x: Any) -> Any:
    return np.where(x < np.log(0.5), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


# Those that name no ufunc, or name a slow one.
_BY_CLASS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: reduce(np.add, sorted(terms, key=np.size)),
    "Mul": lambda *factors: reduce(np.multiply, sorted(factors, key=np.size)),
    "Cast": np.asarray,
    "Identity": np.asarray,
    "Clip": np.clip,
    "Second": lambda like, value: np.broadcast_arrays(like, value)[1],
    "Reciprocal": lambda x: 1.0 / x,
    "Sigmoid": lambda x: 1.0 / (1.0 + np.exp(-x)),
    "Softplus": _softplus,
    "Log1mexp": _log1mexp,
    "TriGamma": lambda x: special.zeta(2.0, x),
}


def numpy_form(scalar_op: Any) -> Callable[..., Any] | None:
    """The function on arrays, or None if the operation exists for scalars only."""
    if (function := _BY_CLASS.get(type(scalar_op).__name__)) is not None:
        return function
    spec = getattr(scalar_op, "nfunc_spec", None)
    if spec is None:
        return None
    module, _, name = spec[0].rpartition(".")
    return getattr(special if module.endswith("special") else np, name, None)


def working_dtype(variable: Any) -> np.dtype[Any]:
    """Floats are doubles whatever the graph says: an evidence sums many rounding errors."""
    dtype = np.dtype(variable.type.dtype)
    return np.dtype(float) if dtype.kind == "f" else dtype
