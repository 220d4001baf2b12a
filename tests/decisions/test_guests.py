"""A user's function can't spoil the draws or the answer, and weights follow their draws."""

import itertools
from contextlib import suppress
from copy import deepcopy

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import pmdecide as dec
from pmdecide.decisions.formulation import objective
from pmdecide.decisions.inputs import sample
from pmdecide.draws import Guarded
from tests.decisions.common import SAMPLES, SHAPE, assert_within_error, dataset, normal, squared

PAIR = {"part": ["a", "b"]}


def in_place(d, a):
    error = d["x"]
    error -= a
    return error**2


def centred_in_place(d):
    d["x"].values[:] -= 1
    return d["x"]


@pytest.mark.parametrize(
    ("loss", "actions", "best"),
    [
        (in_place, [2, 3, 4], 3),
        (in_place, dec.Continuous(0, 9), 3),
        (dec.losses.squared(centred_in_place), None, 2),
    ],
)
def test_a_loss_that_works_in_place_is_right_and_changes_nothing(loss, actions, best):
    draws = normal(mean=3, shape=(2, 500))
    assert dec.decide(draws, loss, actions).action == pytest.approx(best, abs=0.1)
    assert draws.identical(normal(mean=3, shape=(2, 500)))


def test_a_constraint_that_works_in_place_does_not_move_the_action():
    def room(a):
        a *= 2
        return 4 - a.sum()

    actions = dec.Continuous(0, 9, coords=PAIR, constraints=room)
    found = dec.decide(
        normal(mean=3, shape=(2, 50)), lambda d, a: squared(d, a).sum("part"), actions
    )
    np.testing.assert_allclose(found.action, 1, atol=1e-5)


def test_large_counts_do_not_wrap_round():
    draws = dataset(x=np.random.default_rng(0).poisson(4e9, SHAPE))
    found = dec.decide(draws, squared, dec.Integer(0, 10**10))
    assert found.action == round(draws["x"].values.mean())
    assert found.expected_loss == pytest.approx(draws["x"].values.var())


@pytest.mark.parametrize("power", [lambda a: a**4, lambda a: np.power(a, 4)])
@pytest.mark.parametrize("upper", [10**6, None])
def test_large_actions_do_not_wrap_round(power, upper):
    found = dec.decide(
        normal(3, 3), lambda d, a: power(a) - 1e6 * d["x"] * a, dec.Integer(0, upper)
    )
    assert found.action == 91


def test_whole_actions_still_index_and_count():
    prices = [5.0, 1.0, 3.0]
    found = dec.decide(normal(), lambda d, a: d["x"] + sum(prices[:a]) - 4 * a, dec.Integer(0, 3))
    assert found.action == 3


@pytest.mark.parametrize("actions", [[2, 3, 4], dec.Continuous(0, 9)])
@pytest.mark.parametrize(
    "noise",
    [
        lambda rng, x: rng.normal(),
        lambda rng, x: rng.normal() + rng.normal(size=x.shape),
        lambda rng, x: rng.poisson(1),
    ],
)
def test_one_random_number_for_all_draws_is_refused(noise, actions):
    rng = np.random.default_rng(0)
    with pytest.raises(dec.LossError, match="one random number for all the draws"):
        dec.decide(normal(mean=3), lambda d, a: squared(d, a + noise(rng, d["x"])), actions)


def test_a_random_number_for_each_draw_is_averaged():
    rng = np.random.default_rng(0)
    found = dec.decide(
        normal(mean=3), lambda d, a: squared(d, a + rng.normal(size=d["x"].shape)), [2, 3, 4]
    )
    assert found.action == 3
    assert_within_error(found.expected_loss, found.mcse, 2, cap=0.06)


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
@pytest.mark.parametrize("per", ["part", None])
def test_every_action_meets_the_same_noise(make, per):
    rng, parts = make(1), {"part": ["a", "b"]}
    draws = dataset(parts, x=np.random.default_rng(0).normal([3, 6], 1, (*SHAPE, 2)))

    def loss(d, a):
        each = (d["x"] + rng.normal(size=d["x"].shape) - a) ** 2
        return each if per else each.sum("part")

    found = dec.decide(draws, loss, dec.Continuous(0, 9, coords=parts), per=per)
    assert_within_error(found.action, found.action_mcse, [3, 6], cap=0.04)
    np.testing.assert_allclose(found.action_mcse, np.sqrt(2 / np.prod(SHAPE)), rtol=0.5)
    untouched = deepcopy(rng)
    near = found.evaluate(found.action + 0.01)
    assert np.sum(near.regret) == pytest.approx(2e-4, rel=0.01)
    assert rng.random() == untouched.random()


