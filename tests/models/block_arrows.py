"""Densities of latent values in groups with a border, as NumPy functions with exact gradients."""

from types import SimpleNamespace

import numpy as np


def normal_joint(precision, blocks):
    def value_and_gradient(hyper, points):
        calls.append(len(points))
        gradient = -(points - 1) @ precision
        return ((points - 1) * gradient).sum(axis=1) / 2, gradient

    calls = []
    return SimpleNamespace(
        start=np.zeros(len(blocks)),
        blocks=blocks,
        value_and_gradient=value_and_gradient,
        calls=calls,
        log_density=lambda hyper, points: value_and_gradient(hyper, points)[0],
    )


def scattered(rng, sizes, border):
    """Groups of these sizes in shuffled order, and a border that touches them all."""
    labels = np.r_[rng.permutation(np.repeat(np.arange(len(sizes)), sizes)), np.full(border, -1)]
    root = rng.normal(size=(len(labels),) * 2) * ((labels[:, None] == labels) | (labels < 0))
    return root.T @ root + np.eye(len(labels)), labels


def counts_joint(loadings, blocks):
    """Poisson counts whose log mean is h[0] + h[1] * loadings @ u, with u normal about h[2]."""
    y = np.random.default_rng(0).poisson(2, len(loadings))

    def elements(h, u):
        linear = h[0] + h[1] * u @ loadings.T
        return np.hstack([y * linear - np.exp(linear), -((u - h[2]) ** 2) / 2])

    def value_and_gradient(h, u):
        residuals = y - np.exp(h[0] + h[1] * u @ loadings.T)
        return elements(h, u).sum(axis=1), h[1] * residuals @ loadings - (u - h[2])

    def slopes(h, u, weights=1.0):
        rises = [elements(h + m, u) - elements(h - m, u) for m in 1e-30j * np.eye(3)]
        return (np.imag(rises) * weights).sum(axis=2).T / 2e-30

    return SimpleNamespace(
        start=np.zeros(len(blocks)),
        blocks=blocks,
        logarithmic=np.zeros(3, bool),
        slope_cost=1.0,
        value_and_gradient=value_and_gradient,
        log_density=lambda h, u: value_and_gradient(h, u)[0],
        slopes=slopes,
        elements=elements,
    )


def counts_in_groups(rng, widest, border):
    """Three counts in each of 12 groups of latent values."""
    labels = scattered(rng, rng.integers(1, widest + 1, 12), border)[1]
    reads = (np.repeat(np.arange(12), 3)[:, None] == labels) | (labels < 0)
    return counts_joint(0.7 * rng.normal(size=reads.shape) * reads, (labels < 0).astype(int))
