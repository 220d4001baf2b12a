import numpy as np
import pytest

from pmdecide.errors import InputError
from pmdecide.results import resolve_seed


def test_an_integer_seed_is_kept():
    assert resolve_seed(np.int64(7)) == 7
    assert type(resolve_seed(np.int64(7))) is int


def test_a_generator_gives_a_repeatable_seed_and_moves_on():
    rng = np.random.default_rng(1)
    first, second = resolve_seed(rng), resolve_seed(rng)
    assert first == resolve_seed(np.random.default_rng(1)) != second


def test_unseeded_calls_differ():
    assert len({resolve_seed(None) for _ in range(5)}) > 1


@pytest.mark.parametrize("seed", [-1, 1.5, "seven"])
def test_a_malformed_seed_is_refused(seed):
    with pytest.raises(InputError, match="random_seed is"):
        resolve_seed(seed)
