"""A Bambi model built again on the rows of a planned study, with the priors that it has now."""

from copy import deepcopy
from typing import Any

import bambi
import numpy as np
import pandas as pd

from pmdecide.errors import InputError
from pmdecide.model.bambi.draws import regressions, response_term, with_stored_intercepts
from pmdecide.model.resolve import built_alone


def on_other_rows(model: Any, data: Any) -> Any:
    """The PyMC model for these rows, or its own if there are none. They need no response."""
    if data is None:
        return with_stored_intercepts(model)
    frame, old = pd.DataFrame(data).copy(), model.data
    for name in response_term(model).term.var_names & (set(old) - set(frame)):
        frame[name] = np.resize(old[name].dropna().unique(), len(frame))
    for name in set(frame).intersection(old.select_dtypes("category")):
        is_known = frame[name].isin(old[name].cat.categories).all()
        levels = frame[name].astype(old[name].dtype if is_known else "category")
        frame[name] = levels.cat.remove_unused_categories()
    constants = {n: built.component for n, built in model.backend.constant_components.items()}
    priors = {name: part.prior for name, part in constants.items()}
    for name, part in regressions(model).items():
        priors[name] = {
            key: t.prior for key, t in part.terms.items() if key not in part.offset_terms
        }
    priors |= priors.pop(model.family.likelihood.parent)
    try:
        rebuilt = bambi.Model(
            model.formula,
            frame,
            family=deepcopy(model.family),
            priors=priors,
            potentials=model.potentials,
            auto_scale=False,
            noncentered=model.noncentered,
            center_predictors=model.center_predictors,
        )
        built_alone(rebuilt)
    except (KeyError, NameError, ValueError) as error:
        raise InputError(
            f"Bambi can't build the model on the experiment's data ({error}). Give every column "
            "that the formula reads, or pass as model= a function that builds it for a size."
        ) from error
    return with_stored_intercepts(rebuilt)
