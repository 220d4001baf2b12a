import numpy as np
import pytest
import xarray as xr

from pmdecide.wording import listed


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        ([], ""),
        (np.array(["a"]), "'a'"),
        (xr.DataArray([1, 2]), "1 and 2"),
        (range(4), "0, 1, 2 and 3"),
        (range(2000), "0, 1, 2 and 1,997 more"),
    ],
)
def test_the_first_few_labels_are_listed(labels, words):
    assert listed(labels, most=3) == words
