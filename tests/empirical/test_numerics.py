"""The sparse linear algebra and the search for groups, against dense twins."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

from pmdecide.empirical.marginal.apart import Apart, owners_of_elements
from pmdecide.empirical.marginal.laplace import Laplace
from pmdecide.empirical.marginal.moved import Moved
from pmdecide.empirical.marginal.nodes import Rule
from pmdecide.inference.colouring import find_pattern
from pmdecide.inference.laplace import Given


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


@pytest.mark.parametrize("seed", range(6))
def test_laplace_on_groups_with_a_border_is_the_dense_answer(seed):
    rng = np.random.default_rng(seed)
    precision, labels = scattered(rng, rng.integers(1, 2 + seed, 25), border=seed % 3)
    joint, size = normal_joint(precision, (labels < 0).astype(int)), len(labels)
    groups = find_pattern(Given(joint, np.empty(0)), joint.start, np.ones(size))
    inside = labels >= 0
    assert groups.border.tolist() == np.flatnonzero(~inside).tolist()
    assert len(groups.members) == connected_components(precision[inside][:, inside] != 0)[0]

    fit = Laplace(joint, groups).fit(np.zeros(1))
    assert fit.value == pytest.approx(-np.linalg.slogdet(precision / (2 * np.pi))[1] / 2, abs=1e-7)
    root = fit.gaussian.spread(np.eye(size))
    np.testing.assert_allclose(root @ root.T, np.linalg.inv(precision), atol=1e-8)
    np.testing.assert_allclose(fit.gaussian.pulled(np.eye(size)), root.T, atol=1e-10)
    state = root + 1
    fit.gaussian.inverse(state)
    np.testing.assert_allclose(state, np.eye(size), atol=1e-7)


def test_finding_groups_takes_no_more_evaluations_when_there_are_more():
    counts = []
    for groups in (20, 600):
        precision, labels = scattered(np.random.default_rng(0), [2] * groups, 0)
        joint = normal_joint(precision, np.zeros(len(labels), int))
        assert (
            len(find_pattern(Given(joint, np.empty(0)), joint.start, np.ones(len(labels))).members)
            == groups
        )
        counts.append(sum(joint.calls))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("width", [1, 2, 3])
def test_rules_integrate_a_shifted_normal(width):
    rule = Rule.at_level(2, width)
    heights = -((rule.nodes - 0.4) ** 2).sum(axis=1) / 2 - width * np.log(2 * np.pi) / 2
    assert np.exp(heights + rule.log_weights).sum() == pytest.approx(1, abs=1e-6)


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


@pytest.mark.parametrize(("widest", "border"), [(1, 0), (4, 0), (3, 3)])
def test_gradients_through_the_mode_are_those_of_the_values(widest, border):
    rng, hyper = np.random.default_rng(widest), np.array([0.3, 0.8, -0.1])
    labels = scattered(rng, rng.integers(1, widest + 1, 12), border)[1]
    reads = (np.repeat(np.arange(12), 3)[:, None] == labels) | (labels < 0)
    joint = counts_joint(0.7 * rng.normal(size=reads.shape) * reads, (labels < 0).astype(int))
    groups = find_pattern(Given(joint, hyper), joint.start, np.ones(len(labels)))
    assert len(groups.border) == border
    probe = hyper, joint.start, np.ones(len(labels))
    apart = None if border else Apart(joint, groups, owners_of_elements(joint, groups, *probe))
    laplace = Laplace(joint, groups, apart, converged=1e-18)
    moved = Moved(joint, laplace, hyper + 0.05, laplace.draw(hyper + 0.05, 31, rng))
    for surface in (laplace, moved):
        rises = [surface.value(hyper + m) - surface.value(hyper - m) for m in 1e-3 * np.eye(3)]
        np.testing.assert_allclose(surface.gradient(hyper), np.array(rises) / 2e-3, atol=2e-3)
    moved.difference = 1e-3
    by_gradients = moved.scores(0.1 * np.eye(3))
    joint.slope_cost = np.inf
    np.testing.assert_allclose(by_gradients, moved.scores(0.1 * np.eye(3)), atol=1e-3)


@pytest.mark.parametrize(("shape", "most"), [((600,), 55), ((20, 20), 150)])
def test_a_series_or_a_lattice_is_cut_into_groups(shape, most):
    cells = np.random.default_rng(0).permutation(np.indices(shape).reshape(len(shape), -1).T)
    distance = np.abs(cells[:, None] - cells).sum(axis=2)
    precision = 4.5 * (distance == 0) - (distance == 1)
    joint = normal_joint(precision, np.zeros(len(cells), int))
    groups = find_pattern(Given(joint, np.empty(0)), joint.start, np.ones(len(cells)))
    assert groups.colours < most
    value = Laplace(joint, groups).value(np.zeros(1))
    assert value == pytest.approx(-np.linalg.slogdet(precision / (2 * np.pi))[1] / 2, abs=1e-7)
