"""The value of a study: raw observations, designs, and experiments that misbehave."""

import itertools

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pmdecide as dec
from tests.decisions.common import SHAPE, assert_within_error, dataset
from tests.decisions.studies import FAMILIES, slope
from tests.decisions.test_information import launch, normal_gain

QUICK = ["Cauchy", "Cauchy, one", "two humps", "Cauchy scale", "heavy counts", "Cauchy slope"]
QUICK += ["Cauchy offsets", "random arm, Cauchy", "two outcomes", "autoregression"]


def stratified(seed=0):
    """Normal draws with no error of their own, so that a value can be held to a few percent."""
    quantiles = stats.norm.ppf((np.arange(4000) + 0.5) / 4000)
    return np.random.default_rng(seed).permutation(quantiles).reshape(SHAPE)


def value(experiment, sizes, decision=None, **options):
    decision = decision or launch(dataset(a=stratified()), lambda d: d["a"])
    return dec.value_of_information(
        decision, experiment=experiment, sizes=sizes, random_seed=1, progressbar=False, **options
    )


def assert_loses_little(found, family, threshold=0.0):
    exact, error = family.exact(threshold)
    assert abs(found.value - exact) < 0.03 * exact + 3 * error, (found.value, exact)


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in FAMILIES]
)
def test_summaries_keep_what_the_likelihood_knows(name):
    family = FAMILIES[name]
    found = value(family.experiment, family.size)
    assert_loses_little(found, family)
    assert ("read through summaries" in repr(found)) == (family.size > 1)


@pytest.mark.parametrize("sizes", [None, ["large"], [(20, 0.6)], [{"n": 20}]])
def test_observations_are_found_whatever_the_design_is(sizes):
    def experiment(d, design, rng):
        count = design["n"] if isinstance(design, dict) else 20
        return FAMILIES["Cauchy"].experiment(d, count, rng)

    found = value(experiment, sizes)
    exact, error = FAMILIES["Cauchy"].exact()
    assert abs(np.squeeze(found.value) - exact) < 0.03 * exact + 3 * error


def test_a_survey_of_more_sites_keeps_each_site():
    x = np.random.default_rng(0).normal(size=(*SHAPE, 80))
    signs = np.resize([1, -1], 80)
    decision = launch(dataset({"site": range(80)}, x=x), lambda d: (d["x"] * signs).sum("site"))
    found = value(lambda d, n, rng: rng.normal(d["x"][..., :n]), 30, decision)
    assert_within_error(found.value, found.mcse, normal_gain(0, 15**0.5), cap=0.15)


def test_a_regression_on_random_covariates():
    def experiment(d, n, rng):
        x = rng.normal(size=(*d["b"].shape[:2], n, 3))
        return x, rng.normal((x * d["b"].values[:, :, None]).sum(axis=-1), 2)

    b = np.stack([stratified(seed) for seed in range(3)], axis=-1)
    found = value(experiment, 10, launch(dataset({"k": range(3)}, b=b), lambda d: d["b"][..., 0]))
    x = np.random.default_rng(0).normal(size=(20_000, 10, 3))
    learnt = 1 - np.linalg.inv(np.eye(3) + x.mT @ x / 4)[:, 0, 0]
    assert found.value == pytest.approx(normal_gain(0, learnt**0.5).mean(), rel=0.04)


def test_a_variable_with_heavy_tails_may_be_learnt():
    a = stratified()
    draws = dataset(a=a, y=np.exp(4 * (a + np.random.default_rng(1).normal(size=SHAPE))))
    found = dec.value_of_information(launch(draws, lambda d: d["a"] + 0.5), "y")
    assert_within_error(found.value, found.mcse, normal_gain(0.5, 0.5**0.5), cap=0.012)


