"""Ordinary models, of the kinds in the example galleries of PyMC and Bambi, on simulated data.

Each builder returns a null hypothesis to test, and the hyperparameters to estimate.
"""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy.special import expit

N, ORDERED = pm.Normal, pm.distributions.transforms.ordered


def _table():
    rng, rows = np.random.default_rng(7), 120
    x, w, group = rng.normal(1, 1, rows), rng.normal(size=rows), np.arange(rows) % 12
    eta = 0.3 + 0.4 * x + rng.normal(0, 0.6, 12)[group]
    return pd.DataFrame(
        {
            "x": x,
            "w": w,
            "g": group,
            "arm": rng.choice(["a", "b", "c"], rows),
            "y": eta + rng.normal(0, 0.4, 12)[group] * w + rng.normal(0, 0.8, rows),
            "hit": rng.binomial(1, expit(eta - 0.7)),
            "count": rng.poisson(np.exp(eta)) * rng.binomial(1, 0.8, rows),
            "grade": np.digitize(eta + rng.logistic(size=rows), [-0.5, 0.7, 2]),
            "time": rng.weibull(1.5, rows) * np.exp(eta / 2),
            "share": rng.beta(5 * expit(eta - 0.7), 5 * expit(0.7 - eta)),
            "clusters": rng.normal(rng.choice([-3, 0.5, 4], rows), 0.7),
            "series": np.sin(np.arange(rows) / 8) + rng.normal(0, 0.4, rows),
        }
    )


TABLE = _table()
X, W, G, Y = (TABLE[name].to_numpy() for name in "xwgy")
SERIES, STEPS = TABLE["series"].to_numpy()[:60], np.linspace(0, 6, 60)[:, None]


def _line():
    return N("a", 0, 2) + N("b", 0, 1) * pm.Data("x", X)


def robust_regression():
    nu, sigma = pm.Gamma("nu", 2, 0.1), pm.HalfCauchy("sigma", 2)
    pm.StudentT("y", nu, mu=_line(), sigma=sigma, observed=Y)
    return {"b": 0}, ["sigma"]


def negative_binomial_regression():
    mean = pt.exp(_line())
    pm.NegativeBinomial("y", mu=mean, alpha=pm.Exponential("alpha", 0.5), observed=TABLE["count"])
    return {"b": 0}, ["alpha"]


def centred_multilevel():
    pm.modelcontext(None).add_coord("county", [f"c{i}" for i in range(12)])
    level = N("level", N("mu", 0, 5), pm.Exponential("tau", 1), dims="county")
    N("y", level[G] + N("b") * X, pm.HalfNormal("sigma", 2), observed=Y)
    return {"tau": 0}, ["mu", "tau"]


def correlated_slopes():
    chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(1, shape=2))
    effects = pm.Deterministic("effects", (chol @ N("z", shape=(2, 12))).T)
    N("y", _line() + effects[G, 0] + effects[G, 1] * W, pm.HalfNormal("sigma", 2), observed=Y)
    return {"b": 0}, ["chol", "sigma"]


def zero_sum_logistic():
    effect = pm.ZeroSumNormal("effect", sigma=pm.HalfNormal("tau"), shape=12)
    pm.Bernoulli("y", logit_p=_line() + effect[G], observed=TABLE["hit"])
    return {"b": 0}, ["tau"]


def partial_pooling():
    phi, kappa = pm.Uniform("phi", 0, 1), pm.Pareto("kappa", 1.5, 1)
    rate = pm.Beta("rate", phi * kappa, (1 - phi) * kappa, shape=12)
    pm.Binomial("y", 10, rate, observed=TABLE.groupby("g")["hit"].sum())
    return {"phi": 0.5}, ["phi", "kappa"]


def ordinal_regression():
    cuts = N("cuts", [-1, 0, 1], 2, transform=ORDERED)
    pm.OrderedLogistic("y", N("b") * X, cuts, observed=TABLE["grade"], compute_p=False)
    return {"b": 0}, ["b"]


