"""Try a loss on a few actions, for the faults that would otherwise give a wrong number."""

from dataclasses import replace

import numpy as np
import xarray as xr

from pmdecide.decisions.calling import Caller, same_numbers
from pmdecide.decisions.labels import Layout
from pmdecide.decisions.spaces import Box
from pmdecide.errors import LossError


def check_loss(caller: Caller, draws: xr.Dataset, probes: np.ndarray, batched: bool) -> Caller:
    """The caller, told whether it may pass many actions at once."""
    caller = caller.probed(draws, probes)
    if isinstance(caller.space, Box) and caller.units.size > 1 and len(probes) > 1:
        _refuse_coupled_units(caller, caller.space, draws, probes)
    return caller if batched else replace(caller, batched=False)


def unit_of(box: Box, units: Layout) -> np.ndarray:
    """The unit to which each component of the action belongs."""
    return box.layout.flat(units.array(np.arange(units.size)), "per=")


def _refuse_coupled_units(caller: Caller, box: Box, draws: xr.Dataset, probes: np.ndarray) -> None:
    """Move the actions of some units, by each bit of their positions. The rest must not notice."""
    units, before = unit_of(box, caller.units), caller(draws, probes[:1])
    numbers = np.arange(caller.units.size)
    for bit in range(min(int(numbers[-1]).bit_length(), 3)):
        for side in (0, 1):
            still = (numbers >> bit) % 2 == side
            after = caller(draws, np.where(still[units], probes[0], probes[1])[None])
            if not same_numbers(before[:, still], after[:, still]):
                dims = ", ".join(caller.units.dims)
                raise LossError(
                    f"The {caller.noun} of one {dims} depends on the action of another, so they "
                    f"cannot be decided one by one. Sum the {caller.noun} over {dims!r} and drop "
                    "per=, keeping the labels in the action's coords."
                )
