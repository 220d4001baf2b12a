"""What a report says of a decision: the tornado, who is chosen, and one recommendation."""

import re
from collections import Counter
from functools import cache

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure
from scipy import stats

import pmdecide as dec
from pmdecide.display.content import Rounded
from tests.display.samples import Parsed

SAMPLE = ("chain", "draw")
Z = stats.norm.ppf(0.975)


def normals(seed=0, **moments):
    rng = np.random.default_rng(seed)
    return xr.Dataset({k: (SAMPLE, rng.normal(*own, (4, 2000))) for k, own in moments.items()})


def gain(d, a):
    return (a == "new") * (3 * d["x"] - 2 * d["y"])


@cache
def launch():
    """The lead is 1 today, 3 x - 2 given x, and 3 - 2 y given y."""
    draws = normals(x=(1, 1), y=(1, 0.2), unread=(0, 1))
    draws["twin"] = 2 * draws["x"]
    return dec.decide(draws, utility=gain, actions=["old", "new"], baseline="old")


def words(*parts, **options):
    return " ".join(repr(dec.report(*parts, **options)).split())


def study(decision, cost):
    def trial(d, size, rng):
        return rng.normal(d["x"], size**-0.5)

    options = {"experiment": trial, "cost": lambda size: cost * size, "random_seed": 0}
    return (
        dec.value_of_information(decision, sizes=[4], **options),
        dec.optimal_stopping(decision, sizes=[1] * 4, **options),
    )


def test_the_bars_and_the_threshold_are_those_of_the_closed_form():
    briefing = launch().briefing
    assert [label.split()[0] for label in briefing.tornado.labels] == ["x", "y"]
    low, high = (series.value for series in briefing.tornado.series)
    # A 2.5% quantile of 8,000 draws has an error of 0.03 standard deviations.
    np.testing.assert_allclose([low[0], high[0]], [1 - 3 * Z, 1 + 3 * Z], atol=0.27)
    np.testing.assert_allclose([low[1], high[1]], [1 + 0.4 * Z, 1 - 0.4 * Z], atol=0.25)
    for sentence, truth in zip(briefing.content.would_change, [2 / 3, 1.5], strict=True):
        (cut,) = [cell for cell in sentence if isinstance(cell, Rounded)]
        assert abs(cut.value - truth) < 3 * cut.error < 0.2
    assert "old would be better if x were below 0.6" in words(launch())
    assert float(briefing.tornado.notes[1][0]) == pytest.approx(stats.norm.cdf(-1 / 3), abs=0.02)


def test_an_input_that_matters_on_both_sides_has_two_thresholds():
    found = dec.decide(normals(x=(0, 1)), lambda d, a: a * (d["x"] ** 2 - 2.25), [0, 1])
    cuts = re.findall(r"0 would be better if x were (\w+) (-?[\d.]+)", words(found))
    assert {side: float(cut) for side, cut in cuts} == pytest.approx(
        {"below": -1.5, "above": 1.5}, abs=0.05
    )


def test_weights_move_the_tornado():
    draws = launch().draws
    tilted = launch().repeat(weights=np.exp(0.5 * draws["x"]))  # Now x is N(1.5, 1).
    chance = float(tilted.briefing.tornado.notes[1][0])
    assert chance == pytest.approx(stats.norm.cdf(2 / 3 - 1.5), abs=0.02)


def test_for_a_number_the_bars_show_the_best_action():
    draws = normals(x=(10, 2), y=(0, 1))
    found = dec.decide(draws, lambda d, a: (d["x"] + d["y"] - a) ** 2, dec.Continuous(0, 30))
    low, high = (series.value for series in found.briefing.tornado.series)
    np.testing.assert_allclose([low, high], 10 + Z * np.array([[-2, -1], [2, 1]]), atol=0.25)


def test_a_tornado_that_cannot_be_drawn_says_why():
    cost = [0.0]
    draws, actions = launch().draws, ["old", "new"]
    found = dec.decide(draws, utility=lambda d, a: gain(d, a) - cost[0] * len(a), actions=actions)
    cost[0] = 0.1
    assert "no longer gives what it gave" in words(found)
    with pytest.raises(dec.InputError, match=r"has no tornado\. The utility no longer"):
        found.plot(kind="tornado")
    assert "has a criterion" in words(dec.decide(draws, gain, actions, criterion=dec.cvar(0.9)))


