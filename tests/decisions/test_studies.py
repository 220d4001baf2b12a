"""The value of a study: raw observations, designs, and experiments that misbehave."""

import itertools

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import special, stats

import pmdecide as dec
from tests.decisions.common import SHAPE, assert_within_error, dataset
from tests.decisions.studies import FAMILIES, Family, slope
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


def launch_on_a():
    """`b` is a nuisance."""
    return launch(dataset(a=stratified(), b=stratified(1)), lambda d: d["a"] - 0.25)


def columns(d):
    return d["a"].values[..., None], d["b"].values[..., None]


def linear_model_value(design, noise):
    """Of a design whose columns have standard normal coefficients, where the first is `a`."""
    precision = np.eye(design.shape[-1]) + design.mT @ design / noise**2
    return normal_gain(0.25, np.sqrt(1 - np.linalg.inv(precision)[..., 0, 0])).mean()


@pytest.mark.parametrize(("size", "noise", "baseline"), [(1500, 50, 5), (120, 5, 100)])
def test_arms_in_one_array_are_found_however_little_each_observation_says(size, noise, baseline):
    def experiment(d, n, rng):
        a, b = columns(d)
        return rng.normal(baseline * b + a * (np.arange(n) % 2), noise)

    found = value(experiment, size, launch_on_a())
    exact = linear_model_value(np.c_[np.arange(size) % 2, np.full(size, baseline)], noise)
    assert_within_error(found.value, found.mcse, exact, cap=0.01)
    assert "patterns" in found.statistics


def test_a_large_trial_of_conversions_is_worth_what_its_counts_are():
    def rates(d):
        a, b = columns(d)
        return special.expit(b / 3 - 1 + 0.08 * a * np.arange(2))

    raw = value(lambda d, n, rng: rng.binomial(1, rates(d).repeat(n, axis=-1)), 1000, launch_on_a())
    counts = value(lambda d, n, rng: rng.binomial(n, rates(d)), 1000, launch_on_a())
    assert raw.value == pytest.approx(counts.value, rel=0.08)


def test_a_pattern_that_stays_noisy_is_not_passed_off_as_the_whole():
    dose, own = np.random.default_rng(0).normal(size=1500), np.random.default_rng(1)
    with pytest.raises(dec.ConvergenceError, match="summarises them"):
        value(lambda d, n, rng: own.normal(columns(d)[0] * dose, 35), None, launch_on_a())


def test_an_arm_is_adjusted_for_a_random_covariate():
    def experiment(d, n, rng):
        (a, b), x = columns(d), rng.normal(50, 10, (*d["a"].shape, n))
        return x, rng.normal(x * (1 + 0.3 * b) + a * (np.arange(n) % 2), 3)

    x = np.random.default_rng(0).normal(50, 10, (5000, 40))
    exact = linear_model_value(np.stack([0 * x + np.arange(40) % 2, 0.3 * x], axis=-1), 3)
    assert value(experiment, 40, launch_on_a()).value == pytest.approx(exact, rel=0.05)


def test_a_cluster_design_shows_the_variance_between_its_sites():
    def experiment(d, n, rng):
        a, b = columns(d)
        sites = rng.normal(10 * b, np.exp(a / 2) / 2, (*d["a"].shape, 20))
        return rng.normal(sites[..., None], 1, (*sites.shape, n))

    def variance(a):
        return np.exp(a) / 4 + 1 / 5

    squares = Family(
        lambda a, n, rng: variance(a) * rng.chisquare(19, a.shape),
        lambda a, y: -y / variance(a) / 2 - 19 / 2 * np.log(variance(a)),
    )
    assert_loses_little(value(experiment, 5, launch_on_a()), squares, 0.25)


def test_an_experiment_may_use_all_that_numpy_allows():
    def experiment(d, n, rng):
        return FAMILIES["normal"].experiment(d, n, rng) + rng.gamma(0)

    assert_loses_little(value(experiment, 20), FAMILIES["normal"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("size", [40, pytest.param(1500, marks=pytest.mark.slow)])
def test_a_bambi_model_simulates_the_study(size):
    def patients(n):
        return pd.DataFrame({"a": np.arange(n) % 2 * 1.0, "b": np.linspace(-1, 1, n)})

    model = pytest.importorskip("bambi").Model("y ~ a + b", patients(9).assign(y=np.arange(9.0)))
    model.build()
    noise = np.full(SHAPE, size**0.5 / 2)
    draws = dataset(a=stratified(), b=stratified(1), Intercept=3 * stratified(2), sigma=noise)
    decision = launch(draws, lambda d: d["a"] - 0.25)
    found = value(dec.Predict("y", data=patients), size, decision, model=model)
    exact = linear_model_value(np.c_[patients(size), np.full(size, 3)], size**0.5 / 2)
    assert_within_error(found.value, found.mcse, exact, cap=0.01)
    assert "read through summaries" in repr(found)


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


def mean_of(d, n, rng):
    return rng.normal(d["a"], 3 / n**0.5)


def test_designs_that_print_alike_are_kept_apart():
    frames = [pd.DataFrame({"x": np.full(4, x)}) for x in (1.0, 3.0)]
    found = value(lambda d, f, rng: mean_of(d, (f["x"] ** 2).sum(), rng), frames, cost=[0.1, 0.11])
    exact = normal_gain(0, np.sqrt([4 / 13, 36 / 45]))
    assert_within_error(found.value, found.mcse, exact, cap=0.015)
    assert found.best_size.equals(frames[1])
    assert "design 4 rows #2" in repr(found)


PLANS = pd.DataFrame({"per arm": [2, 1, 0], "cost": [0.2, 0.1, 0.0]})


@pytest.mark.parametrize(
    ("sizes", "cost"),
    [
        (PLANS["per arm"], PLANS["cost"]),
        (PLANS["per arm"], PLANS["cost"][::-1]),
        (PLANS[["per arm"]][::-1], PLANS["cost"]),
        ([0, 1, 2], PLANS.set_index("per arm")["cost"]),
        ([0, 1, 2], PLANS.set_index("per arm")["cost"].to_xarray()),
        ([30, 20, 10], PLANS["cost"]),
    ],
)
def test_costs_follow_their_labels_or_the_rows_of_their_table(sizes, cost):
    def experiment(d, n, rng):
        return mean_of(d, 1 + (n["per arm"] if isinstance(n, dict) else n), rng)

    assert value(experiment, sizes, cost=cost).cost.values.tolist() == [0.0, 0.1, 0.2]


def test_a_dict_of_sizes_and_missing_values_are_explained():
    with pytest.raises(dec.InputError, match=r"\[sizes\] for one design"):
        value(mean_of, {"control": 5, "treated": 9})
    with pytest.raises(dec.InputError, match="Where a value is missing"):
        value(lambda d, n, rng: d["a"].where(d["a"] > 0), 1)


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