def censored_survival():
    lifetime = pm.Weibull.dist(pm.Gamma("shape", 3, 2), pt.exp(_line()))
    pm.Censored("y", lifetime, lower=None, upper=2.0, observed=TABLE["time"].clip(upper=2))
    return {"shape": 1}, ["shape"]


def truncated_regression():
    kept = Y > 0
    noise = N.dist(_line()[kept], pm.HalfNormal("sigma"))
    pm.Truncated("y", noise, lower=0, observed=Y[kept])
    return {"b": 0}, ["sigma"]


def zero_inflated():
    pm.ZeroInflatedPoisson("y", pm.Beta("psi", 1, 1), pt.exp(_line()), observed=TABLE["count"])
    return {"b": 0}, ["psi"]


def hurdle():
    spend = TABLE["time"] * (TABLE["count"] > 0)
    pm.HurdleLogNormal("y", pm.Beta("psi", 2, 2), _line(), pm.HalfNormal("sigma"), observed=spend)
    return {"b": 0}, ["psi", "sigma"]


def autoregression():
    rho, sigma = N("rho", 0, 0.5, shape=3), pm.HalfNormal("sigma")
    pm.AR("y", rho, sigma, constant=True, init_dist=N.dist(0, 2), observed=SERIES)
    return {"rho[2]": 0}, ["sigma"]


def stochastic_volatility():
    step = pm.Exponential("step", 10)
    walk = pm.GaussianRandomWalk("walk", sigma=step, init_dist=N.dist(0, 1), steps=59)
    returns = W[:60] * np.exp(1.5 * np.sin(STEPS[:, 0]))
    pm.StudentT("y", pm.Gamma("nu", 2, 0.1), N("drift"), sigma=pt.exp(walk), observed=returns)
    return {"drift": 0}, ["step"]


def garch():
    a, b = pm.Beta("a", 2, 6), pm.Beta("b", 2, 4)
    pm.GARCH11("y", pm.HalfNormal("omega"), a, b, initial_vol=1.0, observed=SERIES)
    return {"a": 0.1}, ["omega"]


def _kernel():
    return pm.HalfNormal("eta", 2) ** 2 * pm.gp.cov.Matern52(1, pm.InverseGamma("ell", 6, 8))


def hilbert_space_process():
    f = pm.gp.HSGP(m=[15], c=1.8, cov_func=_kernel()).prior("f", X=STEPS)
    N("y", N("a") + f, pm.HalfNormal("sigma"), observed=SERIES)
    return {"a": 0}, ["eta", "ell"]


def marginal_process():
    process = pm.gp.Marginal(cov_func=_kernel())
    process.marginal_likelihood("y", STEPS[::2], SERIES[::2], sigma=pm.HalfNormal("sigma"))
    return {"eta": 0}, ["eta", "ell", "sigma"]


def normal_mixture():
    mu, weights = N("mu", 0, 4, shape=3, initval=[-3, 0, 3]), pm.Dirichlet("weights", np.ones(3))
    pm.NormalMixture("y", weights, mu, pm.HalfNormal("sigma"), observed=TABLE["clusters"])
    return {"sigma": 0.7}, ["sigma"]


def ordered_mixture():
    mu, weights = N("mu", [-2, 0, 2], 4, transform=ORDERED), pm.Dirichlet("weights", np.ones(3))
    pm.NormalMixture("y", weights, mu, pm.HalfNormal("sigma"), observed=TABLE["clusters"])
    return {"sigma": 0.7}, ["sigma"]


def switch_point():
    counts = np.random.default_rng(1).poisson(np.repeat([3.0, 1.0], 25)).astype(float)
    counts[[9, 40]] = np.nan
    early, late = pm.Exponential("early", 1), pm.Exponential("late", 1)
    rate = pt.switch(pm.DiscreteUniform("switch", 0, 49) >= np.arange(50), early, late)
    pm.Poisson("y", rate, observed=counts)
    return {"late": 1}, ["late"]


