"""Every public job on one hierarchical model of any size, for the checks that apply to them all."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xarray as xr

import pmdecide as dec

QUIET = {"random_seed": 1, "progressbar": False}


@dataclass(frozen=True)
class Shops:
    """Log sales in shops, with predictors. The noise is known, so exact draws are cheap."""

    shops: int = 10
    rows: int = 200
    predictors: int = 3
    draws: int = 4000
    actions: int = 20

    @cached_property
    def coords(self):
        return {
            "shop": [f"shop {i}" for i in range(self.shops)],
            "predictor": [f"x{i}" for i in range(self.predictors)],
        }

    @cached_property
    def data(self):
        rng = np.random.default_rng(7)
        shop, x = np.arange(self.rows) % self.shops, rng.normal(size=(self.rows, self.predictors))
        beta = np.resize([0.5, 0, 2], self.predictors) * [1, *[self.rows**-0.5] * len(x.T[1:])]
        return shop, x, rng.normal(0, 0.7, self.shops)[shop] + rng.normal(x @ beta)

    @cached_property
    def model(self):
        import pymc as pm

        shop, x, y = self.data
        with pm.Model(coords=self.coords) as model:
            level = pm.Normal("level", 0, pm.LogNormal("tau", -0.5, 0.5), dims="shop")
            beta = pm.Normal("beta", 0, pm.Data("width", 1.0), dims="predictor")
            pm.Normal("y", level[shop] + pm.Data("x", x) @ beta, 1, observed=y)
        return model

    @cached_property
    def posterior(self):
        """By Gibbs sampling, with four chains at once."""
        (shop, x, y), rng = self.data, np.random.default_rng(8)
        counts, totals = np.bincount(shop), np.bincount(shop, y)
        by_shop = np.array([np.bincount(shop, column) for column in x.T])
        covariance, xy = np.linalg.inv(x.T @ x + np.eye(self.predictors)), x.T @ y
        root, log_tau, level = np.linalg.cholesky(covariance), np.zeros((4, 1)), np.zeros((4, 1))
        level, kept = level + totals / counts, []
        for _ in range(200 + self.draws // 4):
            beta = (xy - level @ by_shop.T) @ covariance + rng.normal(size=(4, len(root))) @ root.T
            variance = 1 / (counts + np.exp(-2 * log_tau))
            level = rng.normal(variance * (totals - beta @ by_shop), np.sqrt(variance))
            # An independence step, from the conditional under a flat prior on log tau.
            squares = (level**2).sum(axis=1, keepdims=True)
            tried = np.log(squares / rng.chisquare(self.shops, (4, 1))) / 2
            gain = 2 * ((log_tau + 0.5) ** 2 - (tried + 0.5) ** 2)
            log_tau = np.where(np.log(rng.random((4, 1))) < gain, tried, log_tau)
            kept.append((np.exp(log_tau[:, 0]), level, beta))
        tau, level, beta = (np.stack(values[200:], axis=1) for values in zip(*kept, strict=True))
        sample = ("chain", "draw")
        named = {"level": ((*sample, "shop"), level), "beta": ((*sample, "predictor"), beta)}
        return xr.Dataset({"tau": (sample, tau), **named}, self.coords)

    @cached_property
    def means(self):
        import pymc as pm

        with pm.Model(coords=self.coords) as model:
            pm.Normal(
                "x", pm.Normal("level", dims="shop"), observed=np.zeros(self.shops), dims="shop"
            )
        return model

    @cached_property
    def coin(self):
        import pymc as pm

        with pm.Model() as model:
            pm.Binomial("x", self.actions, pm.Beta("p", 2, 3), observed=0)
        return model


def decide_list(case):
    def profit(draws, spend):
        return spend * np.exp(draws["beta"].isel(predictor=0, drop=True)) - spend**2 / 2

    actions = np.linspace(0, 4, case.actions).tolist()
    return dec.decide(case.posterior, utility=profit, actions=actions, **QUIET)


def decide_per_shop(case):
    def cost(draws, stock):
        short = 20 * np.exp(draws["level"] / 2) - stock
        return np.maximum(3 * short, -short)

    actions = dec.Integer(0, 100, max_total=18 * case.shops)
    return dec.decide(case.posterior, cost, actions, per="shop", **QUIET)


def decide_predicted(case):
    def profit(draws, price):
        return price * np.exp(draws["y"]).mean(draws["y"].dims[-1])

    def data(price):
        return {"x": np.full((case.rows, case.predictors), -price)}

    predict = dec.Predict("y", data=data)
    return dec.decide(
        case.posterior,
        utility=profit,
        actions=[1.0, 2, 3],
        predict=predict,
        model=case.model,
        **QUIET,
    )


def marginal_likelihood(case, **options):
    return dec.marginal_likelihood(case.posterior, model=case.model, **QUIET | options)


def bayes_factor(case, **options):
    return dec.bayes_factor(case.posterior, {"beta[x1]": 0}, model=case.model, **QUIET | options)


def bayes_factor_region(case):
    def negative(draws):
        return draws["beta"].sel(predictor="x0") < 0

    return dec.bayes_factor(case.posterior, negative, model=case.model, **QUIET)


def model_probabilities(case):
    evidence = marginal_likelihood(case)
    return dec.model_probabilities({f"model {i}": evidence for i in range(case.actions)})


def risk(case, **options):
    rules = {"x": lambda data: data["x"], "James-Stein": dec.rules.james_stein()}
    at = {"level": np.linspace(0, 2, 20)[:, None] * np.ones(case.shops)}
    return dec.risk(rules, dec.losses.squared("level"), at=at, model=case.means, **QUIET | options)


def bayes_risk(case):
    loss = dec.losses.absolute("p")
    rules = {"Bayes": dec.rules.bayes(loss, model=case.coin, random_seed=1)}
    rules["x/n"] = lambda data: data["x"] / case.actions
    return dec.bayes_risk(rules, loss, model=case.coin, **QUIET)


JOBS = {
    "decide, a list": decide_list,
    "decide, per shop with a total": decide_per_shop,
    "decide, a ready-made loss": lambda case: dec.decide(
        case.posterior, dec.losses.absolute("level")
    ),
    "decide, with Predict": decide_predicted,
    "value_of_information": lambda case: dec.value_of_information(
        decide_list(case), "beta", **QUIET
    ),
    "optimal_stopping": lambda case: dec.optimal_stopping(
        decide_list(case),
        experiment=lambda d, size, rng: rng.normal(d["beta"].isel(predictor=0), size**-0.5),
        sizes=[200] * 2,
        cost=1e-4,
        **QUIET,
    ),
    "cost_effectiveness": lambda case: dec.cost_effectiveness(
        case.posterior,
        cost=lambda d, a: a**2 / 2 + 0 * d["tau"],
        effect=lambda d, a: a * d["tau"],
        actions=list(range(min(case.actions, 8))),
        willingness_to_pay=np.linspace(0, 10, 21),
        **QUIET,
    ),
    "marginal_likelihood": marginal_likelihood,
    "bayes_factor, an atom": bayes_factor,
    "bayes_factor, a far region": bayes_factor_region,
    "bayes_factor_bound": lambda case: dec.bayes_factor_bound(
        case.posterior, {"beta[x1]": 0}, model=case.model, **QUIET
    ),
    "prior_sensitivity": lambda case: dec.prior_sensitivity(
        bayes_factor(case), {"width": np.geomspace(0.3, 10, 8)}, bound=False, **QUIET
    ),
    "BayesFactor.sequential": lambda case: bayes_factor(case).sequential(
        "y_dim_0", [case.rows * 9 // 10, case.rows], **QUIET
    ),
    "design_analysis": lambda case: dec.design_analysis(
        {"p": 0.5},
        experiment=dec.Predict("x"),
        sizes=[case.actions],
        model=lambda size: Shops(actions=size).coin,
        **QUIET,
    ),
    "spike_and_slab": lambda case: dec.spike_and_slab(
        case.posterior, "beta", model=case.model, **QUIET
    ),
    "model_probabilities": model_probabilities,
    "empirical_bayes": lambda case: dec.empirical_bayes(["tau", "beta"], model=case.model, **QUIET),
    "empirical_prior": lambda case: dec.empirical_prior(
        "level", family="scale_mixture", model=case.means, **QUIET
    ),
    "risk": risk,
    "bayes_risk": bayes_risk,
    "minimax": lambda case: dec.minimax(
        dec.losses.squared("p"), at={"p": np.linspace(0, 1, 101)}, model=case.coin, **QUIET
    ),
}
