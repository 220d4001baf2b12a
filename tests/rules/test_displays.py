"""Printouts, figures and exports."""

import re
from functools import cache

import numpy as np
import pytest
from matplotlib.figure import Figure

import pmdecide as dec
from tests.models.conjugate_families import binomial, normal, normal_means, of_length

SQUARED_P, SQUARED = dec.losses.squared("p"), dec.losses.squared("theta")
RULES = {
    "x/n": lambda d: d["x"] / 10,
    "level": lambda d: (d["x"] + np.sqrt(10) / 2) / (10 + np.sqrt(10)),
    "biased": lambda d: (d["x"] + 1) / 10,
}
SNAPSHOTS = {
    "risk": """\
Risk
Over 11 grid points, 'level' has the least worst risk: 0.0144304.

  Rule    Worst risk  Worst at     Least risk
  ------  ----------  -----------  ----------
  level    0.0144304  every point   0.0144304
  x/n          0.025  p = 0.5               0
  biased       0.035  p = 0.5            0.01

Assumptions
  - Summed exactly over 11 outcomes.

What would change the answer
  - Parameter values off the grid. dominance() and minimax() compare whole curves.""",
    "dominance": """\
Dominance
'biased' is dominated by 'x/n'. 'x/n' and 'level' are not dominated among these rules on
this grid.

  Rule    Dominated by  Gain up to  Bayes for the prior
  ------  ------------  ----------  -------------------
  x/n                               100% at p = 0
  level                             100% at p = 0.5
  biased  'x/n'               0.01

Assumptions
  - Summed exactly over 11 outcomes.

What would change the answer
  - More rules, or parameter values off the grid: it can't prove admissibility.""",
    "mixture": """\
Minimax regret
Among these rules and their mixtures, a mixture of 57.7% 'x/n' and 42.3% 'level' has the
least worst regret: 0.00610094. The least favourable prior is 42% at p = 0; 58% at
p = 0.5.

  Bound                                 Value
  -------------------------------  ----------
  Lower: the prior's Bayes regret  0.00610094
  Upper: the rule's worst regret   0.00610094

  Rule    Weight  Worst regret alone
  ------  ------  ------------------
  x/n      0.577           0.0105696
  level    0.423           0.0144304
  biased       0           0.0205696

Assumptions
  - Summed exactly over 11 outcomes. Regret is against the best of these rules at each
    point.

What would change the answer
  - Other rules, or parameter values off the grid.""",
    "bayes_risk": """\
Bayes risk
'level' has the least Bayes risk: 0.01443 ± 0.00006.

  Rule           Bayes risk     Above the best
  ------  -----------------  -----------------
  level   0.01443 ± 0.00006
  x/n     0.01674 ± 0.00008  0.00231 ± 0.00005
  biased  0.02667 ± 0.00012  0.01223 ± 0.00009

Assumptions
  - From 100,000 simulated data sets, the same for every rule. Drawn from the prior: p.

Checks: passed
  ok  tails: the losses' tail index is at most 0.00

What would change the answer
  - Another prior. risk() shows each rule at each parameter value.""",
    "minimax": """\
Minimax
On this grid, the least worst risk that any rule can have is 0.4496. The least
favourable prior is 50% at theta = -1; 50% at theta = 1.

  Bound                           Value
  -----------------------------  ------
  Lower: the prior's Bayes risk  0.4496
  Upper: the rule's worst risk   0.4496

Assumptions
  - Solved on 700 quadrature nodes; the bounds use twice as many.

Checks: passed
  ok  bounds: they differ by 6e-07 of the risk

What would change the answer
  - Parameter values off the grid, which the bounds do not cover. Halfway between its
    points, the worst is 0.437309.""",
}


@cache
def results():
    risk = dec.risk(RULES, SQUARED_P, at={"p": np.linspace(0, 0.5, 11)}, model=binomial())
    return {
        "risk": risk,
        "dominance": risk.dominance(),
        "mixture": risk.minimax(regret=True),
        "bayes_risk": dec.bayes_risk(RULES, SQUARED_P, model=binomial(), random_seed=1),
        "minimax": dec.minimax(SQUARED, at={"theta": np.linspace(-1, 1, 21)}, model=normal()),
    }


def unpinned(text):
    """Without the diagnostics' digits, which differ between versions of NumPy and SciPy."""
    return re.sub(r"\d+ quadrature nodes|differ by \S+|at most \S+", "", text)


@pytest.mark.parametrize("name", SNAPSHOTS)
def test_snapshot(name):
    assert unpinned(repr(results()[name])) == unpinned(SNAPSHOTS[name])


@pytest.mark.parametrize("name", SNAPSHOTS)
def test_each_result_draws_itself_and_exports_its_numbers(name):
    result = results()[name]
    ax = Figure().subplots()
    assert result.plot(ax) is ax
    assert ax.has_data()
    ((group, numbers),) = result.datasets().items()
    assert set(result.to_datatree()[group].data_vars) == set(numbers.data_vars)
    assert len(result.summary())


def test_the_least_favourable_prior_is_drawn_as_masses_beside_the_risk():
    risk, prior = results()["minimax"].chart().curves
    assert prior.style == "mass"
    assert prior.x[np.flatnonzero(prior.y)].tolist() == [-1, 1]
    np.testing.assert_array_equal(risk.y, results()["minimax"].risk)


def test_of_many_rules_the_best_come_first_in_the_figure_and_the_table_is_cut():
    rules = {f"+{k:g}": lambda d, k=k: (d["x"] + k) / (10 + 2 * k) for k in np.arange(16) / 4}
    risk = dec.risk(rules, SQUARED_P, at={"p": np.linspace(0, 1, 5)}, model=binomial())
    assert risk.chart().curves[0].name == "+1.5"
    assert [curve.name for curve in risk.minimax().chart().curves[2:4]] == ["+1.5", "+1.75"]
    assert "4 more rows" in repr(risk)


def test_a_tie_stays_a_tie_and_vectors_are_named_by_their_labels():
    rules = {"up": lambda d: d["x"] + 0.1, "down": lambda d: d["x"] - 0.1}
    risk = dec.risk(rules, SQUARED, at=of_length([2.0], 3), model=normal_means(3), random_seed=2)
    assert "At norm = 2, " in repr(risk)
    assert " tie for " in repr(risk)
    assert " ties with " in repr(risk.minimax())