def missing_covariate():
    x = N("x", N("centre"), 1, observed=np.where(np.arange(120) % 15, X, np.nan))
    N("y", N("a") + N("b") * x, pm.HalfNormal("sigma"), observed=Y)
    return {"b": 0}, ["centre", "sigma"]


def spatial_counts():
    ring = np.roll(np.eye(12, dtype=int), 1, axis=0)
    field = pm.CAR(
        "field", np.zeros(12), ring + ring.T, pm.Beta("rho", 2, 2), pm.Gamma("tau", 3, 1)
    )
    pm.Poisson("y", pt.exp(_line() + field[G]), observed=TABLE["count"])
    return {"b": 0}, ["tau"]


def overdispersed_shares():
    counts = pd.crosstab(TABLE["g"], TABLE["grade"]).to_numpy()
    a = pm.Dirichlet("shares", np.ones(4)) * pm.LogNormal("concentration", 2, 1)
    pm.DirichletMultinomial("y", n=10, a=a, observed=counts)
    return {"concentration": 10}, ["shares"]


def named_dimensions():
    import pymc.dims as pmd

    pm.modelcontext(None).add_coords({"group": range(12), "row": range(120)})
    effect = pmd.Normal("z", dims="group") * pmd.HalfNormal("tau")
    x, group, y = (pmd.as_xtensor(values, dims=("row",)) for values in (X, G, Y))
    mean = pmd.Normal("a") + pmd.Normal("b") * x + effect.isel(group=group)
    pmd.Normal("y", mean, pmd.HalfNormal("sigma"), observed=y, dims="row")
    return {"tau": 0}, ["tau"]


PYMC = [
    robust_regression,
    negative_binomial_regression,
    centred_multilevel,
    correlated_slopes,
    zero_sum_logistic,
    partial_pooling,
    ordinal_regression,
    censored_survival,
    truncated_regression,
    zero_inflated,
    hurdle,
    autoregression,
    stochastic_volatility,
    garch,
    hilbert_space_process,
    marginal_process,
    normal_mixture,
    ordered_mixture,
    switch_point,
    missing_covariate,
    spatial_counts,
    overdispersed_shares,
    named_dimensions,
]

BAMBI = {
    "bambi_linear": ("y ~ x + arm", "gaussian", {"x": 0}, ["sigma"]),
    "bambi_slopes": ("y ~ x + (w | g)", "gaussian", {"w|g_sigma": 0}, ["1|g_sigma", "w|g_sigma"]),
    "bambi_logistic": ("hit ~ x + (1 | g)", "bernoulli", {"x": 0}, ["1|g_sigma"]),
    "bambi_ordinal": ("grade ~ x", "cumulative", {"x": 0}, ["x"]),
    "bambi_categorical": ("arm ~ x + w", "categorical", {"w": 0}, ["Intercept"]),
    "bambi_beta": ("share ~ bs(x, df=4)", "beta", {"kappa": 5}, ["kappa"]),
    "bambi_survival": ("censored(time, state) ~ x", "weibull", {"x": 0}, ["alpha"]),
    "bambi_distributional": ("y ~ x; sigma ~ x + w", "t", {"sigma_w": 0}, ["nu"]),
}

NAMES = [*(builder.__name__ for builder in PYMC), *BAMBI]


def case(name):
    """The model, a null hypothesis and its hyperparameters."""
    if name in BAMBI:
        import bambi

        formula, family, *rest = BAMBI[name]
        table = TABLE.assign(
            grade=pd.Categorical(TABLE["grade"], ordered=True),
            state=np.where(TABLE["time"] > 2, "right", "none"),
            time=TABLE["time"].clip(upper=2),
        )
        model = bambi.Model(bambi.Formula(*formula.split("; ")), table, family=family)
        model.build()
        return model, *rest
    with pm.Model() as model:
        return model, *PYMC[NAMES.index(name)]()


def fit(model, **options):
    options |= {"chains": 4, "cores": 1, "random_seed": 1, "progressbar": False}
    return (
        pm.sample(model=model, **options) if isinstance(model, pm.Model) else model.fit(**options)
    )