def test_a_noisy_list_repeats_its_headline():
    rng = np.random.default_rng(1)
    found = dec.decide(normal(), lambda d, a: squared(d, a + rng.normal(size=d["x"].shape)), [0, 2])
    assert found.evaluate(found.action).expected_loss == found.expected_loss


@pytest.mark.parametrize("spill", [0, 1])
def test_noise_is_not_taken_for_coupled_units(spill):
    rng, parts = np.random.default_rng(1), {"part": ["a", "b"]}
    draws = dataset(parts, p=np.broadcast_to([0.5, 0.8], (*SHAPE, 2)))

    def loss(d, booked):
        shown = d["p"].copy(data=rng.binomial(booked, d["p"]))
        return (shown - 40.25) ** 2 + 100 * spill * booked.sum()

    if spill:
        with pytest.raises(dec.LossError, match="depends on the action of another"):
            dec.decide(draws, loss, dec.Integer(40, 90), per="part")
    else:
        found = dec.decide(draws, loss, dec.Integer(40, 90), per="part")
        np.testing.assert_allclose(found.action, [80, 50], atol=2)


def test_a_search_refuses_noise_that_cannot_be_replayed():
    seeds = itertools.count()

    def loss(d, a):
        return squared(d, a + np.random.default_rng(next(seeds)).normal(size=d["x"].shape))

    with pytest.raises(dec.LossError, match="other random numbers at each call"):
        dec.decide(normal(), loss, dec.Continuous(-9, 9))


def test_identifiers_are_not_rounded():
    ids = [2**60 + 1, 2**60 + 2]
    is_second = np.random.default_rng(0).random(SHAPE) < 0.7
    found = dec.decide(dataset(k=np.array(ids)[1 * is_second]), lambda d, a: d["k"] != a, ids)
    assert (found.action, found.expected_loss) == (ids[1], pytest.approx(1 - is_second.mean()))


@pytest.mark.parametrize("is_loaded", [False, True])
def test_draws_from_a_file_are_guarded_once_loaded_and_not_read_before(tmp_path, is_loaded):
    normal().assign(other=lambda d: d["x"] + 1).to_netcdf(tmp_path / "draws.nc")
    with xr.open_dataset(tmp_path / "draws.nc") as draws:
        draws = draws.load() if is_loaded else draws
        lent = Guarded(lambda d: d)(draws)
        assert ("values with dtype" in repr(lent["other"])) != is_loaded
        assert lent["x"].values.flags.writeable != is_loaded


def test_weights_on_repeated_labels_are_not_mixed_up():
    draws = normal().assign_coords(chain=[0, 1, 0, 1], draw=range(SHAPE[1]))
    found = dec.decide(draws, dec.losses.squared("x"), weights=tilt(draws).T)
    assert found.action == tilted_mean(draws)
    with pytest.raises(dec.DrawsError, match="its own label"):
        dec.decide(draws, dec.losses.squared("x"), weights=tilt(draws).sortby("chain"))


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("whole", [False, True])
def test_a_loss_that_combines_draws_gets_all_of_them(monkeypatch, is_large, whole):
    def loss(d, a):
        return a + 0 * d["x"] + xr.where((d["x"] > a).mean(SAMPLES) > 0.05, np.inf, 0)

    monkeypatch.setattr(objective, "TILE_CELLS", 2**15)
    if is_large:
        monkeypatch.setattr(sample, "RESIDENT_BYTES", 10_000)
        monkeypatch.setattr(sample, "BLOCK_BYTES", 5_000)
    demand = np.random.default_rng(0).lognormal(4, 0.3, SHAPE)
    demand = demand.astype(int) if whole else demand
    found = dec.decide(dataset(x=demand), loss, range(70, 500))
    assert found.action == np.ceil(np.quantile(demand, 0.95, method="inverted_cdf"))


