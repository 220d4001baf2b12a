"""`decide` and `value_of_information` beside hand-written xarray, SciPy and PyMC.

Run `python -m tests.benchmarks.decisions`. Name sections to run only those, and pass `--cpu` to
count CPU time on a busy machine.
"""

import argparse
import logging
import resource
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import xarray as xr
from scipy import optimize, special

import pmdecide as dec
from tests.benchmarks import common
from tests.decisions.common import SAMPLES, SHAPE, autoregressive, dataset, normal, squared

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
        for loss in (squared, newsvendor):
            calls = [
                lambda loss=loss: loss(draws, labelled).mean(SAMPLES).argmin("action"),
                lambda loss=loss: dec.decide(draws, loss, grid).summary(),
            ]
            times, peaks = [timed(c)[0] for c in calls], [peak_megabytes(c) for c in calls]
            yield loss.__name__, *times, times[0] / times[1], *peaks, peaks[0] / peaks[1]

    columns = ["Loss", "Broadcast, s", "decide, s", "Speed-up", "Broadcast, MB", "decide, MB"]
    show("4000 draws x 10,000 actions", [*columns, "Saving"], rows())


def allocation():
    rng, coords = np.random.default_rng(0), {"store": np.arange(100)}
    level = rng.uniform(10, 100, 100)
    draws = dataset(coords, x=level * rng.lognormal(0, 0.3, (*SHAPE, 100)))
    total = 0.9 * level.sum()
    space = dec.Continuous(0, 300, coords=coords, total=total)

    def saturating(d, a):
        return -d["x"] * (1 - np.exp(-a / d["x"])) * (1 + d["store"] / 100)

    def rows():
        for loss in (newsvendor, saturating)[: 1 + full]:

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
                seconds, found = timed(call, 1)
                yield "", name, seconds, base / seconds, f"{mean(found.action.values):.5f}"

    columns = ["Loss", "Method", "Seconds", "Speed-up", "Mean loss at its optimum"]
    show("100 stores share a total, 4000 draws", columns, rows())


def ready_made():
    x = np.tile(np.random.default_rng(0).standard_normal((*SHAPE, 5000)), 20)
    draws, flat, losses = (
        dataset({"gene": np.arange(100_000)}, x=x),
        x.reshape(4000, -1),
        dec.losses,
    )

    def null(d):
        return d["x"] <= 0

    pairs = {
        "squared": (losses.squared("x"), "mean", lambda: flat.mean(axis=0)),
        "absolute": (losses.absolute("x"), "median", lambda: np.median(flat, axis=0)),
        "pinball": (losses.pinball("x", 0.9), "quantile", lambda: np.quantile(flat, 0.9, axis=0)),
        "interval": (
            losses.interval("x"),
            "two quantiles",
            lambda: np.quantile(flat, [0.025, 0.975], axis=0),
        ),
        "linex": (
            losses.linex("x", 0.5),
            "logsumexp",
            lambda: special.logsumexp(-0.5 * flat, axis=0),
        ),
        "hypothesis": (losses.hypothesis(null), "mean of a test", lambda: (flat <= 0).mean(axis=0)),
        "false_discovery": (
            losses.false_discovery(null),
            "the same, sorted",
            lambda: np.sort((flat <= 0).mean(axis=0)),
        ),
        "rank": (
            losses.rank("x"),
            "mean of argsort twice",
            lambda: flat.argsort().argsort().mean(axis=0),
        ),
    }

    def rows():
        nonlocal flat
        for name, (loss, reduction, bare) in pairs.items():
            # What sorts or exponentiates is slow enough to time on fewer draws.
            is_quick = name in ("squared", "hypothesis", "false_discovery")
            some = draws.isel(draw=slice(None if is_quick else 100))
            flat = some["x"].values.reshape(-1, 100_000)
            base = timed(bare, 1 + is_quick)[0]
            seconds = timed(lambda loss=loss, some=some: dec.decide(some, loss), 1 + is_quick)[0]
            yield f"`{name}`", len(flat), reduction, base, seconds, seconds / base

    columns = ["Loss", "Draws", "Bare reduction", "Bare, s", "decide, s", "Ratio"]
    show("Ready-made losses over 100,000 elements", columns, rows())


def prediction():
    import pymc as pm

    from pmdecide.draws import container

    logging.getLogger("pymc").setLevel(logging.ERROR)
    rng, prices = np.random.default_rng(0), np.linspace(1, 10, 50)
    draws = dataset(level=rng.normal(4, 0.1, SHAPE), slope=rng.normal(0.25, 0.02, SHAPE))
    idata = container({"posterior": draws.assign_coords(chain=range(4), draw=range(1000))})
    with pm.Model() as model:
        price = pm.Data("price", np.full(10, 5.0))
        rate = np.exp(pm.Normal("level") - pm.Normal("slope") * price)
        pm.Poisson("sales", rate, observed=np.ones(10))

    def loop():
        revenues = []
        for value in prices:
            pm.set_data({"price": np.full(10, value)}, model=model)
            found = pm.sample_posterior_predictive(idata, model, progressbar=False, random_seed=1)
            revenues.append(value * found["posterior_predictive"]["sales"].mean().item())
        return prices[np.argmax(revenues)]

    def ours():
        return dec.decide(
            idata,
            utility=lambda d, a: a * d["sales"].mean("sales_dim_0"),
            actions=prices,
            predict=dec.Predict("sales", data=lambda a: {"price": a}),
            model=model,
            random_seed=1,
        ).action

    results = {"decide, first call": timed(ours, 1), "decide, again": timed(ours, 1)}
    pm.sample_posterior_predictive(idata, model, progressbar=False)  # Fills the compiler's cache.
    results = {"set_data and sample_posterior_predictive": timed(loop, 1), **results}
    base = next(iter(results.values()))[0]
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
            done = subprocess.run(command, capture_output=True, text=True)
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


SECTIONS = [actions, allocation, ready_made, prediction, coverage, growth, information, streaming]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=", ".join(s.__name__ for s in SECTIONS))
    parser.add_argument("--cpu", action="store_true", help="count CPU time, not wall time")
    parser.add_argument("--full", action="store_true", help="more cases and more repeats")
    parser.add_argument("--capped", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    clock, full = time.process_time if arguments.cpu else clock, arguments.full
    if arguments.capped:
        capped(arguments.capped)
    for section in [] if arguments.capped else SECTIONS:
        if section.__name__ in arguments.sections or not arguments.sections:
            section()
