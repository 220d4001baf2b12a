"""A local guide that is learnt from draws, for latent values that are far from normal."""

import numpy as np

from pmdecide.empirical.marginal.guide import Guide
from pmdecide.empirical.marginal.joint import Joint
from pmdecide.inference.block_arrow import Gaussian
from pmdecide.inference.laplace import GaussianFit
from pmdecide.numerics.target import Array

DRAWS_PER_COORDINATE = 6


class Regressed(Guide):
    """Shifts and log scales that are linear in the hyperparameters. It has no value of its own.

    Their rates are those that leave the draws' scores the least variance, by least squares. In a
    funnel that moves the latent values exactly with their mean, as no normal approximation does.
    """

    def __init__(self, joint: Joint, anchor: Array, draws: Array) -> None:
        super().__init__(joint)
        self._anchor, self._mean, self._scale = anchor, draws.mean(axis=0), draws.std(axis=0)
        gradients = joint.value_and_gradient(anchor, draws)[1]
        features = np.hstack([gradients * self._scale, gradients * (draws - self._mean)])
        scores = joint.slopes(anchor, draws)
        usable = np.isfinite(np.hstack([features, scores])).all(axis=1)
        features = np.column_stack([features, np.ones(len(draws))])[usable]
        self._rates = -np.linalg.lstsq(features, scores[usable])[0][:-1]

    def _fit(self, hyper: Array) -> GaussianFit:
        shift, stretch = np.split(self._rates @ (hyper - self._anchor), 2)
        mean, scale = self._mean + self._scale * shift, self._scale * np.exp(stretch)
        return GaussianFit(0.0, Gaussian.independent(mean, scale))
