"""`decide` and `value_of_information` beside hand-written xarray, SciPy and PyMC.

Run `python -m benchmarks.decisions`. Name sections to run only those, and pass `--cpu` to
count CPU time on a busy machine.
"""

import argparse
import logging
import os
import resource
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import xarray as xr
from scipy import optimize, special

import pmdecide as dec
from benchmarks import common
from benchmarks.information import beside_voi, raw_observations
from tests.decisions import constrained
from tests.decisions.calibration import KINDS
from tests.decisions.common import SAMPLES, SHAPE, autoregressive, dataset, normal, squared
from tests.decisions.random_problems import faults, random_case
from tests.decisions.tails import WITH_MEAN, WITHOUT_MEAN, verdicts

clock, full = time.perf_counter, False


def timed(call, repeats=3):
    """The least time of a few calls, and the result."""
    times = []
    for _ in range(repeats):
        start = clock()
        result = call()
        times.append(clock() - start)
    return min(times), result


def peak_megabytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def show(title, columns, rows):
    rounded = ([f"{c:.3g}" if isinstance(c, float) else c for c in row] for row in rows)
    common.show(title, columns, rounded)


def newsvendor(d, a):
    return 3 * np.maximum(d["x"] - a, 0) + np.maximum(a - d["x"], 0)


def actions():
    draws, grid = normal(), np.linspace(-3, 3, 10_000)
    labelled = xr.DataArray(grid, dims="action")

    def rows():
        for loss, skipna in [
            (squared, True),
            (squared, False),
            (newsvendor, True),
            (newsvendor, False),
        ]:
            calls = [
                lambda f=loss, s=skipna: (
                    f(draws, labelled).mean(SAMPLES, skipna=s).argmin("action")
                ),
                lambda f=loss: dec.decide(draws, f, grid).summary(),
            ]
            times, peaks = [timed(c)[0] for c in calls], [peak_megabytes(c) for c in calls]
            yield loss.__name__, skipna, *times, times[0] / times[1], *peaks, peaks[0] / peaks[1]

    columns = ["Loss", "`skipna`", "Broadcast, s", "`decide`, s", "Speed-up", "Broadcast, MB"]
    show("4000 draws x 10,000 actions", [*columns, "`decide`, MB", "Saving"], rows())


def allocation():
    rng, coords = np.random.default_rng(0), {"store": np.arange(100)}
    level = rng.uniform(10, 100, 100)
    draws = dataset(coords, x=level * rng.lognormal(0, 0.3, (*SHAPE, 100)))
    total = 0.9 * level.sum()
    space = dec.Continuous(0, 300, coords=coords, total=total)

    def saturating(d, a):
        return -d["x"] * (1 - np.exp(-a / d["x"])) * (1 + d["store"] / 100)

    def spillover(d, a):
        return newsvendor(d, 0.8 * a + 0.2 * a.roll(store=1))

    def rows():
        for loss in (newsvendor, spillover, saturating)[: 2 + full]:

            def mean(x, loss=loss):
                return float(loss(draws, xr.DataArray(x, coords)).mean(SAMPLES, skipna=False).sum())

            def slsqp(mean=mean):
                limit = {"type": "eq", "fun": lambda x: x.sum() - total}
                start, bounds = np.full(100, total / 100), [(0, 300)] * 100
                return optimize.minimize(
                    mean, start, method="SLSQP", bounds=bounds, constraints=limit
                ).x

            base, point = timed(slsqp, 1)
            yield loss.__name__, "SLSQP", base, 1.0, f"{mean(point):.5f}"
            for name, call in {
                "decide": lambda f=loss: dec.decide(
                    draws, lambda d, a: f(d, a).sum("store", skipna=False), space
                ),
                "decide, per=": lambda f=loss: dec.decide(draws, f, space, per="store"),
            }.items():
                if loss is spillover and "per" in name:
                    continue
                seconds, found = timed(call, 1)
                yield "", name, seconds, base / seconds, f"{mean(found.action.values):.5f}"

    columns = ["Loss", "Method", "Seconds", "Speed-up", "Mean loss at its optimum"]
    show("100 stores share a total, 4000 draws", columns, rows())