def observe(name, a, x):
    """The family's observations as PyMC variables, as many as `x` has."""
    zero = 0 * x
    if name == "Cauchy":
        return [pm.StudentT("y", nu=1, mu=a + zero, sigma=3)]
    if name == "uniform":
        return [pm.Uniform("y", a + zero - 12, a + zero + 12)]
    if name == "contaminated":
        parts = [pm.Normal.dist(a + zero, 2), pm.Normal.dist(a + zero, 30)]
        return [pm.Mixture("y", [0.7, 0.3], parts)]
    if name == "Cauchy scale":
        return [pm.Cauchy("y", zero, pm.Deterministic("scale", pm.math.exp(a / 3)))]
    if name == "heavy counts":
        return [pm.NegativeBinomial("y", mu=10 * pm.math.exp(a / 2) + zero, alpha=0.2)]
    if name == "Cauchy slope":
        return [pm.Cauchy("y", a * x, 3)]
    if name == "two outcomes":
        return [pm.Cauchy("y", a + zero, 5), pm.Poisson("k", pm.math.exp(a / 5) + zero)]
    dose = pm.Normal("dose", zero)
    return [dose, pm.Cauchy("y", a * dose, 3)]


@pytest.mark.parametrize(
    "name",
    [
        *("Cauchy", "uniform", "contaminated", "Cauchy scale", "heavy counts", "Cauchy slope"),
        *("two outcomes", "random dose, Cauchy"),
    ],
)
def test_a_model_gives_its_likelihood(name):
    with pm.Model() as model:
        names = [v.name for v in observe(name, pm.Normal("a"), pm.Data("x", np.zeros(3)))]
    found = value(dec.Predict(names, data=lambda n: {"x": slope(n)}), 20, model=model)
    assert_loses_little(found, FAMILIES[name])
    assert found.statistics[0] == "likelihood"
    assert "the model's likelihood" in repr(found)


@pytest.mark.parametrize("shaped_by", ["dims", "shape", "old data"])
def test_the_likelihood_follows_the_size_of_the_study(shaped_by):
    with pm.Model(coords={"row": range(3)}) as model:
        x = pm.Data("x", np.zeros(3), dims="row")
        options = {"dims": {"dims": "row"}, "shape": {"shape": x.shape}}.get(shaped_by, {})
        pm.Cauchy("y", pm.Normal("a") + x, 3, observed=np.zeros(3), **options)
    found = value(dec.Predict("y", data=lambda n: {"x": np.zeros(n)}), 20, model=model)
    assert_loses_little(found, FAMILIES["Cauchy"])
    assert found.statistics[0] == "likelihood"


def test_a_study_with_latent_values_of_its_own_is_summarised():
    with pm.Model() as model:
        own = pm.Normal("own", pm.Normal("a") + pm.Data("x", np.zeros(3)), 3)
        pm.Normal("y", own, 4)
    found = value(dec.Predict("y", data=lambda n: {"x": np.zeros(n)}), 20, model=model)
    assert_loses_little(found, FAMILIES["normal"])
    assert "likelihood" not in found.statistics


def two_arms(d, design, rng):
    """Means of `first` observations of a and `second` of b, each with a noise of 3."""
    first, second = design.values() if isinstance(design, dict) else design
    return [rng.normal(d[x] * n, 3 * n**0.5) for x, n in (("a", first), ("b", second))]


def two_arms_value(first, second):
    return normal_gain(0, np.sqrt(first / (first + 9) + 4 * second / (second + 9)))


PAIRS = [(30, 0), (15, 15), (0, 30)]
DESIGNS = {
    "tuples": PAIRS,
    "lists": [list(pair) for pair in PAIRS],
    "array": np.array(PAIRS, np.uint8),
    "dicts": [{"first": a, "second": b} for a, b in PAIRS],
    "frame": pd.DataFrame(PAIRS, columns=["first", "second"]),
}


