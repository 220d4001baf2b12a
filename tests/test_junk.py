"""Whatever is passed to any public parameter, the call answers or refuses: it never crashes.

Junk takes the place of each argument of a call that works, and of a key or an item within it. The
parameters are read from the signatures, so a new one is tested as soon as it exists.
"""

import inspect
import random
import traceback
from functools import cache, partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pmdecide as dec
from pmdecide.results import Result

QUICK_SLIPS = 2  # for each parameter; the slow test makes them all

rng = np.random.default_rng(0)
SAMPLES, UNITS = ("chain", "draw"), {"unit": ["a", "b", "c"]}
SEEN = np.array([-2.0, 0.5, 3.0])
RATE = xr.Dataset({"p": (SAMPLES, rng.beta(4, 3, (2, 200)))})
EFFECTS = xr.Dataset(
    {"e": ((*SAMPLES, "unit"), rng.normal(SEEN / 2, 0.5**0.5, (2, 200, 3)))}, UNITS
)
TABLE = {"y": [0.1, 0.9, 0.4, 1.6, 0.2, 1.1], "g": ["a", "b"] * 3}
with pm.Model() as COIN:
    pm.Binomial("x", pm.Data("n", 5), pm.Beta("p", pm.Data("a", 1.0), 1), observed=[3])
with pm.Model(coords=UNITS) as MEANS:
    pm.Normal("y", pm.Normal("e", 0, pm.Data("s", 1.0), dims="unit"), observed=SEEN, dims="unit")

JUNK = [
    None,
    True,
    -1,
    0,
    2.5,
    np.nan,
    np.inf,
    1j,
    pd.NA,
    "",
    "junk",
    b"junk",
    object(),
    dict,
    slice(0, 2),
    [],
    [None],
    ["junk", "more"],
    [0.25, 0.5],
    [[1], [2, 3]],
    (1, "junk"),
    {1, 2},
    {},
    {"junk": 1},
    np.array(0.5),
    np.array([]),
    np.eye(2),
    pd.Series([1.0, 2.0]),
    pd.DataFrame({"junk": ["a", "b"]}),
    xr.DataArray([1.0, 2.0], dims="junk"),
    xr.Dataset({"junk": ("row", [1.0, 2.0])}),
    COIN,
    COIN["p"],
    lambda: None,
    lambda *given: None,
    lambda *given: "junk",
]


def gain(draws, action, price=0.5):
    return action * (draws["p"] - price)


def miss(draws, action):
    return (draws["e"] - action) ** 2


def tosses(draws, size, rng):
    return rng.binomial(size, draws["p"])


def share(data):
    return data["x"].sum("x_dim_0") / 5


def negative(draws):
    return draws["e"] < 0


SQUARED = dec.losses.squared("p")
GRID = {"p": [0.2, 0.6]}
CHOICE = {"idata": RATE, "utility": gain, "actions": [0, 1]}
STUDY = {"experiment": tosses, "sizes": [5, 10], "cost": [0.001, 0.002]}
TRIAL = dec.Predict("x", data=lambda size: {"n": size})
RULES = {"rules": {"share": share, "half": lambda data: share(data) / 2}, "loss": SQUARED}


@cache
def made(name):
    function, arguments, _ = call(name)
    return function(**arguments)


@cache
def stored(folder):
    return made("decide").save(folder / "stored.nc")


def shown(result):
    return str(result)


def as_loss(loss):
    return shown(dec.decide(EFFECTS, loss))


def as_actions(actions):
    return shown(dec.decide(EFFECTS, miss, actions, per="unit"))


def as_option(name):
    return lambda value: shown(dec.decide(**CHOICE, model=COIN, **{name: value}))


def as_null(null):
    return shown(dec.bayes_factor(RATE, null, model=COIN))


def on_data(data):
    return lambda rule: rule(data)


