"""Draws in any shape give the same evidence, and draws of anything else are refused."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import special, stats

import pmdecide as dec
from pmdecide.draws import container, group
from pmdecide.evidence.points import doubt_about, posterior_points
from pmdecide.model.audit.audited import audit
from tests.evidence.common import as_draws, assert_right, build, evidence
from tests.harness import assert_near

N = pm.Normal
COORDS = {"site": ["north", "east", "west"], "year": [2021, 2019, 2020]}
Y = np.array([[0.5, -1, 2], [3, 0, -2], [1, 1.5, -0.5]])
COUNTS = np.array([3, 7, 1])
EXACT = (
    stats.norm.logpdf(Y, 0, 5**0.5).sum()
    + stats.dirichlet_multinomial.logpmf(COUNTS, np.ones(3), 11)
    + stats.nbinom.logpmf(4, 2, 0.5)
)
QUIET = {"cores": 1, "random_seed": 1, "progressbar": False}


def conjugate(width=2.0):
    with pm.Model(coords=COORDS) as model:
        level = N("level", 0, width, dims=("site", "year"))
        N("y", level, pm.Data("noise", 1.0), observed=pm.Data("data", Y), dims=("site", "year"))
        pm.Multinomial(
            "votes", 11, pm.Dirichlet("shares", np.ones(3), dims="site"), observed=COUNTS
        )
        pm.Poisson("events", pm.Gamma("rate", 2, 1), observed=4)
    return model


def exact_draws(seed=0):
    rng, size, dims = np.random.default_rng(seed), (4, 500), ("chain", "draw")
    variables = {
        "level": ((*dims, "site", "year"), rng.normal(0.8 * Y, 0.8**0.5, (*size, 3, 3))),
        "shares": ((*dims, "site"), rng.dirichlet(COUNTS + 1, size)),
        "rate": (dims, rng.gamma(6, 0.5, size)),
    }
    return xr.Dataset(variables, COORDS | {"chain": range(4), "draw": range(500)})


DRAWS = exact_draws()


@pytest.fixture(scope="module")
def model():
    return conjugate()


def with_density(model, name="lp", sign=1, **more):
    audited = audit(model)
    points = posterior_points(audited, DRAWS, check=False)
    stored = audited.target.log_density(points.reshape(2000, -1)).reshape(4, 500)
    statistics = as_draws(**{name: sign * stored, "tree_depth": np.ones((4, 500))} | more)
    statistics = statistics.assign_coords(chain=DRAWS.chain, draw=DRAWS.draw)
    return container({"posterior": DRAWS, "sample_stats": statistics})


@pytest.mark.parametrize(
    "rearrange",
    [
        lambda d: d.transpose("year", "draw", "site", "chain"),
        lambda d: d.sortby(["site", "year"]),
        lambda d: d.isel(draw=np.random.default_rng(0).permutation(500), chain=[2, 0, 3, 1]),
        lambda d: d.stack(sample=("chain", "draw")),
        lambda d: d.assign_coords(year=d.year.astype(str)),
        lambda d: d.drop_vars(["site", "year", "chain", "draw"]),
        lambda d: d.assign(extra=d["rate"] * np.nan),
        lambda d: d.chunk(draw=100),
        lambda d: container({"posterior": d}),
    ],
)
def test_the_same_draws_give_the_same_points(model, rearrange):
    expected = posterior_points(audit(model), DRAWS, check=False)
    found = posterior_points(audit(model), rearrange(DRAWS), check=False)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    "select",
    [
        lambda d: d,
        lambda d: d.isel(draw=slice(None, None, 3)),
        lambda d: d.isel(draw=slice(200, None), chain=[1, 3]),
        lambda d: d.isel(chain=2),
        lambda d: d.astype(np.float32),
    ],
    ids=["all", "thinned", "sliced", "one chain", "float32"],
)
def test_part_of_the_draws_with_all_of_their_statistics(model, select):
    statistics = group(with_density(model), "sample_stats")
    idata = container({"posterior": select(DRAWS), "sample_stats": statistics})
    assert_right(evidence(model, idata), EXACT)


@pytest.mark.parametrize("form", ["netcdf", "zarr"])
def test_draws_read_back_from_a_file(model, form, tmp_path):
    groups = {name: group(with_density(model), name) for name in ("posterior", "sample_stats")}
    getattr(xr.DataTree.from_dict(groups), f"to_{form}")(tmp_path / "draws")
    with xr.open_datatree(tmp_path / "draws", engine="zarr" if form == "zarr" else None) as read:
        found = posterior_points(audit(model), read)
    np.testing.assert_array_equal(found, posterior_points(audit(model), DRAWS))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda d: d.drop_vars("rate"), "lack the free variable 'rate'"),
        (lambda d: d.isel(site=[0, 1]), "2 values along 'site'"),
        (lambda d: d.assign_coords(site=["a", "b", "c"]), "labels .* along 'site'"),
        (lambda d: d.assign(rate=d["rate"].where(d.draw != 7)), "'rate' hold NaN"),
        (lambda d: d.assign(rate=d["rate"].where(d.draw != 7, 0)), "'rate' .* rounded to its edge"),
        (lambda d: d.assign(level=d["level"].mean("year")), "'level' have dimensions"),
        (lambda d: d.isel(draw=slice(5)), "Sample more"),
        (lambda d: d.assign(rate=d["rate"] * 1.15), "'rate' are out of balance"),
        (lambda d: d.assign(level=(d["level"] - 0.8 * Y) * 0.8 + 0.8 * Y), "'level' are out of"),
        (lambda d: d.assign(level=(d["level"] - 0.8 * Y) * 5**0.5), "'level' are out of"),
    ],
)
def test_unusable_draws_are_refused(model, spoil, cause):
    with pytest.raises(dec.DrawsError, match=cause):
        evidence(model, spoil(DRAWS))


def test_true_draws_are_not_refused(model):
    for seed in range(30):
        assert posterior_points(audit(model), exact_draws(seed)).shape == (4, 500, 12)


def test_mean_field_draws_are_refused_though_their_margins_are_right():
    model = build(lambda: pm.MvNormal("x", np.zeros(2), [[1, 0.6], [0.6, 1]]))
    with pytest.raises(dec.DrawsError, match="variational"):
        evidence(model, as_draws(x=np.random.default_rng(0).normal(0, 0.8, (4, 500, 2))))


@pytest.mark.parametrize(("name", "sign"), [("lp", 1), ("logp", 1), ("lp", -1)])
def test_the_stored_density_shows_a_slight_edit(model, name, sign):
    idata = with_density(model, name, sign)
    assert posterior_points(audit(model), idata).size
    with pytest.raises(dec.DrawsError, match="differs from the one that the sampler stored"):
        posterior_points(audit(conjugate(width=2.01)), idata)


def test_a_density_stored_in_mid_sweep_is_ignored(model):
    stale = with_density(conjugate(width=1.5), accepted=np.ones((4, 500)))
    assert posterior_points(audit(model), stale).size


def test_a_step_that_leaves_no_statistic_is_no_reason_to_refuse(model):
    idata, audited = with_density(model), audit(model)
    before = DRAWS.assign(rate=DRAWS["rate"].roll(draw=1))
    points = posterior_points(audited, before, check=False).reshape(2000, -1)
    group(idata, "sample_stats")["lp"].values[:] = audited.target.log_density(points).reshape(4, -1)
    assert_right(evidence(model, idata), EXACT)
    with pytest.raises(dec.DrawsError):
        evidence(conjugate(width=1.5), idata)


def test_variables_added_for_prediction_change_nothing():
    model = conjugate()
    idata = with_density(model)
    with model:
        ahead = N("ahead", model["level"].sum(), 1e-6, shape=30)
        pm.Deterministic("total", ahead.sum() + pm.Poisson("visits", abs(ahead[0])))
    result = evidence(model, idata)
    assert_right(result, EXACT)
    assert "No data depend on 'ahead', so it is left out." in result.assumptions
    test = dec.bayes_factor(idata, {"rate": 2.0}, model=model, random_seed=1, progressbar=False)
    exact = stats.nbinom.logpmf(4, 2, 0.5) - stats.poisson.logpmf(4, 2)
    assert_near(test.log_bf10, test.mcse, exact, cap=0.01, known_to=1e-5)
    with pytest.raises(dec.DrawsError, match="lack the free variable 'rate'"):
        evidence(model, DRAWS.drop_vars("rate"))


@pytest.mark.parametrize("change", [{"data": Y + 0.01}, {"noise": 1.01}])
def test_changed_data_are_named(change):
    model = conjugate()
    stored = xr.Dataset({"data": (("site", "year"), Y), "noise": 1.0})
    idata = container({"posterior": DRAWS, "constant_data": stored})
    pm.set_data(change, model=model)
    with pytest.raises(dec.DrawsError, match=f"The data '{next(iter(change))}' have changed"):
        evidence(model, idata)


def test_a_few_divergences_are_no_reason_to_sample_again():
    def doubt(count):
        diverging = as_draws(diverging=np.arange(4000).reshape(4, -1) < count)
        return doubt_about(container({"posterior": DRAWS, "sample_stats": diverging}))

    assert (doubt(20), doubt(21)) == ("", "the sampler had 21 divergences")


def test_a_tail_that_the_sampler_could_not_reach_is_restored():
    model = build(lambda: pm.Binomial("y", 10, pm.Beta("p", 0.05, 0.05), observed=10))
    p = np.random.default_rng(0).beta(10.05, 0.05, 4000)
    posterior = as_draws(p=p[p < 1 - 2e-16][:2000].reshape(4, 500))
    diverging = as_draws(diverging=np.arange(2000).reshape(4, -1) % 5 == 0)
    result = evidence(model, container({"posterior": posterior, "sample_stats": diverging}))
    assert_right(result, special.betaln(10.05, 0.05) - special.betaln(0.05, 0.05))
    assert "400 divergences" in repr(result)


@pytest.mark.parametrize("stored_in", ["posterior", "unconstrained_posterior"])
def test_draws_rounded_to_an_edge_are_read_from_the_samplers_coordinates(stored_in):
    model = build(lambda: pm.Beta("p", 0.1, 0.1))
    rng, size = np.random.default_rng(0), (2, 4, 500)
    log_odds = np.subtract(*np.log(rng.gamma(1.1, size=size)) - rng.exponential(10, size))
    groups = {"posterior": as_draws(p=special.expit(log_odds))}
    with pytest.raises(dec.DrawsError, match="include_transformed"):
        evidence(model, container(groups))
    groups[stored_in] = as_draws(p_logodds__=log_odds).assign(groups.get(stored_in, {}))
    assert_right(evidence(model, container(groups)), 0.0)


def test_a_bound_is_taken_from_the_same_draw():
    model = build(lambda: pm.Uniform("x", 0, pm.Gamma("top", 3, 1)))
    top, share = np.random.default_rng(0).uniform(0.1, 0.9, (2, 1, 9))
    points = posterior_points(audit(model), as_draws(top=top, x=top * share), check=False)
    np.testing.assert_allclose(points, np.dstack([np.log(top), special.logit(share)]))


SAMPLERS = {
    "PyMC's NUTS": lambda m: pm.sample(nuts_sampler="pymc", chains=2, **QUIET),
    "nutpie": lambda m: pm.sample(nuts_sampler="nutpie", chains=2, **QUIET),
    "nutpie itself": lambda m: (nutpie := __import__("nutpie")).sample(
        nutpie.compile_pymc_model(m), chains=2, cores=1, seed=1, progress_bar=False
    ),
    "NumPyro": lambda m: pm.sample(nuts_sampler="numpyro", chains=2, **QUIET),
    "Hamiltonian": lambda m: pm.sample(step=pm.HamiltonianMC(), chains=2, **QUIET),
    "compound": lambda m: pm.sample(step=pm.Metropolis([m["rate"]]), chains=2, **QUIET),
    "two NUTS steps": lambda m: pm.sample(
        step=[pm.NUTS([m["rate"]]), pm.NUTS([m["level"], m["shares"]])], chains=2, **QUIET
    ),
    "slice": lambda m: pm.sample(step=pm.Slice(), chains=2, **QUIET),
    "differential evolution": lambda m: pm.sample(5000, step=pm.DEMetropolisZ(), chains=2, **QUIET),
    "SMC": lambda m: pm.sample_smc(1000, chains=2, **QUIET),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLERS)
def test_samplers(model, name):
    with model:
        idata = SAMPLERS[name](model)
    assert_right(evidence(model, idata), EXACT)
    with pytest.raises(dec.DrawsError):
        evidence(conjugate(width=1.0), idata)


IMPOSTORS = {
    "ADVI": lambda: pm.fit(20_000, random_seed=1, progressbar=False).sample(2000, random_seed=1),
    "prior": lambda: group(pm.sample_prior_predictive(2000, random_seed=1), "prior"),
    "some variables": lambda: pm.sample(100, tune=100, var_names=["level"], chains=2, **QUIET),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", IMPOSTORS)
def test_what_pymc_returns_that_is_no_posterior(model, name):
    with model:
        idata = IMPOSTORS[name]()
    with pytest.raises(dec.DrawsError, match=r"variational|lack the free variable"):
        evidence(model, idata)


def test_a_laplace_approximation_is_known_by_its_group(model):
    fit = xr.Dataset({"mean_vector": ("rows", np.zeros(12))})
    with pytest.raises(dec.DrawsError, match="Laplace"):
        evidence(model, container({"posterior": DRAWS, "fit": fit}))
