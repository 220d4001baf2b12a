"""Loops and compound scalar operations are interpreted, and agree with PyTensor's own Python."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from pmdecide.model.graph.function import BatchedFunction

DATA = np.random.default_rng(0).normal(size=6)


def looped(step, **options):
    return pytensor.scan(step, return_updates=False, **options)


def two_lags(x):
    start = {"initial": x[:2], "taps": [-2, -1]}
    path, squares = looped(
        lambda e, a, b: (pt.tanh(x[2] * a + b * e), (a - e) ** 2),
        sequences=[DATA],
        outputs_info=[start, None],
    )
    return (path * DATA).sum() + squares.sum()


def vector_state(x):
    def step(which, state):
        return pt.special.softmax(pt.outer(x, x) @ state) * x[which]

    return looped(step, sequences=[np.array([0, 2, 1, 1])], outputs_info=[x])[-1].sum()


GRAPHS = {
    "small powers": lambda x: (x**3 + x**-5).sum(),
    "gamma CDF": lambda x: pt.log(pt.gammaincc(3 * x[0], x[1] * np.array([0.1, 2, 30]))).sum(),
    "beta CDF": lambda x: pt.betainc(x[0], 3 * x[1], np.array([0.1, 0.5, 0.9])).sum(),
    "two lags": two_lags,
    "vector state": vector_state,
}


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.usefixtures("interpreter_only")
def test_value_and_gradient_need_no_compiler(name):
    x = pt.tensor(shape=(3,))
    points = np.random.default_rng(0).uniform(0.5, 2, (5, 3))
    value = GRAPHS[name](x)
    found, gradient = BatchedFunction([x], [value, pt.grad(value, x)], [points[0]])(points)
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        slow = pytensor.function([x], value)
    np.testing.assert_allclose(found, [slow(point) for point in points], rtol=1e-9)
    step = np.array([1e-6, -2e-6, 3e-6])
    change = [(slow(point + step) - slow(point - step)) / 2 for point in points]
    np.testing.assert_allclose(gradient @ step, change, rtol=1e-4)


def test_a_loop_whose_shapes_change_is_left_to_pytensor():
    x, points = pt.tensor(shape=(3,)), DATA.reshape(2, 3)
    means = looped(lambda t: x[:t].mean(), sequences=[np.arange(1, 4)])
    (found,) = BatchedFunction([x], [means], [points[0]])(points)
    np.testing.assert_allclose(found, points.cumsum(axis=1) / [1, 2, 3])


def test_a_singular_matrix_spoils_only_its_own_point():
    x = pt.tensor(shape=(2, 2))
    matrices = np.stack([2 * np.eye(2), np.ones((2, 2))])
    (inverses,) = BatchedFunction([x], [pt.linalg.inv(x)], [np.eye(2)])(matrices)
    np.testing.assert_allclose(inverses, [np.eye(2) / 2, np.full((2, 2), np.nan)])