def test_a_study_that_pays_leads_and_no_sentence_comes_twice(tmp_path):
    results = launch(), *study(launch(), 0.02)
    said = words(*results)
    assert said.startswith("Report ====== Run the study in batches before deciding")
    assert said.count("If you must decide today: choose new.") == 1
    assert not re.search("Choose new|Run a study|Go on\\.", said)
    page = Parsed(dec.report(*results).to_html()).text.partition("References")[0]
    sentences = Counter(s for s in re.split(r"(?<=\.)\s+|\n", page) if s.endswith("."))
    assert [sentence for sentence, count in sentences.items() if count > 1] == []
    loaded = [dec.load(result.save(tmp_path / f"{i}.nc")) for i, result in enumerate(results)]
    assert loaded[0].plot(Figure().subplots(), kind="tornado").patches
    options = {"labels": {"new": "Fresh"}, "utility": "profit", "units": "$"}
    assert dec.report(*loaded, **options).to_html() == dec.report(*results, **options).to_html()


def test_a_study_that_does_not_pay_or_is_of_another_decision_does_not_lead():
    said = words(*study(launch(), 5), launch())
    assert said.startswith("Report ====== Choose new.")
    assert "Learning more first does not pay" in said
    other = dec.decide(normals(1, x=(1, 1), y=(1, 0.2)), utility=gain, actions=["old", "new"])
    said = words(launch(), study(other, 0.02)[0])
    assert said.startswith("Report ====== Choose new.")
    assert "decide today" not in said


def test_the_authors_names_replace_ours_and_never_a_part_of_a_label():
    def value(d, a):
        return 1_203_400 - 200_000 * (a != "A") + 0 * d["x"]

    found = dec.decide(normals(x=(0, 1)), utility=value, actions=["A", "A utility loss"])
    page = dec.report(found, utility="profit", units="$", labels={"A": "Old"}, abbreviate=True)
    text = " ".join(Parsed(page.to_html()).text.split())
    assert "Choose Old." in text
    assert "The expected profit is $1.2M" in text
    assert text.count("utility") == text.count("A utility loss") == 2
    assert "$1,203,400" in words(found, units="$")


def test_an_allocation_shows_current_against_recommended():
    """The best shares are as the squares of the returns: 1 to 4."""
    returns = xr.DataArray([1.0, 2.0], {"channel": ["tv", "web"]})
    found = dec.decide(
        xr.Dataset({"roi": normals(x=(1, 0.1))["x"] * returns}),
        utility=lambda d, a: d["roi"] * np.sqrt(a),
        actions=dec.Continuous(0, 1e6, total=1e6),
        per="channel",
        baseline={"web": 4e5, "tv": 6e5},
    )
    said = words(found, action_units="$", abbreviate=True, labels={"tv": "Television"})
    assert "Choose $200k for Television and $800k for web." in said
    assert "Television $600k $200k -$400k" in said
    assert "web $400k $800k +$400k" in said
    assert "Total $1M $1M $0" in said
    assert "utility" not in words(found, utility="sales")


def test_many_units_are_grouped_by_what_sets_them_apart():
    rng, count = np.random.default_rng(0), 2000
    spend = rng.permutation(np.arange(count) + 0.5)
    draws = xr.Dataset(
        {"lift": (SAMPLE, rng.normal(1, 1e-4, (2, 100))), "spend": ("customer", spend)},
        {"customer": range(count), "region": ("customer", rng.choice(["N", "S"], count))},
    )
    draws["unread"] = 2 * draws["spend"]
    found = dec.decide(
        draws,
        utility=lambda d, a: (a == "offer") * (d["lift"] * d["spend"] - 1500),
        actions=["none", "offer"],
        per="customer",
        baseline="none",
    )
    groups, profiles, examples, *_ = found.briefing.content.tables
    assert [row[:3] for row in groups.rows] == [
        ("none", "1,500", "75.0%"),
        ("offer", "500", "25.0%"),
    ]
    ((name, *means),) = profiles.rows
    assert (name, [mean.value for mean in means]) == ("spend", [750, 1750])
    assert [row[0] for row in examples.rows] == [str(i) for i in np.argsort(-spend)[:5]]
    assert "What most sets the groups apart is spend." in words(found)