@pytest.mark.parametrize("actions", [list(np.arange(-100, 300) / 100), dec.Continuous(-1, 3)])
@pytest.mark.parametrize(
    ("extra", "is_left_out"),
    [
        (lambda x, a: 20 * (x > a).mean(SAMPLES), False),
        (lambda x, a: 1000.0 * ((x > a).mean(SAMPLES) > 0.05), True),
        (lambda x, a: xr.where((x > a).mean(SAMPLES) > 0.05, np.inf, 0), True),
        (lambda x, a: 20 * (x > a), False),
        (lambda x, a: (a - 1) ** 2 * (x - x.mean(SAMPLES)) ** 2, False),
        (lambda x, a: x.copy(data=np.random.default_rng(1).poisson(np.exp(x))), False),
    ],
)
def test_an_error_that_is_left_out_fails_a_check(actions, extra, is_left_out):
    found = dec.decide(normal(), lambda d, a: a + 0 * d["x"] + extra(d["x"], a), actions)
    assert ("!!  Combined draws" in str(found)) == is_left_out
    assert ("subject_to" in str(found)) == is_left_out


def test_the_error_of_a_statistic_of_all_the_draws_is_counted():
    def loss(d, a):
        return a * d["x"].std(SAMPLES) + 0 * d["x"]

    assert dec.decide(normal(), loss, [1, 2]).mcse == pytest.approx(8000**-0.5, rel=0.25)


@pytest.mark.parametrize("wrap", [np.asarray, lambda x: xr.DataArray(x, dims=SAMPLES)])
def test_a_sample_of_another_length_is_explained(wrap):
    with pytest.raises(dec.LossError, match="sizes do not match"):
        dec.decide(normal(), lambda d, a: a * (d["x"] - wrap(np.ones((4, 500)))), [0, 1])


@pytest.mark.parametrize(
    "experiment",
    [
        lambda d, size, rng: d["x"] + rng.normal(size=SHAPE),
        lambda d, size, rng: rng.normal(d["x"], 1, SHAPE),
        lambda d, size, rng: rng.normal(d["x"], 1, np.prod(SHAPE)),
        lambda d, size, rng: rng.normal(d["x"]).reshape(SHAPE),
        lambda d, size, rng: stats.norm.rvs(d["x"], size=SHAPE, random_state=rng),
    ],
)
def test_an_experiment_that_counts_on_all_the_draws_is_told_how_to_get_their_shape(experiment):
    decision = dec.decide(normal(), lambda d, a: a * d["x"], [0, 1])
    with pytest.raises(dec.LossError, match=r"only some of them.*draws\[name\]\.shape"):
        dec.value_of_information(decision, experiment=experiment, sizes=[1], random_seed=1)


def test_weights_whose_own_tail_is_too_heavy_are_blamed_and_not_the_loss():
    draws = normal()
    weights = 1 / stats.norm.sf(draws["x"] - draws["x"].mean()) ** 1.5
    with pytest.raises(dec.LossError, match="very large weights"):
        dec.decide(draws, lambda d, a: a * np.tanh(d["x"] - 1), [-1, 1], weights=weights)


@pytest.mark.parametrize("sigma", [1.5, 2])
def test_errors_hold_where_the_draws_lack_the_largest_weights(sigma):
    """The weights shift a standard normal by `sigma`, and leave its variance at 1."""
    for seed in range(45):
        x = np.random.default_rng(seed).normal(size=4000)
        with suppress(dec.LossError):
            found = dec.decide({"x": x}, dec.losses.squared("x"), weights=np.exp(sigma * x))
            assert abs(found.expected_loss - 1) < 4 * found.mcse
            assert abs(found.action - sigma) < 4 * found.action_mcse


def test_weights_without_a_mean_are_refused_for_a_bounded_loss_too():
    draws = normal()
    with pytest.raises(dec.LossError, match="very large weights"):
        dec.decide(draws, dec.losses.zero_one("x", 1), weights=np.exp(3 * draws["x"]))


