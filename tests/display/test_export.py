import datetime
from dataclasses import replace

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from pmdecide.display.content import Check
from pmdecide.display.export import to_datatree
from pmdecide.draws import container
from tests.display.samples import LAUNCH, Sample


def objects(*items):
    return np.fromiter(items, dtype=object)


def awkward():
    levels = pd.MultiIndex.from_tuples([("a", 1), ("b", 2)], names=["city", "floor"])
    return xr.Dataset(
        {
            "tied": ("action", [True, False]),
            "cost/unit": ("action", [1.5, np.inf]),
            "cost_unit": ("per/store", np.float16([1, 2])),
            "1|g_sigma": ("site", objects(None, 2)),
            "(Intercept)": ((), True),
            3: ("action", objects(1, "1")),
            "best": ((), "B\x00é"),
            "baseline": ((), None),
            "empty": ("nothing", objects()),
            "day": ("action", objects(datetime.date(2024, 1, 1), 2**70)),
            "when": ("action", pd.to_datetime(["2024-01-01", "2024-02-01"])),
            "band": ("action", pd.cut([1, 2], [0, 1, 2])),
        },
        coords={
            "action": objects(("A", np.int64(1)), None),
            **xr.Coordinates.from_pandas_multiindex(levels, "site"),
        },
        attrs={"exact": True, "per": None, "names": ("a", "b"), "at": {"x": 1}, "mixed": [1, "a"]},
    )


def test_awkward_data_become_what_netcdf_holds():
    group = Sample(holds=awkward()).to_datatree()["estimate"]
    assert group["tied"].values.tolist() == [True, False]
    assert group["action"].values.tolist() == ["('A', 1)", "None"]
    assert group["city"].values.tolist() == ["a", "b"]
    assert group["3"].values.tolist() == ["1", "'1'"]
    assert group["cost_unit"].dims == ("per_store",)
    assert group["cost_unit_2"].attrs == {"original_name": "cost/unit"}
    assert group["cost_unit_2"].values.tolist() == [1.5, np.inf]
    np.testing.assert_array_equal(group["1|g_sigma"], [np.nan, 2])
    assert group.attrs == {"exact": 1, "names": ["a", "b"], "at": "{'x': 1}", "mixed": ["1", "a"]}


@pytest.mark.parametrize("seed", [None, 7, 2**100])
def test_xarray_reads_back_what_it_wrote(seed, tmp_path):
    tree = Sample(holds=awkward(), random_seed=seed).to_datatree()
    tree.to_netcdf(tmp_path / "result.nc")
    with xr.open_datatree(tmp_path / "result.nc") as stored:
        xr.testing.assert_identical(stored.load(), tree)
        assert str(stored.attrs.get("random_seed")) == str(seed)
        assert stored.attrs["conclusion"] == "Choose B. It gains 12,350 ± 230 over A."
        assert stored["checks/passed"].sel(check="R-hat").item() is True


def test_arviz_writes_the_groups_and_reads_them_back(tmp_path):
    tree = Sample(holds=awkward()).to_datatree()
    groups = {name: child.to_dataset() for name, child in tree.children.items()}
    container(groups).to_netcdf(str(tmp_path / "result.nc"))
    stored = az.from_netcdf(str(tmp_path / "result.nc"))
    for name in groups["estimate"].variables:
        xr.testing.assert_equal(stored["estimate"][name], groups["estimate"][name])


def test_a_result_is_stored_beside_draws_whose_labels_differ(tmp_path):
    draws = xr.Dataset({"p": (("chain", "draw", "action"), np.ones((2, 5, 3)))})
    idata = container({"posterior": draws})
    tree = xr.DataTree.from_dict({**idata, "ship": Sample(holds=awkward()).to_datatree()})
    tree.to_netcdf(tmp_path / "all.nc")
    xr.testing.assert_equal(az.from_netcdf(str(tmp_path / "all.nc"))["posterior"]["p"], draws["p"])


def test_groups_and_checks_of_one_name_are_all_kept():
    content = replace(LAUNCH, checks=[Check("ESS", True, "900"), Check("ESS", False, "90")])
    tree = to_datatree({"checks": xr.Dataset({"a": 1}), "a/b": xr.Dataset()}, content, None)
    assert set(tree.children) == {"checks", "a_b", "checks_2"}
    assert tree["checks_2/passed"].to_series().to_dict() == {"ESS": True, "ESS_2": False}


def test_the_export_is_a_copy():
    result = Sample(holds=xr.Dataset({"value": ("x", [1.0, 2.0])}))
    result.to_datatree()["estimate/value"].values[:] = 0
    assert result.holds["value"].values.tolist() == [1, 2]
