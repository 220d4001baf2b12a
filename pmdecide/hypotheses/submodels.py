"""Choose the way through the sub-models: all in one switched model, or each on its own."""

from concurrent.futures import Executor

import numpy as np

from pmdecide.errors import ConvergenceError, ModelError
from pmdecide.hypotheses.one_by_one import one_by_one
from pmdecide.hypotheses.selection import Averaged, Selection
from pmdecide.model.masking import Masked
from pmdecide.numerics.target import Advance

# Up to the first, sub-models are fitted one by one by choice. Up to the second, if need be.
FEW_SUBMODELS, MAX_ONE_BY_ONE = 8, 256
# Listing all sub-models is affordable while their number times the model's size is below this.
AFFORDABLE = 4_000_000


def averaged(
    selection: Selection,
    method: str,
    max_submodels: int,
    rng: np.random.Generator,
    advance: Advance,
    executor: Executor | None,
) -> Averaged:
    """By the cheapest route that is sound."""
    full, count = selection.full, 2**selection.elements.count
    masked = Masked(full, selection.elements.spikes, selection.settings.backend)
    usable = None if masked.obstacle else masked
    if count <= min(FEW_SUBMODELS, max_submodels) and method != "search":
        return one_by_one(selection, usable, rng, advance, executor)
    most = min(MAX_ONE_BY_ONE, max_submodels)
    remedy = (
        f"Each sub-model then needs a fit of its own, and there are more than {most}. Name fewer "
        "elements, or reparameterise the model: non-centre its scales, and centre its predictors."
    )
    if masked.obstacle and count > most:
        raise ModelError(f"The sub-models can't share one density, as {masked.obstacle}. {remedy}")
    if not masked.obstacle:
        is_cheap = count <= min(
            max_submodels, AFFORDABLE // (full.observed.count + full.layout.size)
        )
        enumerate_all = method == "enumerate" or (method == "auto" and is_cheap)
        try:
            return selection.switched(masked, enumerate_all, rng, advance, executor)
        except ConvergenceError as error:
            if count > most:
                raise ConvergenceError(f"{error} {remedy}") from None
    return one_by_one(selection, usable, rng, advance, executor)
