"""Small models that between them use every kind of operation that the interpreter knows."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

RNG = np.random.default_rng(0)
X = RNG.normal(size=(15, 3))
Y = RNG.normal(size=15)
GROUP = RNG.integers(4, size=15)


def hierarchical_glm():
    beta = pm.Normal("beta", shape=3)
    effect = pm.StudentT("effect", 4, sigma=pm.HalfCauchy("tau", 1), shape=4)
    eta = pm.Data("X", X) @ beta + effect[GROUP]
    pm.Bernoulli("hit", logit_p=eta, observed=Y > 0)
    pm.NegativeBinomial("count", mu=pt.exp(eta), alpha=pm.Gamma("alpha", 2, 1), observed=GROUP)


def correlated_effects():
    chol, _, _ = pm.LKJCholeskyCov("chol", n=3, eta=2, sd_dist=pm.HalfNormal.dist(shape=3))
    centred = pm.MvNormal("centred", np.zeros(3), chol=chol, shape=(4, 3))
    offset = pm.Normal("z", shape=(4, 3)) @ chol.T
    pm.Normal("y", ((centred + offset)[GROUP] * X).sum(axis=1), observed=Y)


def gaussian_process():
    kernel = pm.HalfNormal("eta") ** 2 * pm.gp.cov.Matern52(1, pm.Gamma("ls", 3, 3))
    pm.Poisson("n", pt.exp(pm.gp.Latent(cov_func=kernel).prior("f", X[:, :1])), observed=GROUP)
    pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", X[:, :1], Y, pm.HalfNormal("sigma"))


def mixture_and_ordinal():
    ordered = pm.distributions.transforms.ordered
    mu = pm.Normal("mu", shape=3, transform=ordered, initval=[-1, 0, 1.0])
    pm.NormalMixture("y", pm.Dirichlet("w", np.ones(3)), mu, 1, observed=Y)
    pm.OrderedLogistic("grade", X[:, 0] * pm.Normal("b"), mu, observed=GROUP, compute_p=False)
    logits = pm.ZeroSumNormal("logits", shape=(3, 4))
    pm.Categorical("kind", pt.special.softmax(X @ logits, axis=1), observed=GROUP)


def series_and_bounds():
    walk = pm.GaussianRandomWalk(
        "walk", sigma=pm.Exponential("s"), init_dist=pm.Normal.dist(), steps=14
    )
    rho = pm.Uniform("rho", -1, pm.Beta("top", 2, 2), shape=2)
    level = (
        pm.AR("level", rho, init_dist=pm.Normal.dist(), shape=15)
        + pm.Normal("e", shape=15).cumsum()
    )
    pm.Censored("y", pm.Normal.dist(walk + level), -1, 1, observed=Y.clip(-1, 1))


def discrete_labels():
    label = pm.Categorical("label", [0.3, 0.7], shape=15)
    switch = pm.DiscreteUniform("switch", 0, 14)
    mean = pm.Normal("mu", shape=2)[label] * pt.switch(switch > np.arange(15), 1, 2)
    pm.Normal("y", mean, pm.Normal("scale_that_can_be_negative", 0.5), observed=Y)


def named_dimensions():
    import pymc.dims as pmd

    pm.modelcontext(None).add_coords({"g": range(4), "k": range(3)})
    effect = pmd.ZeroSumNormal("effect", core_dims="g", dims=("k", "g"))
    data = pmd.as_xtensor(X[:4], dims=("g", "k"))
    pmd.Normal("y", effect, pmd.HalfNormal("sigma", dims="k"), observed=data, dims=("g", "k"))


def recursive_variance():
    pm.GARCH11("y", pm.HalfNormal("omega"), pm.Beta("a", 2, 9), pm.Beta("b", 2, 9), 1.0, observed=Y)


BUILDERS = [
    hierarchical_glm,
    correlated_effects,
    gaussian_process,
    mixture_and_ordinal,
    series_and_bounds,
    discrete_labels,
    named_dimensions,
    recursive_variance,
]


def build(builder):
    with pm.Model() as model:
        builder()
    return model
