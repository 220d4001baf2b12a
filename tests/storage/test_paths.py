"""What is not the name of a file is refused with the remedy."""

import io

import numpy as np
import pytest

import pmdecide as dec


@pytest.mark.parametrize("path", [io.BytesIO(), b"\x89HDF", None])
def test_only_the_name_of_a_file_is_a_path(path):
    draws = {"x": np.random.default_rng(0).normal(size=100)}
    decision = dec.decide(draws, dec.losses.squared("x"))
    for call in (dec.load, decision.save, dec.report(decision).save):
        with pytest.raises(dec.InputError, match="Pass the name of a file"):
            call(path)
