"""Common mistakes in a user's function of the draws. Any other error is left as it was raised."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import xarray as xr

from pmdecide.errors import LossError
from pmdecide.wording import listed


@contextmanager
def explained(noun: str, draws: xr.Dataset, where: Callable[[], str] = str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise LossError(
            f"The {noun} looked up a name or label that does not exist{where()}: {error}. The "
            f"draws hold {listed(draws, 12)}. Correct the name, or add the variable with predict=."
        ) from error
    except ValueError as error:
        if not str(error).startswith("The truth value of an array"):
            raise
        raise LossError(
            f"The {noun} used an array as one condition{where()}. It is given all draws at once, "
            "so use xr.where in place of if, np.maximum in place of max, and & or | in place of "
            "and, or and -1 < x < 1."
        ) from error