def test_bounded_weights_widen_no_error_however_uneven():
    draws = normal()
    weights = np.exp(-(((draws["x"] - 1) / 0.04) ** 2) / 2)
    found = dec.decide(draws, dec.losses.squared("x"), weights=weights)
    plain = np.linalg.norm(weights * (draws["x"] - found.action)) / float(weights.sum())
    assert found.action_mcse == pytest.approx(plain, rel=0.15)
    assert all(check.passed for check in found.checks)


def test_a_huge_vector_is_refused_before_the_loss_is_called():
    actions = dec.Continuous(0, 9, coords={"part": np.arange(10**5)})
    with pytest.raises(dec.LimitError, match="100,000 components"):
        dec.decide(normal(), lambda d, a: pytest.fail("called"), actions)


DRAWS = normal(shape=(4, 100)).assign_coords(chain=range(4), draw=range(100))
SHUFFLE = np.random.default_rng(0).permutation(400)
LAYOUTS = {
    "plain": DRAWS,
    "transposed": DRAWS.transpose(),
    "reversed": DRAWS.isel(draw=slice(None, None, -1)),
    "thinned": DRAWS.isel(draw=slice(None, None, 2)),
    "one chain": DRAWS.sel(chain=0),
    "stacked": DRAWS.stack(sample=SAMPLES),
    "shuffled": DRAWS.stack(sample=SAMPLES).isel(sample=SHUFFLE),
    "subset": DRAWS.stack(sample=SAMPLES).isel(sample=SHUFFLE[:250]),
    "resampled": DRAWS.stack(sample=SAMPLES).isel(sample=SHUFFLE // 2 * 2),
    "reloaded": DRAWS.stack(sample=SAMPLES).isel(sample=SHUFFLE).reset_index("sample"),
    "unlabelled": DRAWS.drop_vars(SAMPLES).transpose(),
}


def tilt(draws):
    return np.exp(draws["x"] / 2)


def tilted_mean(draws):
    return pytest.approx(np.average(draws["x"], weights=tilt(draws)))


def estimate(draws, weights=None):
    return dec.decide(draws, dec.losses.squared("x"), weights=weights)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_labelled_weights_follow_their_draws(layout):
    draws = LAYOUTS[layout]
    plain = estimate(draws)
    assert estimate(draws, tilt(draws)).action == tilted_mean(draws)
    assert plain.repeat(weights=tilt(draws)).action == tilted_mean(draws)
    assert plain.repeat(weights=tilt(plain.draws)).action == tilted_mean(draws)
    if layout != "one chain":
        for other in ("plain", "reversed", "shuffled"):
            assert estimate(draws, tilt(LAYOUTS[other])).action == tilted_mean(draws)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_flat_weights_are_refused_where_their_order_is_ambiguous(layout):
    draws = LAYOUTS[layout]
    flat = tilt(draws).values.ravel()
    if layout in ("transposed", "reversed", "shuffled", "reloaded", "unlabelled"):
        with pytest.raises(dec.InputError, match="ambiguous"):
            estimate(draws, flat)
    else:
        assert estimate(draws, flat).action == tilted_mean(draws)


def test_the_shape_of_unlabelled_weights_tells_chains_from_draws():
    for weights in (tilt(DRAWS).values, tilt(DRAWS).values.T):
        assert estimate(DRAWS.transpose(), weights).action == tilted_mean(DRAWS)


def test_weights_that_lack_some_draws_are_refused():
    with pytest.raises(dec.DrawsError, match="labels of the weights"):
        estimate(DRAWS, tilt(LAYOUTS["subset"]))


@pytest.mark.parametrize("label", [str, "{}".format])
def test_a_whole_action_reads_as_one_in_a_label(label):
    draws = xr.Dataset({"x": (("chain", "draw"), np.linspace(0, 1, 200).reshape(100, 2).T)})
    found = dec.decide(draws, lambda d, n: d["x"] + {"2": 1}.get(label(n), 5), dec.Integer(0, 4))
    assert found.action == 2