def test_one_segment_of_several_can_be_what_sets_the_groups_apart():
    rng, count = np.random.default_rng(0), 1000
    segment = rng.choice(list("abcde"), count)
    draws = xr.Dataset(
        {"lift": (SAMPLE, rng.normal(1, 0.01, (2, 100)))},
        {"unit": range(count), "segment": ("unit", segment)},
    )
    draws.coords["age"] = "unit", (segment == "c") + rng.normal(0, 0.5, count)

    def value(d, a):
        return a * (d["lift"] * xr.DataArray(segment == "c", {"unit": d["unit"]}) - 0.5)

    found = dec.decide(draws, utility=value, actions=[0, 1], per="unit")
    assert [row[0] for row in found.briefing.content.tables[1].rows] == ["segment", "age"]


def test_many_tests_are_counted_and_not_listed():
    below = np.arange(200)[:, None] % 4 < np.repeat([0, 3], [60, 40])
    draws = xr.Dataset({"x": ((*SAMPLE, "gene"), np.where(below, -1.0, 1.0)[None])})
    said = words(dec.decide(draws, dec.losses.hypothesis(lambda d: d["x"] < 0, 1, 1)))
    assert "reject 60 60.0% 0.000 to 0.000 accept 40 40.0% 0.750 to 0.750" in said
    assert "more rows" not in said


def test_an_analysis_beside_its_decision_is_no_second_recommendation():
    analysis = dec.cost_effectiveness(
        launch().draws,
        cost=lambda d, a: a * d["y"],
        effect=lambda d, a: a * d["x"],
        actions=[0, 1],
        willingness_to_pay=[0, 2],
    )
    assert "Recommendation" in words(analysis)
    assert not re.search("Recommendation|See also", words(analysis, analysis.at(2)))


def test_the_name_of_a_numbered_unit_is_not_that_of_an_amount_or_an_item():
    draws = normals(x=(0, 0.1)) + xr.DataArray([1.0, 0.0, 2.0], {"store": range(3)})
    options = {"per": "store", "baseline": 1}
    stock = dec.decide(draws, lambda d, a: (d["x"] - a) ** 2, dec.Integer(0, 5), **options)
    said = words(stock, labels={0: "North", 1: "South", 2: "East"})
    assert "Choose 1 for North, 0 for South and 2 for East." in said
    assert "the baseline (1)" in said
    assert "East 1 2 +1 " in said
    mail = dec.decide(draws, lambda d, a: a * (0.5 - d["x"]), [0, 1], **options)
    said = words(mail, labels={0: "Skip", 1: "Mail"})
    assert "Choose 2 of 3 (store): 0 and 2." in said
    assert "1 Skip Mail" in said


def test_an_input_is_named_as_a_whole_or_in_parts():
    draws = launch().draws[["x", "y"]].to_dataarray("part").to_dataset(name="v")
    found = dec.decide(
        draws, utility=lambda d, a: gain(d["v"].to_dataset("part"), a), actions=["old", "new"]
    )
    said = words(
        found,
        dec.value_of_information(found, {"all": "v"}, random_seed=0),
        labels={"v[x]": "Demand", "v": "rate", "y": "returns", "all": "the market"},
    )
    assert "if Demand were below" in said
    assert "if rate[returns] were above" in said
    assert "Learning the market is worth" in said


def test_metrics_and_constraints_take_the_authors_names():
    def churn(d, a):
        return a * d["y"]

    found = dec.decide(
        launch().draws,
        utility=lambda d, a: a * d["x"],
        actions=dec.Continuous(0, 5),
        metrics={"churn": churn},
        subject_to={"ceiling": dec.expected(churn, at_most=2)},
    )
    said = words(found, labels={"churn": "Leavers", "ceiling": "the cap"}).split("Assumptions")[0]
    assert not re.search("churn|ceiling", said)
    assert "Leavers" in said
    assert "the bound of the cap" in said
