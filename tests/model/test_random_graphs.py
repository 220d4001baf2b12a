"""Random graphs of floats, whole numbers and booleans, against PyTensor's own function."""

import numpy as np
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytensor.tensor.signal import convolve1d
from scipy import sparse

from pmdecide.errors import ModelError
from pmdecide.model.graph.function import BatchedFunction

N = 5
RNG = np.random.default_rng(0)
MATRIX = RNG.normal(size=(N, N))
SPARSE = sparse.csr_matrix(MATRIX * (RNG.random((N, N)) < 0.4))


def data(values, dtype):
    return pytensor.shared(np.array(values, dtype))


LARGE, LARGER = data([9e5, 8e5, 1, 0, -7e5], "int32"), data([5e3, 6e3, 2, 1, 4e3], "int32")
FLAGS, OTHER_FLAGS = data([1, 1, 0, 0, 1], bool), data([1, 0, 1, 0, 1], bool)
SMALL, ORDER = data([100, 120, -3, 7, 0], "int8"), data([4, -1, 0, 0, -5], "int32")


def positive_definite(a):
    return pt.outer(a, a) + pt.eye(N)


def recursion(a, b):
    def step(x, last):
        return pt.tanh(last * b[0] + x)

    return pytensor.scan(step, [a], [b[1]], return_updates=False)


# Each makes a vector of N floats from two others, a count k from 0 to N, indices i and a mask m.
FIXED_SHAPES = {
    "sum": lambda a, b, k, i, m: a + b - k,
    "product": lambda a, b, k, i, m: pt.tanh(a) * b * k,
    "ratio": lambda a, b, k, i, m: a / (1 + b**2) + i / (k + 1),
    "large whole numbers": lambda a, b, k, i, m: a * LARGE * LARGER / 1e9,
    "small whole numbers": lambda a, b, k, i, m: (a + SMALL + SMALL[::-1]) / 100,
    "booleans": lambda a, b, k, i, m: a + FLAGS + OTHER_FLAGS + m,
    "logic": lambda a, b, k, i, m: a * ((m | FLAGS) & ~(i > k)) + (m ^ OTHER_FLAGS).sum(),
    "remainders": lambda a, b, k, i, m: a + i % 3 + i // 2 + abs(i) ** 2,
    "switch": lambda a, b, k, i, m: pt.switch(m, a, pt.softplus(b)),
    "clip": lambda a, b, k, i, m: pt.clip(a, b, 0.3),
    "complex": lambda a, b, k, i, m: abs(a + 1j * b) + pt.imag(pt.exp(1j * a)),
    "special": lambda a, b, k, i, m: pt.gammaln(1 + a**2) + pt.erf(b) + pt.log1mexp(-1 - a**2),
    "extremes": lambda a, b, k, i, m: pt.maximum(a, b.min()) + a.max() + i.max(),
    "stored index": lambda a, b, k, i, m: a[ORDER],
    "index": lambda a, b, k, i, m: a[i] + b[k - 1],
    "two indices": lambda a, b, k, i, m: pt.outer(a, b)[i, ORDER],
    "rows": lambda a, b, k, i, m: pt.outer(a, b)[i].mean(axis=1),
    "columns": lambda a, b, k, i, m: pt.outer(a, b)[:, i].mean(axis=0),
    "increment": lambda a, b, k, i, m: a[i].inc(b) + a[ORDER].inc(b),
    "overwrite": lambda a, b, k, i, m: a[k - 1].set(b[0])[1:3].set(k),
    "sort": lambda a, b, k, i, m: pt.sort(a) + b[pt.argmax(i)],
    "cumulative": lambda a, b, k, i, m: a.cumsum() + m.cumsum() + pt.cumprod(pt.tanh(b)),
    "convolve": lambda a, b, k, i, m: (
        convolve1d(a, b[:2])[1:] + convolve1d(pt.stack([a[:2], b[:2]]), a, mode="valid").sum()
    ),
    "softmax": lambda a, b, k, i, m: pt.special.softmax(a) + pt.special.log_softmax(b),
    "join": lambda a, b, k, i, m: pt.concatenate([a[:2], pt.stack([k, b[0]]), m[:1]]),
    "reshape": lambda a, b, k, i, m: pt.outer(a, b).T.reshape((-1,))[:: N - 1][:N],
    "dense": lambda a, b, k, i, m: MATRIX @ a / 3 + b @ MATRIX / 3,
    "sparse": lambda a, b, k, i, m: (
        pytensor.sparse.dot(SPARSE, a) + pytensor.sparse.dot(b[None], SPARSE)[0]
    ),
    "solve": lambda a, b, k, i, m: pt.linalg.solve_triangular(
        pt.linalg.cholesky(positive_definite(a)), b, lower=True
    ),
    "branch": lambda a, b, k, i, m: pytensor.ifelse(k > 2, a + 0 * b, b + 0 * a),
    "loop": lambda a, b, k, i, m: recursion(a, b),
}
CHANGING_SHAPES = {
    "repeat": lambda a, b, k, i, m: pt.concatenate([pt.repeat(a[0], k), pt.repeat(b[0], N - k)]),
    "ones": lambda a, b, k, i, m: a + pt.ones(k).sum() + pt.full((k, 2), b[0]).sum(),
    "range": lambda a, b, k, i, m: a + pt.sin(pt.arange(k) * b[0]).sum(),
    "slices": lambda a, b, k, i, m: pt.concatenate([a[k:], b[:k]]),
    "mask": lambda a, b, k, i, m: a + b[m].sum(),
    "length alone": lambda a, b, k, i, m: a + b[m].shape[0] + pt.unique(i).size,
    "unequal branches": lambda a, b, k, i, m: a + pytensor.ifelse(k > 2, b[i > 9], b[i < 9]).sum(),
    "guarded index": lambda a, b, k, i, m: a + pytensor.ifelse(k < N, b[k], b[0]),
}
OUT_OF_RANGE = {
    "past the end": lambda a, b, k, i, m: a + b[k],
    "too low": lambda a, b, k, i, m: a[i - 1],
}
OPERATIONS = FIXED_SHAPES | CHANGING_SHAPES | OUT_OF_RANGE


