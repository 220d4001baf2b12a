"""Rules and losses that work in place, overflow or draw one random number."""

import numpy as np
import pymc as pm
import pytest

import pmdecide as dec
from tests.harness import assert_near
from tests.models.conjugate_families import binomial_design

QUIET = {"random_seed": 1, "progressbar": False}
P = np.array([0.2, 0.5])


def share(data):
    return data["x"] / 10


def squared(truth, action):
    return (truth["p"] - action) ** 2


def risks(rules, loss=squared, n=10, **options):
    return dec.risk(rules, loss, at={"p": P, "n": n}, model=binomial_design(), **QUIET, **options)


@pytest.mark.parametrize("method", ["exact", "simulate"])
def test_work_in_place_reaches_no_other_rule(method):
    def halved(data):
        data["x"] *= 2
        return data["x"] / 20

    def in_place(truth, action):
        truth["p"] -= action
        action *= 0
        return truth["p"] ** 2

    found = risks({"first": halved, "second": share}, in_place, method=method)
    np.testing.assert_allclose(found.value, risks({1: share, 2: share}, method=method).value)


def test_whole_numbers_do_not_wrap_round():
    n = 10**10
    rules = {
        "data": lambda d: (d["x"] ** 2) ** 0.5 / n,
        "design": lambda d: d["x"] / (d["n"] ** 2) ** 0.5,
    }
    found = risks(rules, n=n, method="simulate")
    assert_near(found.value, found.mcse, P * (1 - P) / n, cap=0.01 / n)
    found = risks(lambda d: d["x"], lambda truth, action: action**2, n=n, method="simulate")
    np.testing.assert_allclose(found.value.squeeze(), (n * P) ** 2, rtol=1e-5)


def test_counts_still_serve_as_indices():
    shares = np.arange(11) / 10
    by_rule = risks(lambda d: shares[d["x"].values])
    by_loss = risks(lambda d: d["x"], lambda truth, action: squared(truth, shares[action]))
    for found in (by_rule, by_loss):
        np.testing.assert_allclose(found.value.squeeze(), P * (1 - P) / 10)


def test_a_rule_with_some_shared_noise_is_refused():
    with pytest.raises(dec.LossError, match="one random number"):
        risks(lambda d, rng: share(d) + rng.normal(size=d.sizes["draw"]) + rng.normal())


@pytest.mark.parametrize("ready_made", [False, True])
def test_a_loss_with_shared_noise_is_refused(ready_made):
    rng, model = np.random.default_rng(0), binomial_design()
    loss = dec.losses.squared(lambda truth: truth["p"] + rng.normal())
    loss = loss if ready_made else lambda truth, action: squared(truth, action + rng.normal())
    actions = dec.Continuous(-9, 9)
    for call in (
        lambda: risks(share, loss),
        lambda: dec.bayes_risk(share, loss, model=model, **QUIET),
        lambda: dec.rules.bayes(loss, actions, model=model, **QUIET),
        lambda: dec.minimax(loss, actions, at={"p": P}, model=model, **QUIET),
    ):
        with pytest.raises(dec.LossError, match="one random number"):
            call()


def test_a_loss_with_noise_of_its_own_is_simulated_and_not_summed():
    rng = np.random.default_rng(0)

    def noisy(truth, action):
        return squared(truth, action) + rng.normal(size=truth["p"].shape)

    found = risks(share, noisy)
    np.testing.assert_allclose(found.mcse, 0.01, rtol=0.05)
    assert_near(found.value, found.mcse, P * (1 - P) / 10, cap=0.0105)
    with pytest.raises(dec.LossError, match="draws random numbers"):
        dec.minimax(noisy, [0.2, 0.5], at={"p": P}, model=binomial_design(), **QUIET)


def test_a_loss_that_is_random_for_one_action_alone_is_simulated():
    with pm.Model() as model:
        pm.Binomial("x", 10, pm.Beta("p", 2, 2), observed=0)
    rng = np.random.default_rng(0)

    def risk(loss):
        return dec.risk(lambda d: 1 * (d["x"] > 7), loss, at={"p": 0.5}, model=model, random_seed=1)

    found = risk(lambda truth, action: action * (1 + rng.normal(0 * truth["p"])))
    assert_near(found.value, found.mcse, 56 / 1024, cap=0.01)
    with pytest.raises(dec.LossError, match="one random number"):
        risk(lambda truth, action: action * (1 + rng.normal() + 0 * truth["p"]))
