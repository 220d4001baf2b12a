"""One result of each kind, for the tests of printouts and figures."""

import numpy as np

import pmdecide as dec
from tests.decisions.common import SHAPE, dataset, normal, squared, stock_cost, stores


def profit(d, a, value=2e6):
    return value * d["rate"].sel(variant=a) - 5000 * (a != "v0") * (1 + (a == "v2"))


def refunds(d, a):
    return d["rate"].sel(variant=a) * (0.3 if a == "v1" else 0.25)


def launch(count=3, baseline="v0"):
    rates = np.random.default_rng(0).normal(
        0.1 + 0.008 * np.arange(count) ** 0.3, 0.006, (*SHAPE, count)
    )
    draws = dataset({"variant": [f"v{i}" for i in range(count)]}, rate=rates)
    return dec.decide(draws, utility=profit, actions=draws["variant"], baseline=baseline)


def stock(count=3):
    draws = stores(np.linspace(20, 60, count), shape=(2, 250))
    return dec.decide(draws, stock_cost, dec.Integer(0, 90, max_total=38 * count), per="store")


def genes(loss, count=3):
    x = np.random.default_rng(0).normal(np.linspace(0, 3, count), 1, (2, 250, count))
    return dec.decide(dataset({"gene": [f"g{i}" for i in range(count)]}, x=x), loss)


def study(count=3):
    def trial(d, size, rng):
        return rng.normal(d["rate"], 0.3 / size**0.5)

    sizes = np.geomspace(300, 30_000, count).round()
    return dec.value_of_information(
        launch(), experiment=trial, sizes=sizes, cost=lambda n: 0.05 * n, random_seed=0
    )


def null(d):
    return d["x"] <= 0


EXAMPLES = {
    "list": launch,
    "tie": lambda count=3: dec.decide(
        normal(), squared, np.linspace(0, 0.3, count) ** 2, baseline=0
    ),
    "number": lambda count=3: dec.decide(
        normal(mean=2), squared, dec.Continuous(0, None if count > 3 else 3), baseline=1
    ),
    "stock": stock,
    "units": lambda count=3: dec.decide(
        stores(np.linspace(20, 60, count)), stock_cost, [25, 50], per="store"
    ),
    "estimates": lambda count=3: genes(dec.losses.squared("x"), count),
    "intervals": lambda count=3: genes(dec.losses.interval("x"), count),
    "discoveries": lambda count=3: genes(dec.losses.false_discovery(null), count),
    "ranks": lambda count=3: genes(dec.losses.rank("x"), count),
    "guardrail": lambda count=3: dec.decide(
        launch(count).draws,
        utility=profit,
        actions=[f"v{i}" for i in range(count)],
        baseline="v0",
        metrics={"rate": lambda d, a: d["rate"].sel(variant=a)},
        subject_to={"refunds": dec.chance(lambda d, a: refunds(d, a) > 0.033, at_most=0.2)},
    ),
    "budget": lambda count=3: dec.decide(
        stores(np.linspace(20, 60, count), shape=(2, 250)),
        stock_cost,
        [20, 40, 60],
        per="store",
        baseline=20,
        subject_to={"budget": dec.expected(lambda d, a: 2 * a, at_most=70 * count)},
    ),
    "sweep": lambda count=3: launch(count).sweep(value=np.linspace(1e5, 6e6, 12)),
    "partial": lambda count=3: dec.value_of_information(
        launch(), {f"v{i}": lambda d, i=i: d["rate"][..., i % 3] for i in range(min(count, 45))}
    ),
    "study": lambda count=3: study(min(count, 8)),
}