# The arguments that work, and how the answer is then used, since some are read only then.
FUNCTIONS = {
    "decide": lambda: (
        CHOICE | {"metrics": {"gain of": gain}, "parameters": {"price": [0.4, 0.6]}},
        shown,
    ),
    "Continuous": lambda: ({"lower": [-3] * 3, "upper": 3, "coords": UNITS}, as_actions),
    "Integer": lambda: ({"lower": -3, "upper": dict.fromkeys("abc", 3)}, as_actions),
    "Predict": lambda: ({"var_names": ["x"], "data": {"n": 3}}, as_option("predict")),
    "chance": lambda: (
        {"event": lambda d, a: gain(d, a) < 0, "at_most": 0.5},
        as_option("subject_to"),
    ),
    "expected": lambda: ({"quantity": gain, "at_most": 1}, as_option("subject_to")),
    "cvar": lambda: ({"level": 0.5}, as_option("criterion")),
    "quantile": lambda: ({"level": 0.5}, as_option("criterion")),
    "losses.squared": lambda: ({"var_name": "e"}, as_loss),
    "losses.absolute": lambda: ({"var_name": "e"}, as_loss),
    "losses.power": lambda: ({"var_name": "e", "exponent": 3}, as_loss),
    "losses.pinball": lambda: ({"var_name": "e", "quantile": 0.7}, as_loss),
    "losses.linex": lambda: ({"var_name": "e", "asymmetry": 0.1}, as_loss),
    "losses.zero_one": lambda: ({"var_name": "e", "half_width": 1}, as_loss),
    "losses.interval": lambda: ({"var_name": "e"}, as_loss),
    "losses.hypothesis": lambda: ({"null": negative}, as_loss),
    "losses.false_discovery": lambda: ({"null": negative}, as_loss),
    "losses.rank": lambda: ({"var_name": "e"}, as_loss),
    "value_of_information": lambda: ({"decision": made("decide"), **STUDY}, shown),
    "optimal_stopping": lambda: ({"decision": made("decide"), **STUDY}, shown),
    "cost_effectiveness": lambda: (
        {"idata": RATE, "cost": gain, "effect": gain, "actions": [0, 1]}
        | {"willingness_to_pay": [0, 2]},
        shown,
    ),
    "marginal_likelihood": lambda: ({"idata": RATE, "model": COIN}, shown),
    "bayes_factor": lambda: ({"idata": RATE, "null": {"p": 0.5}, "model": COIN}, shown),
    "Equal": lambda: ({"function": lambda d: d["p"], "value": 0.5}, as_null),
    "bayes_factor_bound": lambda: ({"idata": RATE, "null": {"p": 0.5}, "model": COIN}, shown),
    "prior_sensitivity": lambda: (
        {"result": made("bayes_factor"), "values": {"a": [1.0, 1.1]}, "bound": False},
        shown,
    ),
    "model_probabilities": lambda: (
        {"models": dict.fromkeys("ab", made("marginal_likelihood")), "prior": {"a": 1, "b": 2}},
        shown,
    ),
    "design_analysis": lambda: (
        {"null": {"p": 0.5}, "experiment": TRIAL, "sizes": [10, 14], "at": {"p": 0.9}}
        | {"target_mcse": 0.1, "model": COIN},
        shown,
    ),
    "spike_and_slab": lambda: (
        {"idata": EFFECTS, "var_names": ["e"], "whole": True, "prior_inclusion": {"e": 0.5}}
        | {"model": MEANS},
        shown,
    ),
    "default_model": lambda: ({"formula": "y ~ g", "data": TABLE}, repr),
    "empirical_bayes": lambda: ({"var_names": ["s"], "model": MEANS, "draws": 100}, shown),
    "empirical_prior": lambda: ({"var_name": "e", "family": "point_normal", "model": MEANS}, shown),
    "risk": lambda: (RULES | {"at": GRID, "model": COIN}, shown),
    "bayes_risk": lambda: (RULES | {"draws": 1000, "model": COIN}, shown),
    "minimax": lambda: ({"loss": SQUARED, "at": GRID, "model": COIN}, shown),
    "rules.bayes": lambda: ({"loss": SQUARED, "model": COIN}, on_data({"x": [3]})),
    "rules.james_stein": lambda: ({}, on_data({"y": SEEN})),
    "rules.neyman_pearson": lambda: (
        {"null": {"p": 0.5}, "alternative": {"p": 0.8}, "actions": ["no", "yes"], "model": COIN},
        on_data({"x": [3]}),
    ),
    "rules.rao_blackwell": lambda: (
        {"rule": share, "statistic": share, "model": COIN},
        on_data({"x": [3]}),
    ),
    "report": lambda: (
        {"parts": made("decide"), "labels": {1: "go"}, "headings": {made("decide"): "Go?"}},
        shown,
    ),
    "load": lambda: ({"path": stored(Path.cwd())}, shown),
}

