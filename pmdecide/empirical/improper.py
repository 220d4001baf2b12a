"""Whether variables with an improper prior, such as REML's fixed effects, can be integrated out."""

import numpy as np

from pmdecide import wording
from pmdecide.empirical.approximations import ROUNDING
from pmdecide.empirical.hyperparameters import Hyperparameters
from pmdecide.empirical.likelihood import TOLERANCE
from pmdecide.errors import ModelError
from pmdecide.inference.laplace import Given
from pmdecide.streams import fixed_stream
from pmdecide.target import Array, affordable

# A larger variable with a flat prior holds groups' own effects, and not a regression's.
MAX_FIXED_EFFECTS = 200
# The check of so many takes a gradient for each, and a decomposition of about a second.
MOST_CHECKED = 1200
# Moves of such effects: one too small to saturate a link, and one that any data would feel.
NUDGE, FAR = 0.01, 1e4


def check_proper(hyperparameters: Hyperparameters, hyper: Array, latent: Array) -> None:
    """Under a flat prior, a direction in which the density never changes has no finite integral."""
    joint, improper = hyperparameters.joint, hyperparameters.audited.findings.improper
    owners = np.array(joint.names)[joint.blocks]
    columns = np.flatnonzero(np.isin(owners, improper))
    if not 0 < len(columns) <= affordable(Given(joint, hyper), MAX_FIXED_EFFECTS, MOST_CHECKED):
        return
    points = np.tile(latent[0], (len(columns) + 2, 1))
    nudges = fixed_stream().normal(0, NUDGE, (len(points), len(columns)))
    points[:2, columns] += nudges[:2]
    # Effects on a response in the billions are in billions too, as their slight slopes show.
    slopes = np.abs(joint.value_and_gradient(hyper, points[:2])[1][:, columns]).max(axis=0)
    units = 1 / np.where((slopes > 0) & (slopes < 1), slopes, 1)
    points[:, columns] = latent[0, columns] + nudges * units
    values, gradients = joint.value_and_gradient(hyper, points)
    if not np.isfinite(gradients := gradients[:, columns]).all():
        return
    sizes = np.linalg.norm(gradients, axis=0)
    sizes[sizes == 0] = 1
    weakest = np.linalg.svd(gradients / sizes)[2][-1]
    # Gradients only point it out, since they also line up where a link saturates.
    move = np.zeros(len(owners))
    move[columns] = weakest / sizes / np.abs(weakest / sizes / units).max()
    changes = joint.log_density(hyper, points[0] + np.outer([-FAR, FAR], move)) - values[0]
    if np.abs(changes).max() + ROUNDING * abs(values[0]) < TOLERANCE:
        names = wording.listed(dict.fromkeys(owners[columns][np.abs(weakest) > NUDGE].tolist()))
        raise ModelError(
            f"The prior of {names} is improper, and the data do not identify all of it, so it "
            "can't be integrated out. Collinear predictors do that. Drop one, or give it a proper "
            "prior."
        )