@pytest.mark.parametrize("kind", DESIGNS)
def test_designs_are_never_flattened(kind, tmp_path):
    decision = launch(dataset(a=stratified(), b=stratified(1)), lambda d: d["a"] + 2 * d["b"])
    found = value(two_arms, DESIGNS[kind], decision, cost=[0.0, 0.3, 0.01])
    assert_within_error(found.value, found.mcse, [two_arms_value(*p) for p in PAIRS], cap=0.03)
    assert found.cost.values.tolist() == [0.0, 0.3, 0.01]
    is_named = kind in ("dicts", "frame")
    assert list(found.best_size.values() if is_named else found.best_size) == [0, 30]
    label = "first=0, second=30" if is_named else (0, 30)
    assert found.value.sel(size=label) == found.summary()["value"].iloc[2]
    assert f"Run a study of design {label}." in repr(found)
    assert str(label) in found._repr_html_()
    assert str(label) in [tick.get_text() for tick in found.plot().get_yticklabels()]
    found.to_datatree().to_netcdf(tmp_path / "value.nc")
    with xr.open_datatree(tmp_path / "value.nc") as stored:
        assert stored["value"]["size"].values[2] == str(label)


def test_designs_that_tie_are_named_and_costs_go_by_label():
    decision = launch(dataset(a=stratified(), b=stratified(1)), lambda d: d["a"] + d["b"])
    found = value(two_arms, [(9, 0), (0, 9)], decision, cost={(0, 9): 0.101, (9, 0): 0.1})
    assert found.tied == ((9, 0), (0, 9))
    assert "between design (9, 0) and design (0, 9)" in repr(found)
    assert found.cost.values.tolist() == [0.1, 0.101]


@pytest.mark.parametrize("sizes", [range(1, 10**6), itertools.count(1), np.ones((10**6, 2))])
def test_too_many_sizes_are_refused_before_any_is_tried(sizes):
    with pytest.raises(dec.LimitError, match="max_sizes"):
        value(lambda d, n, rng: pytest.fail("simulated"), sizes, cost=lambda n: pytest.fail("cost"))


def test_an_experiment_and_a_cost_change_nothing_that_they_are_given():
    def in_place(d, design, rng):
        seen = d["a"].values
        seen += rng.normal(0, design.pop(), seen.shape)
        return seen

    draws, designs = dataset(a=stratified()), [[3]]
    found = value(in_place, designs, launch(draws, lambda d: d["a"]), cost=lambda n: n.pop())
    assert_within_error(found.value, found.mcse, normal_gain(0, 0.1**0.5), cap=0.01)
    assert draws.equals(dataset(a=stratified()))
    assert (designs, found.cost.item()) == ([[3]], 3)


def test_whole_numbers_do_not_wrap_round():
    k = np.random.default_rng(0).integers(0, 101, SHAPE).astype(np.int8)
    decision = launch(dataset(k=k), lambda d: d["k"] - 50.0)
    sizes = np.array([100], np.int8)
    found = value(lambda d, n, rng: d["k"] * n, sizes, decision, cost=lambda n: n * n)
    assert found.value.item() == pytest.approx(found.perfect.value, rel=0.01)
    assert found.cost.item() == 10_000
    counted = value(lambda d, n, rng: rng.binomial(d["k"], 1.0), 1, decision)
    assert counted.value == pytest.approx(found.perfect.value, rel=0.01)


@pytest.mark.parametrize(
    "experiment",
    [
        lambda d, n, rng: d["a"] + rng.normal(),
        lambda d, n, rng: d["a"] + np.random.default_rng().standard_cauchy(),
        lambda d, n, rng: d["a"] * rng.normal(),
        lambda d, n, rng: rng.normal(d["a"]) + rng.normal(),
        lambda d, n, rng: d["a"].values[..., None] + rng.normal(size=n),
        lambda d, n, rng: FAMILIES["normal"].experiment(d, n, rng) + rng.normal(),
        lambda d, n, rng: (rng.normal(d["a"]), stats.norm.cdf(d["a"]) > rng.random()),
    ],
)
def test_one_random_number_for_all_draws_is_explained(experiment):
    with pytest.raises(dec.InputError, match="one random number for all the draws"):
        value(experiment, 50)