# The method of what a call returned, and the arguments that work.
METHODS = {
    "decide:evaluate": {"action": 0},
    "decide:outcomes": {},
    "decide:repeat": {"idata": RATE},
    "decide:sweep": {"price": [0.1, 0.9]},
    "decide:plot": {},
    "decide:save": {"path": "saved.nc"},
    "decide:sweep:plot": {},
    "cost_effectiveness:at": {"willingness_to_pay": 2},
    "cost_effectiveness:plot": {},
    "value_of_information:policy": {"result": 3, "size": 5},
    "optimal_stopping:policy": {"results": [3]},
    "optimal_stopping:policy.lead": {"results": [3]},
    "bayes_factor:decide": {},
    "bayes_factor:probability_of_null": {"prior_null": 0.2},
    "bayes_factor:sequential": {"dim": "x_dim_0", "sizes": [1]},
    "bayes_factor:plot": {},
    "model_probabilities:inclusion": {"models": ["a"]},
    "design_analysis:size_for": {"power": 0.5},
    "empirical_bayes:shrinkage": {},
    "empirical_bayes:profile": {},
    "empirical_bayes:plot": {},
    "empirical_prior:discoveries": {},
    "empirical_prior:plot": {},
    "risk:difference": {"rule": "share", "baseline": "half"},
    "risk:dominance": {},
    "risk:dominance:verdict": {"name": "share"},
    "risk:minimax": {},
    "risk:minimax:rule": {"data": {"x": xr.DataArray([3], dims="x_dim_0")}},
    "bayes_risk:difference": {"rule": "share", "baseline": "half"},
    "minimax:rule": {"data": {"x": [3]}},
    "rules.bayes:": {"data": {"x": [3]}},
    "rules.bayes:expected_loss": {"data": {"x": [3]}},
    "rules.james_stein:": {"data": {"y": [1.0, 2.0, 3.0]}},
    "rules.neyman_pearson:": {"data": {"x": [3]}},
    "rules.rao_blackwell:": {"data": {"x": [3]}},
    "losses.squared:": {"draws": EFFECTS, "action": 1},
    "losses.interval:": {"draws": EFFECTS, "action": [0, 1]},
    "losses.hypothesis:": {"draws": EFFECTS, "action": "reject"},
    "report:save": {"path": "saved.md"},
}


def attribute(owner, path):
    for name in filter(None, path.split(".")):
        owner = getattr(owner, name)
    return owner


def call(name):
    if name in FUNCTIONS:
        arguments, use = FUNCTIONS[name]()
        if name == "report":
            return lambda parts, **options: dec.report(parts, **options), arguments, use
        return attribute(dec, name), arguments, use
    owner, method = name.rsplit(":", 1)
    return attribute(made(owner), method), METHODS[name], shown


def parameters(name):
    function, arguments, _ = call(name)
    listed = inspect.signature(dec.report if name == "report" else function).parameters.values()
    return list(dict.fromkeys([*(p.name for p in listed if p.kind != p.VAR_KEYWORD), *arguments]))


def spoilt(value, junk):
    """The junk in place of a value, and in place of its first key and its first item."""
    yield junk
    if isinstance(value, list):
        yield [junk, *value[1:]]
    if isinstance(value, dict):
        (key, item), *others = value.items()
        for inner in spoilt(item, junk):
            yield {key: inner, **dict(others)}
        if isinstance(junk, str | float | int | tuple | type(None) | type(COIN["p"])):
            yield {junk: item, **dict(others)}


def slips(name, parameter):
    return [value for junk in JUNK for value in spoilt(call(name)[1].get(parameter), junk)]


def crash(name, parameter, value):
    """The exception, unless it is a refusal, about a file, or raised by the user's function."""
    function, arguments, use = call(name)
    try:
        use(function(**arguments | {parameter: value}))
    except (dec.PmdecideError, OSError):
        pass
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        if not any(frame.name in ("gain", "miss", "tosses", "share") for frame in frames):
            return error
    finally:
        plt.close("all")
    return None


CALLS = [*FUNCTIONS, *METHODS]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def crashes(name, choose):
    function, arguments, use = call(name)
    use(function(**arguments))  # Otherwise a refusal would prove nothing.
    return [
        f"{parameter}={value!r}: {error!r}"
        for parameter in parameters(name)
        for value in choose(slips(name, parameter))
        if (error := crash(name, parameter, value)) is not None
    ]


@pytest.mark.parametrize("name", CALLS)
def test_some_junk_is_answered_or_refused(name):
    chooser = random.Random(name)
    assert crashes(name, partial(chooser.sample, k=QUICK_SLIPS)) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_all_junk_is_answered_or_refused(name):
    assert crashes(name, list) == []


def test_every_public_function_is_tried():
    modules = {"": dec, "losses.": dec.losses, "rules.": dec.rules}
    public = {
        prefix + name
        for prefix, module in modules.items()
        for name in module.__all__
        if inspect.isfunction(getattr(module, name))
    }
    assert public <= set(FUNCTIONS)


def test_every_method_that_takes_an_argument_is_tried():
    tried = {getattr(call(name)[0], "__func__", None) for name in METHODS}
    kinds = [getattr(dec, name) for name in dec.__all__]
    missed = {
        name
        for kind in kinds
        if isinstance(kind, type) and issubclass(kind, Result)
        for name, method in inspect.getmembers(kind, inspect.isfunction)
        if name[0] != "_" and len(inspect.signature(method).parameters) > 1 and method not in tried
    }
    assert missed == {"chart", "error_of"}  # These serve the displays, and are not in the manual.
