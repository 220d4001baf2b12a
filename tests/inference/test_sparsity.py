import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from pmdecide.inference.sparsity import find_sparsity


def probed(reads, most):
    """The pattern that is found, and the trials that it took."""
    trials = []

    def responds(moved):
        trials.append(len(moved))
        return (reads.astype(int) @ moved.T).T > 0

    return find_sparsity(responds, reads.shape[1], most), sum(trials)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(
    inputs=st.sampled_from([1, 30, 700, 2000]),
    typical=st.sampled_from([0, 2, 12]),
    hubs=st.integers(0, 2),
    seed=st.integers(0, 99),
)
def test_every_input_that_is_read_is_found_and_hardly_any_other(inputs, typical, hubs, seed):
    reads = np.random.default_rng(seed).random((150, inputs)) < typical / inputs
    reads[:hubs] = True
    found, _ = probed(sparse.csr_array(reads), 20)
    np.testing.assert_array_equal(found.is_dense, reads.sum(axis=1) > 20)
    ours, exact = found.reads.toarray()[~found.is_dense], reads[~found.is_dense]
    assert ours[exact].all()
    assert (ours & ~exact).sum() <= 2


@pytest.mark.parametrize("lag", [1, 101, 101 * 3])
def test_the_trials_grow_as_the_root_of_the_inputs(lag):
    size = 10_000
    reads = sparse.diags_array([1, 1, 1], offsets=[-lag, 0, lag], shape=(size, size), dtype=bool)
    found, trials = probed(reads.tocsr(), 20)
    assert not (found.reads != reads).nnz
    assert trials <= 6 * size**0.5
