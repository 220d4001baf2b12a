"""Design analyses against the exact sampling distributions of their Bayes factors."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from scipy import stats
from scipy.special import betaln, expit, logsumexp

import pmdecide as dec
from pmdecide.hypotheses.family import Settings
from pmdecide.rules.planned_study import Plan, PlannedStudy
from tests.harness import assert_near
from tests.models.designs import (
    ROWS,
    exact_chances,
    known_noise,
    normal_log_bf10,
    one_way,
    one_way_log_bf10,
    t_test,
    t_test_chances,
    t_test_log_bf10,
)

QUIET = {"random_seed": 1, "progressbar": False}


def analyse(null, model, sizes, experiment=ROWS, **options):
    return dec.design_analysis(
        null, experiment=experiment, sizes=sizes, model=model, **QUIET | options
    )


def assert_chances(result, exact, cap=0.01):
    """`exact` has the power and the chance of misleading evidence along its last axis."""
    power, misleading = np.moveaxis(exact, -1, 0)
    assert_near(result.power, result.mcse, power, cap=cap)
    assert_near(result.misleading, result.misleading_mcse, misleading, cap=cap)


def study_of(null, model, size, at, experiment=ROWS, alternative=None):
    settings = Settings(None, None, 0.03)
    plan = Plan(null, alternative, experiment, at, model, settings)
    study, rng = PlannedStudy(plan, size, settings.audit(model).findings.improper), stream()
    study.factors.prepare(study.simulate(0, 8, rng), rng)
    return study


def stream():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def planned():
    return analyse({"delta": 0}, t_test(), [30, 60, 90], at={"delta": 0.5})


def test_the_t_test_has_its_exact_power(planned):
    exact = np.array([t_test_chances(n, 0.5, 10) for n in (30, 60, 90)])
    assert exact[1, 0] == pytest.approx(0.777, abs=0.001)
    assert_chances(planned, exact)
    assert "bridge sampling differs" in planned.checks[1].detail


def test_the_true_values_are_stated(planned):
    assert "The true values are delta = 0.5" in " ".join(planned.assumptions)


def test_the_size_for_a_power_has_that_power(planned):
    assert t_test_chances(planned.size_for(0.85), 0.5, 10)[0] == pytest.approx(0.85, abs=0.03)
    for power, remedy in [(0.999, "Add larger"), (0.1, "Add smaller"), (1, "below 1")]:
        with pytest.raises(dec.InputError, match=remedy):
            planned.size_for(power)


def test_a_stored_analysis_prints_plots_and_gives_sizes(planned, tmp_path):
    loaded = dec.load(planned.save(tmp_path / "design.nc"))
    assert repr(loaded) == repr(planned)
    assert "a chance of 80% at a size of" in repr(loaded)
    assert loaded.size_for(0.8) == planned.size_for(0.8)
    assert loaded.plot().get_xlabel() == "Size"


def test_power_is_for_whichever_hypothesis_is_true():
    found = analyse({"mu": 0}, known_noise(), [40], at={"mu": [0, 0.4]}, threshold=3)
    assert found.truth.sel(size=40).to_series().to_dict() == {0: "H0", 0.4: "H1"}
    null, other = (exact_chances(normal_log_bf10, 40, mu, 0, 3) for mu in (0, 0.4))
    assert_chances(found, np.array([[null[::-1], other]]))


def test_true_values_come_from_the_prior_by_default():
    found = analyse({"mu": 0}, known_noise(), [25], threshold=3)
    assert_chances(found, np.array([exact_chances(normal_log_bf10, 25, 0, 1, 3)]))


def positive(draws):
    return draws["mu"] > 0


def test_a_region_against_an_atom():
    def log_bf10(mean, n):
        return normal_log_bf10(mean, n) + np.log(2) + stats.norm.logcdf(mean * n / np.sqrt(n + 1))

    options = {"at": {"mu": 0.4}, "alternative": positive, "target_mcse": 0.02}
    found = analyse({"mu": 0}, known_noise(), [30], **options)
    assert_chances(found, np.array([exact_chances(log_bf10, 30, 0.4, 0, 10)]), cap=0.02)


def test_the_prior_of_a_region_is_cut_down_to_it():
    def log_bf10(mean, n):
        z = mean * n / np.sqrt(n + 1)
        return stats.norm.logcdf(z) - stats.norm.logcdf(-z)

    found = analyse(lambda d: d["mu"] < 0, known_noise(), [10], threshold=3, target_mcse=0.02)
    means = stats.halfnorm.ppf((np.arange(200) + 0.5) / 200)
    exact = np.mean([exact_chances(log_bf10, 10, mu, 0, 3) for mu in means], axis=0)
    assert_chances(found, exact[None], cap=0.02)


def test_two_atoms_are_a_likelihood_ratio():
    found = analyse({"mu": 0}, known_noise(), [20], alternative={"mu": 0.5})
    exact = exact_chances(lambda mean, n: n * (mean / 2 - 1 / 8), 20, 0.5, 0, 10)
    assert_chances(found, np.array([exact]))


def test_an_equality_of_two_binomial_rates():
    with pm.Model(coords={"arm": ["a", "b"]}) as model:
        odds = pm.Normal("odds", 0, 1, dims="arm")
        pm.Binomial("y", pm.Data("n", 5), logit_p=odds, observed=[1, 2], dims="arm")
    same = dec.Equal(lambda d: d["odds"].sel(arm="a") - d["odds"].sel(arm="b"))
    trials, at = dec.Predict("y", data=lambda n: {"n": n}), {"odds": {"a": -0.5, "b": 0.5}}
    found = analyse(same, model, [60], trials, at=at, target_mcse=0.02)
    grid, counts = np.linspace(-6, 6, 601), np.arange(61)
    table, prior = stats.binom.pmf(counts[:, None], 60, expit(grid)), stats.norm.pdf(grid)
    each = table @ prior / prior.sum()
    bf10 = np.outer(each, each) / (table * prior**2 @ table.T / (prior**2).sum())
    chance = np.outer(*stats.binom.pmf(counts, 60, expit([[-0.5], [0.5]])))
    assert_chances(found, np.array([[chance[bf10 >= 10].sum(), chance[bf10 <= 0.1].sum()]]), 0.02)
    assert "importance sampling" in found.checks[1].detail


@pytest.mark.slow
def test_an_equality_that_is_curved_for_the_sampler_needs_no_fit_of_each_data_set():
    with pm.Model(coords={"arm": ["a", "b"]}) as model:
        rate = pm.Beta("rate", 2, 2, dims="arm")
        pm.Binomial("y", pm.Data("n", 5), rate, observed=[1, 2], dims="arm")
    same = dec.Equal(lambda d: d["rate"].diff("arm"))
    trials = dec.Predict("y", data=lambda n: {"n": n})
    found = analyse(same, model, [300], trials, at={"rate": [0.1, 0.2]}, target_mcse=0.02)
    counts = np.arange(301)
    each, both = betaln(2 + counts, 302 - counts) - betaln(2, 2), counts[:, None] + counts
    bf10 = np.exp(each[:, None] + each - betaln(3 + both, 603 - both) + betaln(3, 3))
    chance = np.outer(*stats.binom.pmf(counts, 300, [[0.1], [0.2]]))
    assert_chances(found, np.array([[chance[bf10 >= 10].sum(), chance[bf10 <= 0.1].sum()]]), 0.02)
    assert "importance sampling" in found.checks[1].detail


def test_counts_whose_number_of_trials_is_the_size_on_any_executor():
    with pm.Model() as model:
        pm.Binomial("y", pm.Data("n", 10), pm.Beta("p", 1, 1), observed=3)
    trials = dec.Predict("y", data=lambda n: {"n": n})
    found = analyse({"p": 0.5}, model, [50], trials, at={"p": 0.7})
    counts = np.arange(51)
    log_bf10 = betaln(counts + 1, 51 - counts) + 50 * np.log(2)
    chance = stats.binom.pmf(counts, 50, 0.7)
    exact = [chance[sign * log_bf10 >= np.log(10)].sum() for sign in (1, -1)]
    assert_chances(found, np.array([exact]))
    with ThreadPoolExecutor(2) as pool:
        again = analyse({"p": 0.5}, model, [50], trials, at={"p": 0.7}, executor=pool)
    pd.testing.assert_frame_equal(again.summary(), found.summary())
    assert model["n"].get_value() == 10


def assert_within_bounds(study, count, exact_of, cuts=None, reach=np.inf):
    data = study.simulate(0, count, stream())
    lower, value, upper = study.factors(data, cuts, stream())
    exact = exact_of(*data.values())
    is_within = (lower - 0.002 <= exact) & (exact <= upper + 0.002)
    assert is_within[abs(exact) < reach].all()
    return value, exact


def test_each_bayes_factor_is_on_the_right_side_of_each_threshold():
    def exact_of(y):
        return t_test_log_bf10(y.mean(axis=1) / stats.sem(y, axis=1), 8)

    study, cuts = study_of({"delta": 0}, t_test(), 8, {}), np.log([1 / 3, 3])
    # Beyond a Bayes factor of three million, nodes miss the ends of this posterior's ridge.
    value, exact = assert_within_bounds(study, 200, exact_of, cuts, reach=15)
    is_clear = abs(exact[:, None] - cuts).min(axis=1) > 0.05
    assert (np.digitize(value, cuts) == np.digitize(exact, cuts))[is_clear].all()


@pytest.mark.parametrize("null", ["mu", "tau"])
def test_each_bayes_factor_of_a_mixed_model(null):
    model, groups = one_way()
    study = study_of({null: 0}, model, 6, {"mu": 0.5, "tau": 0.7}, groups)
    assert_within_bounds(study, 12, lambda y: one_way_log_bf10(y, null))


def test_nodes_that_miss_a_mode_give_way_to_fits():
    with pm.Model(coords={"obs": range(3)}) as model:
        mu = pm.Normal("mu", 0.5, 1)
        pm.Normal("y", 4 * mu**2, 1, observed=np.zeros(3), dims="obs")
    study, grid = study_of({"mu": 0}, model, 30, {"mu": 1}), np.linspace(-3, 3, 6001)

    def exact_of(y):
        ratio = 30 * (np.outer(y.mean(axis=1), 4 * grid**2) - 8 * grid**4)
        return logsumexp(ratio + stats.norm.logpdf(grid, 0.5), axis=1) + np.log(0.001)

    data = study.simulate(0, 2, stream())
    assert study.factors.methods == ["quadrature about each mode"]
    study.factors.check(data, exact_of(*data.values())[:1], stream())
    assert study.factors.methods == ["a fit of each data set"]
    assert_within_bounds(study, 2, exact_of)


def test_a_bambi_model_keeps_its_priors_on_new_rows():
    bambi = pytest.importorskip("bambi")
    priors = {"x": bambi.Prior("Normal", mu=0, sigma=1), "sigma": 1.0}
    model = bambi.Model("y ~ x", pd.DataFrame({"x": [0.0, 1, 3], "y": [1.0, 0, 2]}), priors=priors)
    rows = dec.Predict("y", data=lambda n: pd.DataFrame({"x": np.resize([-1.0, 1], n)}))
    found = analyse({"x": 0}, model, [40], rows, at={"x": 0.5}, target_mcse=0.02)
    assert_chances(found, np.array([exact_chances(normal_log_bf10, 40, 0.5, 0, 10)]), cap=0.02)


def test_a_function_may_build_the_model_for_each_size():
    def build(n):
        with pm.Model() as model:
            x = np.resize([-1.0, 1], n)
            pm.Normal("y", pm.Normal("b", shape=2) @ np.stack([x, x**2]), 1, observed=np.zeros(n))
        return model

    options = {"at": {"b[0]": 0.5}, "target_mcse": 0.02}
    found = analyse({"b[0]": 0}, build, [40], dec.Predict("y"), **options)
    assert_chances(found, np.array([exact_chances(normal_log_bf10, 40, 0.5, 0, 10)]), cap=0.02)
    with pytest.raises(dec.ModelError, match="function that builds the model"):
        analyse(
            {"b[0]": 0}, build(4), [40], dec.Predict("y", coords=lambda n: {"y_dim_0": range(n)})
        )


def test_an_improper_variable_that_matters_needs_a_true_value():
    with pm.Model(coords={"obs": range(3)}) as model:
        sigma = pm.math.exp(pm.Flat("log_sigma"))
        pm.Normal("y", pm.Normal("mu"), sigma, observed=[0, 1, 3], dims="obs")
    with pytest.raises(dec.ModelError, match=r"true value of \['log_sigma'\]"):
        analyse({"mu": 0}, model, [20], at={"mu": 0.5})


def test_only_the_improper_variables_concerned_are_named():
    with pm.Model(coords={"obs": range(12)}) as model:
        sigma = pm.Deterministic("sigma", pm.math.exp(pm.Flat("log_sigma")))
        mean = pm.Flat("level") + pm.Normal("gap") * np.resize([-0.5, 0.5], 12)
        pm.Normal("y", mean, sigma, observed=np.arange(12.0), dims="obs")
    with pytest.raises(dec.ModelError, match=r"true value of \['log_sigma'\]"):
        analyse({"gap": 0}, model, [12], at={"gap": 1})
    found = analyse({"gap": 0}, model, [12], at={"gap": 1, "sigma": 2}, target_mcse=0.1)
    idle = [note for note in found.assumptions if "does not change" in note]
    assert idle == ["The true value of 'level' does not change the Bayes factor."]


@pytest.mark.slow
def test_memory_does_not_grow_as_draws_times_rows():
    tracemalloc.start()
    found = analyse({"mu": 0}, known_noise(), [20_000], at={"mu": 0.03}, target_mcse=0.05)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 250e6
    assert_chances(found, [exact_chances(normal_log_bf10, 20_000, 0.03, 0, 10)], cap=0.05)


def test_data_sets_too_large_for_memory_are_refused():
    with pytest.raises(dec.LimitError, match=r"4\.0 GB.*max_rows"):
        analyse({"mu": 0}, known_noise(), [10**6])
    with pytest.raises(dec.LimitError, match="max_rows=5"):
        analyse({"mu": 0}, lambda n: known_noise(np.zeros(n)), [6], dec.Predict("y"), max_rows=5)


@pytest.mark.filterwarnings("ignore:Data in y contains missing")
def test_missing_values_are_refused_with_their_remedy():
    with pytest.raises(dec.ModelError, match="rows that have none"):
        analyse({"mu": 0}, known_noise(np.array([0, np.nan, 1])), [10])


def test_observations_that_the_model_reads_are_refused():
    with pm.Model(coords={"obs": range(3)}) as model:
        y = pm.Data("past", [0.0, 1, 3], dims="obs")
        pm.Normal("y", pm.Normal("mu", 0, y.std()), 1, observed=y, dims="obs")
    with pytest.raises(dec.ModelError, match="reads 'past'"):
        analyse({"mu": 0}, model, [20])


def test_a_size_that_would_change_nothing_is_refused():
    with pm.Model(coords={"obs": range(3)}) as model:
        pm.Normal("y", pm.Normal("mu"), 1, observed=[0, 1, 3])
    with pytest.raises(dec.InputError, match="would change no data"):
        analyse({"mu": 0}, model, [20])


def test_new_observations_set_the_size_even_of_a_fixed_shape():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), 1, observed=pm.Data("seen", np.zeros(3)), shape=3)
    zeros = dec.Predict("y", data=lambda n: {"seen": np.zeros(n)})
    assert (
        study_of({"mu": 0}, model, 9, {}, zeros).simulate(0, 2, stream())["y_simulated"].size == 18
    )


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"target_mcse": 1e-5}, dec.LimitError, r"about [\d,]+ minutes"),
        ({"sizes": [20, 50_000_000]}, dec.LimitError, r"about [\d,]+ minutes"),
        ({"sizes": [10.5]}, dec.InputError, "whole numbers"),
        ({"threshold": 0.1}, dec.InputError, "above 1"),
        ({"experiment": dec.Predict("y")}, dec.InputError, "function of the size"),
        ({"experiment": dec.Predict("mu", coords=ROWS.coords)}, dec.InputError, "observed"),
        ({"at": {"nu": 1}}, dec.InputError, "not a parameter"),
    ],
)
def test_refusals(options, error, words):
    with pytest.raises(error, match=words):
        analyse({"mu": 0}, known_noise(), **{"sizes": [20]} | options)


def test_under_the_null_no_stopping_rule_reaches_k_more_than_once_in_k():
    """The t-test at every look of 2,000 studies, beside a p-value that is watched likewise."""
    y, looks, model = stream().normal(size=(2000, 64)), [4, 8, 16, 32, 64], t_test()
    cuts, highest, least_p = np.log([1.5, 3, 10]), np.full(len(y), -np.inf), np.ones(len(y))
    for n in looks:
        factors = study_of({"delta": 0}, model, n, {"delta": 0}).factors
        highest = np.maximum(highest, factors({"y_simulated": y[:, :n]}, cuts, stream())[1])
        least_p = np.minimum(least_p, stats.ttest_1samp(y[:, :n], 0, axis=1).pvalue)
    reached = (highest[:, None] >= cuts).mean(axis=0)
    assert (reached <= np.exp(-cuts)).all()
    assert (reached > np.exp(-cuts) / 10).all()
    assert (least_p < 0.1).mean() > 0.2


def in_units(centre, unit):
    with pm.Model(coords={"obs": range(3)}) as model:
        mu = pm.Normal("mu", centre, unit)
        pm.Normal("y", mu, unit, observed=np.full(3, centre), dims="obs")
    return model


@pytest.mark.parametrize(("centre", "unit"), [(0.0, 1e-12), (1e6, 1e-3)])
@pytest.mark.parametrize("is_equality", [False, True])
def test_only_rounding_counts_as_the_null_in_any_units(centre, unit, is_equality):
    null = dec.Equal(lambda d: d["mu"], centre) if is_equality else {"mu": centre}
    at = {"mu": centre + unit * np.arange(-0.3, 0.15, 0.1)}
    plan = Plan(null, None, ROWS, at, in_units(centre, unit), Settings(None, None, 0.03))
    assert PlannedStudy(plan, 10, ()).truths == ["H1", "H1", "H1", "H0", "H1"]


def test_a_model_in_single_precision():
    with pytensor.config.change_flags(floatX="float32"):
        found = analyse({"mu": 0.1}, in_units(0.1, 1.0), [40], at={"mu": [0.1, 0.6]})
    assert found.truth.values.tolist() == [["H0", "H1"]]
    power, _ = exact_chances(normal_log_bf10, 40, 0.5, 0, 10)
    assert_near(found.power[0, 1], found.mcse[0, 1], power, cap=0.01)


def test_a_region_in_huge_units_needs_no_fit_of_each_data_set():
    study = study_of(lambda d: d["mu"] < 0, in_units(0.0, 1e13), 10, {"mu": 5e12})
    assert "importance sampling" in study.factors.methods[0]


TRIALS = dec.Predict("y", data=lambda n: {"trials": n})


def events(lower=0.0):
    with pm.Model() as model:
        pm.Binomial("y", pm.Data("trials", 5), pm.Uniform("p", lower, 1), observed=3)
    return model


def test_a_true_value_beyond_the_prior_is_neither_hypothesis():
    study = study_of({"p": 0.5}, events(0.5), 20, {"p": [0.4, 0.5, 0.7, 1.0]}, TRIALS)
    assert study.truths == ["neither", "H0", "H1", "H1"]
    with pm.Model() as model:
        pm.Binomial("y", pm.Data("trials", 5), pm.DiscreteUniform("k", 1, 5) / 10, observed=3)
    assert study_of({"k": 1}, model, 20, {"k": [3, 7]}, TRIALS).truths == ["H1", "neither"]


def test_one_event_refutes_a_rate_of_zero():
    found = analyse({"p": 0}, events(), [5, 200], TRIALS, at={"p": 0.1}, target_mcse=0.02)
    assert_chances(found, np.array([[1 - 0.9**5, 0], [1, 0]]), cap=0.02)


def test_data_are_impossible_only_if_they_are_so_whatever_the_other_parameters():
    with pm.Model(coords={"obs": range(2)}) as model:
        start, width = pm.Normal("start", 0, 5), pm.Exponential("width", 0.1)
        pm.Uniform("y", start, start + width, observed=[1.0, 2.0], dims="obs")
    factors = study_of({"start": 0}, model, 2, {"start": 8, "width": 1}).factors
    assert factors.ruled_out({"y_simulated": np.array([[8.2, 8.9]])}) == []
    assert factors.ruled_out({"y_simulated": np.array([[-0.1, 0.5]])}) == [0]


def test_a_hypothesis_under_which_no_data_are_possible_is_refused():
    with pytest.raises(dec.ModelError, match="no data are possible"):
        analyse({"p": 50}, events(), [20], TRIALS, at={"p": 0.6})


@pytest.fixture(scope="module")
def far_apart():
    return analyse({"mu": 0}, known_noise(), [4, 100], at={"mu": 0}, threshold=3, target_mcse=0.02)


def test_the_error_of_a_size_counts_its_interpolation(far_apart):
    exact = next(n for n in range(10, 100) if exact_chances(normal_log_bf10, n, 0, 0, 3)[1] > 0.8)
    size = next(cell for cell in far_apart.content().conclusion if hasattr(cell, "mcse"))
    assert abs(size.value - exact) < 2 * size.mcse
    with pytest.raises(dec.InputError, match="Add sizes about"):
        far_apart.size_for(0.8)


def test_the_figure_crosses_the_usual_power_at_the_size_in_the_headline(far_apart):
    size = next(cell for cell in far_apart.content().conclusion if hasattr(cell, "mcse"))
    line = far_apart.chart().curves[0]
    assert np.interp(0.8, line.y, line.x) == pytest.approx(size.value, rel=1e-3)


def test_an_exposure_need_not_be_whole(tmp_path):
    with pm.Model() as model:
        pm.Poisson("k", pm.Gamma("rate", 3, 2) * pm.Data("years", 4.0), observed=5)
    sizes, counts = np.array([0.5, 12.5, 30.25, 60]), np.arange(400)[:, None]
    experiment = dec.Predict("k", data=lambda years: {"years": years})
    found = analyse({"rate": 1}, model, sizes, experiment, at={"rate": 1.6})
    log_bf10 = stats.nbinom.logpmf(counts, 3, 2 / (2 + sizes)) - stats.poisson.logpmf(counts, sizes)
    exact = (stats.poisson.pmf(counts, 1.6 * sizes) * (log_bf10 >= np.log(10))).sum(axis=0)
    assert (abs(found.power - exact) < 4 * found.mcse).all()
    assert found.mcse.max() <= 0.01
    assert 30.25 < found.size_for(0.8) < 60
    assert found.size_for(0.8) % 1
    assert "30.25" in repr(dec.load(found.save(tmp_path / "design.nc")))
    with pytest.raises(dec.InputError, match="above 0"):
        analyse({"rate": 1}, model, [-0.5, 2], experiment)


def test_a_number_of_trials_must_be_whole():
    with pm.Model() as model:
        pm.Binomial("y", pm.Data("n", 10.0), pm.Beta("p", 1, 1), observed=3)
    with pytest.raises(dec.ModelError, match=r"10\.5 trials"):
        analyse({"p": 0.5}, model, [10.5, 40], dec.Predict("y", data=lambda n: {"n": n}))