def annealed(values, pairs, chosen, chains=64, steps=6000):
    """The best selection that simulated annealing finds. It shares no code with `decide`."""
    rng, both, rows = np.random.default_rng(0), pairs + pairs.T, np.arange(chains)
    order = rng.permuted(np.tile(np.arange(len(values)), (chains, 1)), axis=1)
    gains = values + both[order[:, :chosen]].sum(axis=1)
    for heat in np.geomspace(6, 0.3, steps):
        out, into = (
            rng.integers(chosen, size=chains),
            rng.integers(chosen, len(values), size=chains),
        )
        i, j = order[rows, out], order[rows, into]
        moves = gains[rows, j] - gains[rows, i] - both[i, j] > -heat * rng.exponential(size=chains)
        order[rows[moves], out[moves]], order[rows[moves], into[moves]] = j[moves], i[moves]
        gains[moves] += both[j[moves]] - both[i[moves]]
    return max(values[own].sum() + pairs[np.ix_(own, own)].sum() for own in order[:, :chosen])


def structure():
    def offers():
        draws, options, cost = constrained.offers(20_000)
        budget = dec.expected(cost, at_most=4000)
        seconds, found = timed(lambda: dec.decide(draws, **options, subject_to=budget), 1)
        gain = float(options["utility"](draws, found.action).mean(SAMPLES).sum())
        return "Offers for 20,000 customers", 1, seconds, 1 - gain / found.bound, "Its own bound"

    def projects(count, chosen, runs):
        times, gaps = [], []
        for seed in range(runs):
            (draws, options), values, pairs = constrained.projects(count, chosen, seed)
            seconds, found = timed(partial(dec.decide, draws, **options), 1)
            a, best = found.action.values, annealed(values, pairs, chosen, steps=120 * count)
            times.append(seconds)
            gaps.append(round(1 - (values @ a + a @ pairs @ a) / best, 12))
        return f"{chosen} of {count} projects", runs, np.mean(times), max(gaps), "Annealing"

    def portfolio():
        draws, options = constrained.assets(30)
        seconds, found = timed(lambda: dec.decide(draws, **options, criterion=dec.cvar(0.95)), 1)
        worst = np.sort(options["utility"](draws, found.action), None)[:200].mean()
        least = constrained.least_cvar(draws["r"].values, 0.95)[0]
        return "30 assets under CVaR", 1, seconds, abs(1 + worst / least), "The full programme"

    def curved():
        coords = {"part": list("abc")}
        draws = dataset(coords, x=np.random.default_rng(0).normal([4, 5, 6], 1, (*SHAPE, 3)))

        def loss(d, a):
            return ((d["x"] - a) ** 2).sum("part") + np.log1p(a.prod("part"))

        def room(a):
            return 5 - np.sqrt(a).sum() - a.prod() / 100

        def mean(x):
            return float(loss(draws, xr.DataArray(x, coords)).mean())

        box = dec.Continuous(0, 10, coords=coords, constraints=room)
        seconds, found = timed(lambda: dec.decide(draws, loss, box), 1)
        limits = {"bounds": [(0, 10)] * 3, "constraints": {"type": "ineq", "fun": room}}
        least = optimize.minimize(mean, np.ones(3), tol=1e-12, **limits).fun
        gap = mean(found.action.values) / least - 1
        return "3 components, a curved constraint", 1, seconds, gap, "SLSQP"

    rows = [
        offers(),
        projects(25, 8, 12),
        projects(100, 20, 12 if full else 4),
        portfolio(),
        curved(),
    ]
    show("Structure", ["Problem", "Runs", "Seconds", "Worst relative gap", "Against"], rows)


def constraints():
    runs = 200 if full else 50
    rows = (
        (name, runs, *(f"{share:.1%}" for share in known.coverage(runs)))
        for name, known in constrained.KNOWN.items()
    )
    columns = ["Problem", "Runs", "Value", "Action", "Shadow price"]
    show("Under constraints: within two errors of the truth", columns, rows)
    cases = [constrained.random_case(seed) for seed in range(600 if full else 120)]
    wrong = sum(bool(constrained.faults(case)) for case in cases)
    show("Under constraints: against brute force", ["Problems", "Wrong"], [[len(cases), wrong]])


def newton(flat, exponent):
    centre = flat.mean(axis=0)
    for _ in range(5):
        bend = np.abs(gap := flat - centre) ** (exponent - 2)
        centre = centre + (gap * bend).sum(axis=0) / bend.sum(axis=0) / (exponent - 1)
    return centre


def fullest_window(flat, width):
    ranks = np.arange(len(flat))
    return [x[(x.searchsorted(x + width) - ranks).argmax()] for x in np.sort(flat.T)]


