"""Laplace's approximation and the search for its sparse pattern, against dense twins."""

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

from pmdecide.inference.colouring import find_pattern
from pmdecide.inference.laplace import Given, Laplace
from tests.models.block_arrows import counts_in_groups, normal_joint, scattered


def pattern_of(joint, hyper=None):
    return find_pattern(Given(joint, hyper), joint.start, np.ones(len(joint.start)))


@pytest.mark.parametrize("seed", range(6))
def test_laplace_on_groups_with_a_border_is_the_dense_answer(seed):
    rng = np.random.default_rng(seed)
    precision, labels = scattered(rng, rng.integers(1, 2 + seed, 25), border=seed % 3)
    joint, size = normal_joint(precision, (labels < 0).astype(int)), len(labels)
    pattern, inside = pattern_of(joint), labels >= 0
    assert pattern.border.tolist() == np.flatnonzero(~inside).tolist()
    assert len(pattern.members) == connected_components(precision[inside][:, inside] != 0)[0]

    fit = Laplace(joint, pattern).at(np.zeros(1))
    assert fit.value == pytest.approx(-np.linalg.slogdet(precision / (2 * np.pi))[1] / 2, abs=1e-7)
    root = fit.gaussian.factor.spread(np.eye(size))
    np.testing.assert_allclose(root @ root.T, np.linalg.inv(precision), atol=1e-8)
    np.testing.assert_allclose(fit.gaussian.factor.pulled(np.eye(size)), root.T, atol=1e-10)
    state = root + 1
    fit.gaussian.inverse(state)
    np.testing.assert_allclose(state, np.eye(size), atol=1e-7)


def test_finding_groups_takes_no_more_evaluations_when_there_are_more():
    counts = []
    for groups in (20, 600):
        precision, labels = scattered(np.random.default_rng(0), [2] * groups, 0)
        joint = normal_joint(precision, np.zeros(len(labels), int))
        assert len(pattern_of(joint).members) == groups
        counts.append(sum(joint.calls))
    assert counts[0] == counts[1]


@pytest.mark.parametrize(("shape", "most"), [((600,), 55), ((20, 20), 150)])
def test_a_series_or_a_lattice_is_cut_into_groups(shape, most):
    cells = np.random.default_rng(0).permutation(np.indices(shape).reshape(len(shape), -1).T)
    distance = np.abs(cells[:, None] - cells).sum(axis=2)
    precision = 4.5 * (distance == 0) - (distance == 1)
    joint = normal_joint(precision, np.zeros(len(cells), int))
    pattern = pattern_of(joint)
    assert pattern.colours < most
    value = Laplace(joint, pattern).at(np.zeros(1)).value
    assert value == pytest.approx(-np.linalg.slogdet(precision / (2 * np.pi))[1] / 2, abs=1e-7)


@pytest.mark.parametrize("distance", [0.1, 3.0])
def test_a_warm_start_does_not_change_the_fit(distance):
    joint, hyper = counts_in_groups(np.random.default_rng(0), 3, 2), np.array([0.3, 0.8, -0.1])
    laplace = Laplace(joint, pattern_of(joint, hyper))
    cold, warm = laplace.at(hyper), laplace.at(hyper, laplace.at(hyper + distance).gaussian)
    assert warm.value == pytest.approx(cold.value, abs=1e-4)
    np.testing.assert_allclose(warm.gaussian.mean, cold.gaussian.mean, atol=1e-8)
    assert laplace.at(hyper).value == cold.value


def test_a_warm_start_at_which_the_density_overflows_is_set_aside():
    joint, hyper = counts_in_groups(np.random.default_rng(0), 1, 0), np.array([0.3, 0.8, -0.1])
    laplace = Laplace(joint, pattern_of(joint, hyper))
    cold = laplace.at(hyper)
    warm = laplace.at(hyper, cold.gaussian.about(cold.gaussian.mean + 1e4))
    assert warm.value == pytest.approx(cold.value, abs=1e-4)


@pytest.mark.parametrize(("widest", "border"), [(1, 0), (3, 3)])
def test_the_pull_back_is_the_gradient_of_points_that_move_with_the_fit(widest, border):
    rng, hyper = np.random.default_rng(widest), np.array([0.3, 0.8, -0.1])
    joint = counts_in_groups(rng, widest, border)
    laplace = Laplace(joint, pattern_of(joint, hyper), tolerance=1e-18)
    normals, gradients = rng.normal(size=(2, 5, len(joint.start))) / 2

    def total(hyper):
        gaussian = laplace.at(hyper).gaussian
        return (gradients * gaussian.points(normals)).sum() + gaussian.log_volume

    rises = np.array([total(hyper + m) - total(hyper - m) for m in 1e-3 * np.eye(3)])
    found = laplace.pull_back(hyper, laplace.at(hyper).gaussian, normals, gradients)
    np.testing.assert_allclose(found, rises / 2e-3, atol=2e-3)
