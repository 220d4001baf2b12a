"""Models that have no marginal likelihood are refused by name, before any draw is read."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pmdecide as dec
from pmdecide.model.audit import improper_variables
from pmdecide.model.audit.audited import audit
from tests.evidence.common import build

N, T = pm.Normal, pm.distributions.transforms
PATH = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]])
SHARES = {"shape": 3, "initval": [0.3, 0.3, 0.4]}
MISSING = np.array([0.5, np.nan])

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def simulator():
    pm.Simulator("x", lambda rng, m, size: rng.normal(m, 1, size), N("m"), observed=np.zeros(3))


REFUSED = {
    "transformed twice": [
        lambda: pm.LogNormal("x", shape=2, transform=T.Chain([T.log, T.ordered]), initval=[2, 3.0]),
        lambda: pm.HalfNormal("x", shape=2, transform=T.Ordered(positive=True), initval=[2, 3.0]),
        lambda: pm.HalfNormal("x", transform=T.log, initval=2.0),
        lambda: pm.Beta("x", 1, 1, transform=T.logodds, initval=0.6),
        lambda: pm.Dirichlet("x", np.full(3, 3.0), transform=T.SumTo1()),
        lambda: pm.Uniform("x", -np.pi, np.pi, transform=T.circular),
    ],
    "confines it to a surface": [
        lambda: N("x", 0, 2, shape=3, transform=T.ZeroSumTransform([-1])),
        lambda: pm.Uniform("x", 0, 1, default_transform=T.simplex, **SHARES),
        lambda: pm.Uniform("x", 0, 1, default_transform=T.SumTo1(), **SHARES),
    ],
    "without the transform": [
        lambda: pm.Dirichlet("x", np.full(2, 2.0), default_transform=None),
        lambda: pm.ZeroSumNormal("x", shape=2, default_transform=None),
    ],
    "has atoms": [
        lambda: pm.Censored("x", N.dist(), lower=-1, upper=1),
        lambda: pm.CustomDist("x", dist=lambda size: pt.clip(N.dist(size=size), -1, 1)),
        lambda: pm.HurdleGamma("x", 0.7, 2, 1),
    ],
    "bayes_factor.*spike_and_slab": [
        lambda: pm.Mixture("x", [0.3, 0.7], [pm.DiracDelta.dist(0.0), N.dist()]),
    ],
    "is improper": [
        lambda: pm.Flat("x"),
        lambda: pm.HalfFlat("x"),
        lambda: pm.AR("x", [0.5], init_dist=pm.Flat.dist(), shape=2, initval=[0, 0.0]),
        lambda: pm.Mixture("x", [0.5, 0.5], [pm.Flat.dist(), N.dist()]),
        lambda: pm.LKJCholeskyCov("x", n=2, eta=1, sd_dist=pm.HalfFlat.dist(), initval=[1, 0, 1.0]),
        lambda: pm.GaussianRandomWalk("x", N("m"), init_dist=pm.Flat.dist(), observed=[0, 1.0]),
        lambda: pm.Potential("p", -pt.log(pm.HalfFlat("x"))),
        lambda: pm.Potential("p", pt.switch(pm.Flat("x") > 0, 0, -np.inf)),
        lambda: pm.Potential("p", -(pt.diff(pm.Flat("x", shape=6), n=2) ** 2).sum()),
        lambda: pm.Potential("p", -((pm.Flat("x") - 2 * pm.Flat("z")) ** 2)),
        lambda: pm.CustomDist("x", logp=lambda v: -0.5 * pt.log1p(v**2)),
    ],
    "random sigma": [lambda: pm.ICAR("x", W=PATH, sigma=pm.HalfNormal("s"))],
    "not connected": [lambda: pm.ICAR("x", W=np.kron(np.eye(2, dtype=int), PATH))],
    "imputes missing values": [
        lambda: pm.Dirichlet("x", [2, 2, 2.0], observed=np.array([0.5, np.nan, np.nan])),
        lambda: pm.Censored("x", N.dist(), lower=-1, upper=1, observed=MISSING),
        lambda: pm.HurdleGamma("x", 0.7, 2, 1, observed=np.array([0, np.nan])),
    ],
    "has a transform": [lambda: pm.LogNormal("x", N("m"), 1, observed=2.0, transform=T.log)],
    "Minibatch or total_size": [
        lambda: N("x", N("m"), observed=pm.Minibatch(np.arange(9.0), batch_size=3), total_size=9),
        lambda: N("x", N("m"), observed=pm.Minibatch(np.arange(9.0), batch_size=3)),
        lambda: N("x", N("m"), observed=np.arange(3.0), total_size=30),
    ],
    "is a Simulator": [simulator],
    "is random": [lambda: pm.Potential("x", N("m") * N.dist())],
    "no known lowest value": [
        lambda: N("y", pm.CustomDist("x", logp=lambda v: -abs(v) * 1.0, dtype="int64"), observed=0)
    ],
}


@pytest.mark.parametrize(
    ("cause", "builder"), [(cause, builder) for cause in REFUSED for builder in REFUSED[cause]]
)
def test_the_variable_and_the_cause_are_named(cause, builder):
    model = build(builder)
    with pytest.raises(dec.ModelError, match=cause) as refusal:
        _ = audit(model, potentials={p.name: "prior" for p in model.potentials}).target
    assert "'x" in str(refusal.value)


def test_an_undeclared_potential_gets_the_line_to_add():
    model = build(lambda: pm.Potential("fit", -(N("x") ** 2)))
    with pytest.raises(dec.ModelError, match=r'potentials={"fit": "likelihood"}'):
        dec.marginal_likelihood(None, model=model)
    for wrong in [{"fot": "prior"}, {"fit": "data"}, ["fit"]]:
        with pytest.raises(dec.InputError, match=r"f[io]t"):
            dec.marginal_likelihood(None, model=model, potentials=wrong)


def test_an_improper_prior_can_be_allowed_with_its_potential():
    with pm.Model() as model:
        variance = pm.HalfFlat("variance")
        pm.Potential("jeffreys", -pt.log(variance))
        N("y", N("mu"), pt.sqrt(variance), observed=[1.0, 2.0])
    allowed = improper_variables(model)
    findings = audit(model, potentials={"jeffreys": "prior"}, improper=allowed).findings
    assert allowed == findings.improper == ["variance"]
    assert not findings.weighted


def test_a_mass_that_rests_on_an_improper_prior_is_refused():
    model = build(lambda: N("x", pm.Flat("m"), 1, transform=T.log, initval=1.0))
    with pytest.raises(dec.ModelError, match="'m' is improper, and the mass of another"):
        audit(model, improper=["m"])