def ready_made():
    def null(d):
        return d["x"] <= 0

    losses = dec.losses
    quick = {
        "`squared`": (losses.squared("x"), "Mean", lambda x: x.mean(axis=0)),
        "`hypothesis`": (losses.hypothesis(null), "Mean of a test", lambda x: (x <= 0).mean(0)),
        "`false_discovery`": (
            losses.false_discovery(null),
            "The same, sorted",
            lambda x: np.sort((x <= 0).mean(axis=0)),
        ),
    }
    slow = {
        "`absolute`": (losses.absolute("x"), "Median", lambda x: np.median(x, axis=0)),
        "`pinball`": (losses.pinball("x", 0.9), "Quantile", lambda x: np.quantile(x, 0.9, axis=0)),
        "`interval`": (
            losses.interval("x"),
            "Two quantiles",
            lambda x: np.quantile(x, [0.025, 0.975], axis=0),
        ),
        "`linex`": (losses.linex("x", 0.5), "`logsumexp`", lambda x: special.logsumexp(-x / 2, 0)),
        "`rank`": (losses.rank("x"), "`argsort` twice", lambda x: x.argsort().argsort().mean(0)),
        "`power`, 3": (losses.power("x", 3), "Five Newton steps", lambda x: newton(x, 3)),
    }
    window = losses.zero_one("x", 0.5), "Sort and search", lambda x: fullest_window(x, 1)
    mode = (
        losses.zero_one("x"),
        "Peak of a histogram",
        lambda x: [np.histogram(own, 30)[0].argmax() for own in x.T],
    )
    concave = (
        losses.power("x", 0.5),
        "Try every draw",
        lambda x: [np.sqrt(abs(own - own[:, None])).mean(axis=1).argmin() for own in x.T],
    )
    groups = [(quick, 4000, 100_000), (quick, 1000, 100_000), (slow, 400, 100_000)]
    groups += [({"`zero_one`, a window": window}, 1000, 5000)]
    groups += [({"`zero_one`, the mode": mode}, 1000, 500), ({"`power`, 0.5": concave}, 1000, 30)]

    def rows():
        for group, count, width in groups:
            x = np.random.default_rng(0).standard_normal((4, count // 4, min(width, 5000)))
            x = np.tile(x, width // x.shape[2])
            draws, repeats = dataset({"gene": np.arange(width)}, x=x), 2 if group is quick else 1
            for name, (loss, reduction, bare) in group.items():
                base = timed(partial(bare, x.reshape(count, width)), repeats)[0]
                seconds = timed(partial(dec.decide, draws, loss), repeats)[0]
                yield name, count, f"{width:,}", reduction, base, seconds, seconds / base

    columns = ["Loss", "Draws", "Elements", "Bare reduction", "Bare, s", "`decide`, s", "Ratio"]
    show("Ready-made losses", columns, rows())


def prediction():
    import pymc as pm

    from pmdecide.draws import container

    logging.getLogger("pymc").setLevel(logging.ERROR)
    rng, prices = np.random.default_rng(0), np.linspace(1, 10, 50)
    stride = 1 if full else 5
    draws = dataset(level=rng.normal(4, 0.1, SHAPE), slope=rng.normal(0.25, 0.02, SHAPE))
    idata = container({"posterior": draws.assign_coords(chain=range(4), draw=range(1000))})
    with pm.Model() as model:
        price = pm.Data("price", np.full(10, 5.0))
        rate = np.exp(pm.Normal("level") - pm.Normal("slope") * price)
        pm.Poisson("sales", rate, observed=np.ones(10))

    def loop():
        revenues = []
        for value in prices[::stride]:
            pm.set_data({"price": np.full(10, value)}, model=model)
            found = pm.sample_posterior_predictive(idata, model, progressbar=False, random_seed=1)
            revenues.append(value * found["posterior_predictive"]["sales"].mean().item())
        return prices[::stride][np.argmax(revenues)]

    def ours():
        return dec.decide(
            idata,
            utility=lambda d, a: a * d["sales"].mean("sales_dim_0"),
            actions=prices,
            predict=dec.Predict("sales", data=lambda a: {"price": a}),
            model=model,
            random_seed=1,
        ).action

    results = {"`decide`, first call": timed(ours, 1), "`decide`, again": timed(ours, 1)}
    pm.sample_posterior_predictive(idata, model, progressbar=False)  # Fills the compiler's cache.
    seconds, best = timed(loop, 1)
    base = seconds * stride
    results = {"`set_data` and `sample_posterior_predictive`": (base, best), **results}
    rows = [
        (name, seconds, base / seconds, float(best)) for name, (seconds, best) in results.items()
    ]
    show(
        "50 prices, 10 Poisson outcomes, 4000 draws",
        ["Method", "Seconds", "Speed-up", "Price"],
        rows,
    )


def coverage():
    def covered(rho, count, runs):
        """Independent arms whose true differences from the baseline are known."""
        rng, hits = np.random.default_rng(count), []
        truth = np.linspace(0, 1, count)
        for _ in range(runs):
            draws = dataset(
                {"arm": range(count)}, x=autoregressive(rng, (*SHAPE, count), rho) + truth
            )
            try:
                table = dec.decide(
                    draws, lambda d, a: d["x"].sel(arm=a), range(count), baseline=0
                ).table
            except dec.DrawsError:
                continue
            hits.append((abs(table["gain"] + truth) <= 1.96 * table["gain_mcse"]).values[-1])
        return f"{np.mean(hits):.1%}", runs - len(hits)

    cases = [(0.0, 2, 400), (0.9, 2, 400), (0.98, 2, 400), (0.9, 100, 300)][: 3 + full]
    columns = ["Autocorrelation", "Actions", "Runs", "Coverage", "Refused"]
    show("95% intervals for a loss difference", columns, ((*c, *covered(*c)) for c in cases))


def calibration():
    def rows():
        for name, kind in KINDS.items():
            runs = kind.runs if full else kind.runs // 4
            shares = ("" if np.isnan(s) else f"{s:.1%}" for s in kind.coverage(runs))
            yield name, runs, *shares

    show("Within two errors of the truth", ["Actions", "Runs", "Value", "Gain", "Action"], rows())


def brute_force():
    counts = Counter()
    for seed in range(2000 if full else 200):
        case = random_case(seed)
        try:
            outcome = "wrong" if faults(case) else "right"
        except dec.PmdecideError:
            outcome = "refused"
        counts[case.kind, outcome] += 1
    outcomes, kinds = ("right", "wrong", "refused"), sorted({kind for kind, _ in counts})
    rows = ([kind, *(counts[kind, outcome] for outcome in outcomes)] for kind in kinds)
    show("Random problems against brute force", ["Actions", "Right", "Wrong", "Refused"], rows)


def tails():
    cases = [(1000, 0), (4000, 0), (16_000, 0), (1000, 0.9), (4000, 0.9), (16_000, 0.9)]

    def cell(loss, truth, draws, rho):
        runs = (100 if draws < 10_000 else 25) * (4 if full else 1)
        refused, flagged, misses = verdicts(loss, draws, rho, runs, truth)
        shares = [refused, flagged] + ([] if np.isnan(truth) else [np.mean(misses < 2)])
        return " / ".join(f"{100 * share:.0f}" for share in shares)

    losses = {name: (loss, np.nan) for name, loss in WITHOUT_MEAN.items()} | WITH_MEAN
    rows = ([name, *(cell(*pair, *case) for case in cases)] for name, pair in losses.items())
    columns = ["Loss", *(f"{draws:,} draws" + f", AR {rho}" * bool(rho) for draws, rho in cases)]
    show("Heavy tails: % refused / % that fail the check / % of answers covered", columns, rows)


def growth():
    def rows():
        for draws, count in [(4000, 1000), (40_000, 1000), (4000, 10_000), (40_000, 10_000)]:
            sample, grid = normal(shape=(4, draws // 4)), np.linspace(-3, 3, count)

            def call(sample=sample, grid=grid):
                return dec.decide(sample, squared, grid)

            yield f"{draws:,}", f"{count:,}", timed(call, 1)[0], peak_megabytes(call)

    show("Growth", ["Draws", "Actions", "Seconds", "Peak MB"], rows())


def information():
    def gain(d, a):
        return a * (d["p1"] - d["p2"])

    def trial(d, size, rng):
        return rng.normal(d["p1"], size**-0.5)

    cases = {
        "everything": ({}, 0.479811),
        "p1": ({"var_names": "p1"}, 0.083315),
        "p2": ({"var_names": "p2"}, 0.395593),
        "1 observation": ({"experiment": trial, "sizes": 1}, 0.025127),
        "100 observations": ({"experiment": trial, "sizes": 100}, 0.082118),
    }
    rngs = map(np.random.default_rng, range(40 if full else 10))
    samples = [dataset(p1=rng.normal(1, 1, SHAPE), p2=rng.normal(0, 2, SHAPE)) for rng in rngs]
    decisions = [dec.decide(draws, utility=gain, actions=[0, 1]) for draws in samples]

    def rows():
        for name, (options, truth) in cases.items():
            start = clock()
            found = [
                dec.value_of_information(d, **options, random_seed=i)
                for i, d in enumerate(decisions, 99)
            ]
            seconds, values = (clock() - start) / len(found), np.array([f.value for f in found])
            spread = np.sqrt(np.mean((values - truth) ** 2))
            yield name, truth, values.mean(), spread, np.mean([f.mcse for f in found]), seconds

    columns = ["Learning", "Exact", "Mean", "RMSE", "Mean reported error", "Seconds"]
    show(f"Value of information, {len(samples)} samples of 4000 draws", columns, rows())
    beside_voi(full)
    raw_observations(full)


def streaming():
    import dask.array as da

    with tempfile.TemporaryDirectory() as folder:
        x = da.random.default_rng(0).random((4, 25_000, 4000), chunks=(4, 250, 4000))
        draws = xr.Dataset({"x": ((*SAMPLES, "site"), x)})
        draws.to_zarr(
            Path(folder) / "draws.zarr", consolidated=False, encoding={"x": {"compressors": None}}
        )
        draws.to_netcdf(Path(folder) / "draws.nc", engine="h5netcdf")
        rows = []
        for name in ("draws.zarr", "draws.nc"):
            command = [sys.executable, "-m", __spec__.name, "--capped", str(Path(folder) / name)]
            command += ["--cpu"] * (clock is time.process_time)
            # Arrow's own allocator reserves a gigabyte that it does not use, which the cap counts.
            plain = os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system"}
            done = subprocess.run(command, capture_output=True, text=True, env=plain)
            assert done.returncode == 0, done.stderr
            rows += [line.split("|") for line in done.stdout.splitlines()]
    columns = ["Store", "Call", "Seconds", "Peak resident MB so far"]
    show(
        f"A {x.nbytes / 1e9:.1f} GB posterior, with the process's data capped at 1 GB",
        columns,
        rows,
    )


def capped(path):
    resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))
    is_zarr = path.endswith("zarr")
    draws = (
        xr.open_zarr(path, consolidated=False)
        if is_zarr
        else xr.open_dataset(path, chunks={"draw": 250})
    )

    def gain(d, a):
        return a * (d["x"].mean("site", skipna=False) + d["x"].isel(site=0) - 0.99)

    def too_many():
        try:
            dec.decide(draws, gain, range(10_000))
        except dec.LimitError:
            return
        raise AssertionError("A billion cells were not refused.")

    def run(name, call):
        seconds, result = timed(call, 1)
        peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1e3
        print(f"{'Zarr' if is_zarr else 'NetCDF'}|{name}|{seconds:.2g}|{peak:.0f}")
        return result

    decision = run("`decide`, 2 actions", lambda: dec.decide(draws, utility=gain, actions=[0, 1]))
    run("`value_of_information`, perfect", lambda: dec.value_of_information(decision))
    if is_zarr:
        run(
            "`value_of_information`, one site",
            lambda: dec.value_of_information(decision, lambda d: d["x"][..., 0]),
        )
        run("`losses.squared`, 4000 sites", lambda: dec.decide(draws, dec.losses.squared("x")))
        run("Refusing a billion cells", too_many)


SECTIONS = [
    actions,
    allocation,
    structure,
    constraints,
    ready_made,
    prediction,
    coverage,
    calibration,
    brute_force,
    tails,
    growth,
    information,
    streaming,
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=", ".join(s.__name__ for s in SECTIONS))
    parser.add_argument("--cpu", action="store_true", help="count CPU time, not wall time")
    parser.add_argument("--full", action="store_true", help="more cases and more repeats")
    parser.add_argument("--capped", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    clock, full = time.process_time if arguments.cpu else clock, arguments.full
    if arguments.cpu:
        os.environ[common.ON_CPU] = "1"
    if arguments.capped:
        capped(arguments.capped)
    for section in [] if arguments.capped else SECTIONS:
        if section.__name__ in arguments.sections or not arguments.sections:
            section()