def inputs_and_values(count, seed):
    inputs = [
        *(pt.tensor(name, shape=(N,), dtype="float64") for name in "ab"),
        pt.lscalar("k"),
        pt.tensor("i", shape=(N,), dtype="int32"),
        pt.tensor("m", shape=(N,), dtype="bool"),
    ]
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, count, N))
    k, i = rng.integers(N + 1, size=count), rng.integers(-N, N, (count, N)).astype("int32")
    return inputs, [a, b, k, i, rng.random((count, N)) < 0.5]


def assert_agrees(steps, count, shared=(), seed=0):
    inputs, values = inputs_and_values(count, seed)
    values = [value[:1] if j in shared else value for j, value in enumerate(values)]
    made = inputs[:2]
    for name, other in steps:
        result = OPERATIONS[name](made[-1], made[-1 - other % len(made)], *inputs[2:])
        made.append(pt.specify_shape(result, N))
    outputs = [made[-1], made[-2].sum()]
    examples = [np.ones(N), np.ones(N), 2, np.arange(N), np.arange(N) < 2]
    ours = BatchedFunction(inputs, outputs, examples)
    # The graph exactly as it was written, with no rewrite.
    with pytensor.config.change_flags(cxx="", mode="FAST_COMPILE"):
        mode = pytensor.compile.Mode("vm", None)
        theirs = pytensor.function(inputs, outputs, mode, on_unused_input="ignore")
    try:
        expected = [theirs(*(x[row % len(x)] for x in values)) for row in range(count)]
    except IndexError:
        with pytest.raises(ModelError, match="IndexError"):
            ours(*values, count=count)
        return
    for found, column in zip(ours(*values, count=count), zip(*expected, strict=True), strict=True):
        np.testing.assert_allclose(found, column, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("name", FIXED_SHAPES)
@pytest.mark.usefixtures("interpreter_only")
def test_each_kernel_agrees(name):
    assert_agrees([(name, 1)], 40)


@pytest.mark.parametrize("name", CHANGING_SHAPES | OUT_OF_RANGE)
def test_a_shape_or_an_error_that_depends_on_a_value_is_left_to_pytensor(name):
    assert_agrees([(name, 1)], 40)


GRAPHS = (
    st.lists(st.tuples(st.sampled_from([*OPERATIONS]), st.integers(0, 4)), min_size=1, max_size=4),
    st.sampled_from([1, 2, 3, N, 17, 64, 333, 1000]),
    st.sets(st.integers(0, 4)),
    st.integers(0, 1000),
)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(*GRAPHS)
def test_any_composition_agrees(steps, count, shared, seed):
    assert_agrees(steps, count, shared, seed)


@pytest.mark.slow
@settings(derandomize=True, max_examples=600, deadline=None)
@given(*GRAPHS)
def test_many_compositions_agree(steps, count, shared, seed):
    assert_agrees(steps, count, shared, seed)
