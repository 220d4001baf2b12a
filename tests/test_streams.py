"""Our random numbers never repeat those that a user makes from the same seed."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import pmdecide as dec
from pmdecide.streams import fixed_stream, stream


def users_generators(seed):
    yield np.random.default_rng(seed)
    for k in range(16):
        yield np.random.default_rng([seed, k])
        yield np.random.default_rng(seed + k + 1)
    for child in np.random.default_rng(seed).spawn(16):  # As PyMC makes its chains.
        yield from (child, *child.spawn(4))


@pytest.mark.parametrize("seed", [0, 1, 42, 2**40])
def test_no_stream_shares_a_number_with_the_users_or_with_another(seed):
    ours = [fixed_stream(), *(stream(seed, use) for use in ("a", "b", ""))]
    ours += [stream(seed, "a", *keys) for keys in [(0,), (1,), (0, 0), ("x",)]]
    ours += stream(seed, "a", "parent").spawn(4)
    theirs = np.concatenate([rng.random(100) for rng in users_generators(seed)])
    numbers = np.concatenate([rng.random(100) for rng in ours])
    assert not np.isin(numbers, theirs).any()
    assert len(set(numbers)) == len(numbers)
    assert stream(seed, "a", 3).random() == stream(seed, "a", 3).random()


@pytest.mark.parametrize("seed", [0, 42])
def test_one_seed_for_the_draws_and_the_call_gives_the_exact_values(seed):
    gain = np.random.default_rng(seed).normal(size=(4, 1000))
    draws = xr.Dataset({"gain": (("chain", "draw"), gain)})
    go = dec.decide(draws, utility=lambda d, a: a * d["gain"], actions=[0, 1])
    study = dec.value_of_information(
        go, experiment=lambda d, n, rng: rng.normal(d["gain"], 5), sizes=1, random_seed=seed
    )
    assert abs(study.value - stats.norm.pdf(0) / 26**0.5) < 3 * study.mcse
    product = dec.decide(
        draws,
        utility=lambda d, a, k: a * (1 + d["gain"] * k),
        actions=[0, 1],
        parameters={"k": stats.norm()},
        random_seed=seed,
    )
    assert abs(product.expected_utility - 1) < 3 * product.mcse
