"""Hypotheses are printed as what they say, or not in words of their own at all."""

import numpy as np
import pytest
import xarray as xr

from pmdecide.hypotheses.phrases import phrase_of

CUT = 0.25
WEIGHTS = xr.DataArray([1, -1], {"dose": ["mid", "low"]})


@pytest.mark.parametrize(
    ("function", "text", "negation"),
    [
        (lambda d: d["delta"] > 0, "delta > 0", "delta <= 0"),
        (lambda d: abs(d.delta) < CUT, "|delta| < 0.25", "|delta| >= 0.25"),
        (lambda d: ~(d["a"] >= -1), "not (a >= -1)", "a >= -1"),
        (lambda d: ((d["a"] > 0) | (d["b"] > 0)) & (d["c"] < 1), "(a > 0 or b > 0) and c < 1", ""),
        (lambda d: d["a"] - (d["b"] - d["c"]), "a - (b - c)", ""),
        (lambda d: d["a"] / (2 * d["b"]) + (-d["c"]) ** 2, "a / (2 * b) + (-c)^2", ""),
        (lambda d: np.log(d["m"].sel(dose="mid")) - d["m"][..., 0], "log(m[mid]) - m[#0]", ""),
        (lambda d: (d["m"].diff("dose") > 0).all("dose"), "all(diff(m over dose) > 0)", ""),
        (lambda d: [d["a"] - d["b"], d["c"]], "(a - b, c)", ""),
        (lambda d: d["m"].isel(dose=1), "m[#1]", ""),
        (lambda d: np.log(d["a"]) < 1, "log(a) < 1", ""),
        (lambda d: d["a"] ** 0.5 < 1, "a^0.5 < 1", ""),
        (lambda d: d["log_a"] ** 2 < 1, "log_a^2 < 1", "log_a^2 >= 1"),
        (lambda d: d["m"].values @ np.array([1, -2, 1]), "m @ (1, -2, 1)", ""),
        (lambda d: (d["m"] * WEIGHTS).sum("dose"), "sum(m * (mid: 1, low: -1) over dose)", ""),
        (lambda d: d["m"].idxmax() == "low", "idxmax(m) = low", "idxmax(m) != low"),
        (lambda d: (d["a"] > 0) == (d["b"] > 0), "(a > 0) = (b > 0)", "(a > 0) != (b > 0)"),
    ],
)
def test_phrases(function, text, negation):
    phrase = phrase_of(function)
    assert (phrase.text, phrase.negation) == (text, negation)


@pytest.mark.parametrize(
    "function",
    [
        lambda d: np.max([d["a"], d["b"]], axis=0) > d["c"],
        lambda d: np.all([d["a"] > 0, d["b"] > 0], axis=0),
        lambda d: np.clip(d["a"], 0, 1),
        lambda d: max(d["a"], d["b"]),
        lambda d: d["m"].values.mean(2),
        lambda d: d["m"].diff("dose", 2),
        lambda d: d["m"].sel(dose=0.4, method="nearest"),
        lambda d: d["m"][0],
        lambda d: d["m"] @ np.arange(300) > 0,
        lambda d: sum(d["m"].sel(dose=i) for i in range(40)),
    ],
)
def test_what_can_not_be_said_briefly_and_truly_is_not_said(function):
    assert phrase_of(function) is None
