"""Common mistakes in a user's function of the draws. Any other error is left as it was raised."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import xarray as xr

from pmdecide.arguments import check_function
from pmdecide.errors import InputError, LossError
from pmdecide.wording import listed


def check_arguments(function: Any, what: str, /, *given: str, **keywords: Any) -> None:
    """Refuse a function that can't be called with the `given` arguments and the keywords."""
    check_function(f"The {what}", function)
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):  # Not all callables have one.
        return
    try:
        signature.bind(*given, **keywords)
    except TypeError as error:
        raise InputError(
            f"The {what} is called with ({', '.join([*given, *keywords])}), but it takes "
            f"({', '.join(signature.parameters)}): {error}. Make it take those arguments, and "
            "give any others a default value."
        ) from None


@contextmanager
def explained(noun: str, draws: xr.Dataset, where: Callable[[], str] = str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise LossError(
            f"The {noun} looked up a name or label that does not exist{where()}: {error}. The "
            f"draws hold {listed(draws, 12)}. Correct the name, or add the variable with predict=."
        ) from error
    except AttributeError as error:
        if not isinstance(error.obj, xr.Dataset | xr.DataArray):
            raise
        holds = f"The draws hold {listed(draws, 12)}"
        if isinstance(error.obj, xr.DataArray):
            holds = f"It was asked of a DataArray with the dimensions {error.obj.dims}"
        raise LossError(
            f"The {noun} looked up a name or label that does not exist{where()}: {error.name!r}. "
            f"{holds}. Correct the name, or add the variable with predict=."
        ) from error
    except ValueError as error:
        if re.search("conflicting (dimension )?sizes|could not be broadcast together", str(error)):
            raise LossError(
                f"The {noun} combines arrays whose sizes do not match{where()}: {error}. The draws "
                f"have the sizes {dict(draws.sizes)}. A sample from elsewhere needs one value for "
                "each chain and draw, or can be passed as a list in parameters=."
            ) from error
        if not str(error).startswith("The truth value of an array"):
            raise
        raise LossError(
            f"The {noun} used an array as one condition{where()}. It is given all draws at once, "
            "so use xr.where in place of if, np.maximum in place of max, and & or | in place of "
            "and, or and -1 < x < 1."
        ) from error
