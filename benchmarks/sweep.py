"""Time every public job and its displays: `python -m benchmarks.sweep [--pythons ...]`.

Each row comes from a fresh process with empty compiler caches. With `--cpu` the times are CPU
times, which a busy machine disturbs less.
"""

import argparse
import io
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pmdecide as dec
from benchmarks.common import ON_CPU, clock, header, row, timed
from benchmarks.further_jobs import FURTHER_JOBS
from tests.jobs import JOBS, Shops

EVERY_JOB = dict(sorted((JOBS | FURTHER_JOBS).items()))
SIZES = {"small": {}, "large": {"shops": 300, "rows": 3000, "predictors": 6, "actions": 200}}
TIMES = ("cold", "warm", "display", "figure", "report", "store", "stop")
GROWTH = [
    ("marginal_likelihood", "draws", {"shops": 100, "rows": 1000, "draws": 4000}),
    ("marginal_likelihood", "shops", {"shops": 300, "rows": 6000}),
    ("marginal_likelihood", "rows", {"rows": 100_000}),
    ("decide, a list", "actions", {"actions": 2000}),
    ("decide, per shop with a total", "shops", {"shops": 100, "rows": 2000}),
    ("decide, per shop with a service level", "shops", {"shops": 100, "rows": 2000}),
    ("empirical_prior", "shops", {"shops": 3000, "rows": 30_000, "draws": 4}),
    ("spike_and_slab of a default model", "rows", {"rows": 10_000}),
    ("empirical_bayes", "shops", {"shops": 300, "rows": 6000}),
    ("spike_and_slab", "predictors", {"predictors": 5}),
]


def delay_after_ctrl_c(job, case, wait):
    stopped, pressed = threading.Event(), []

    def press():
        # Python drops a signal that lands in a finaliser, and then a user would press again.
        while not stopped.wait(1 if pressed else wait):
            pressed.append(clock())
            os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=press).start()
        while True:
            job(case)
    except KeyboardInterrupt:
        stopped.set()
        return clock() - pressed[0]


def measure(name, sizes, whole):
    """Runs in the fresh process. The model and the draws exist before the clock starts."""
    case = Shops(**sizes)
    needs_model = not name.startswith(("decide", "value")) or "Predict" in name
    _ = case.posterior, needs_model and (case.model, case.means, case.coin)
    result, first = timed(EVERY_JOB[name], case)
    found = {"cold": first, "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10}
    if whole:
        import matplotlib.pyplot  # noqa: F401

        found["warm"] = timed(EVERY_JOB[name], case)[1]
        found["display"] = timed(lambda: (repr(result), result._repr_html_(), result.summary()))[1]
        found["figure"] = timed(lambda: result.plot().figure.savefig(io.BytesIO()))[1]
        found["report"] = timed(lambda: (dec.report(result)._repr_html_(), result.to_datatree()))[1]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "result.nc"
            found["store"] = timed(lambda: (result.save(path), dec.load(path)))[1]
        found["stop"] = delay_after_ctrl_c(EVERY_JOB[name], case, 0.4 * found["warm"])
    print(json.dumps(found))


def in_fresh_process(python, code):
    with tempfile.TemporaryDirectory() as empty:
        caches = {"PYTENSOR_FLAGS": f"base_compiledir={empty}", "NUMBA_CACHE_DIR": empty}
        env = os.environ | caches | {"MPLBACKEND": "agg"}
        done = subprocess.run([python, "-c", code], env=env, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def measured(python, *arguments):
    return in_fresh_process(python, f"from benchmarks.sweep import measure; measure{arguments}")


def sweep(python, names):
    code = "import json, importlib.metadata as m; print(json.dumps(m.version('pymc')))"
    version = in_fresh_process(python, code)
    header(
        f"PyMC {version}",
        "Job",
        "Size",
        "Cold",
        "Warm",
        "Displays",
        "Figure",
        "Report",
        "Storing",
        "Ctrl-C",
        "Peak MB",
    )
    for statement in ("import pmdecide", "from pmdecide import decide"):
        code = f"import time; t = time.process_time(); {statement}; print(time.process_time() - t)"
        row(f"`{statement}`", "", f"{in_fresh_process(python, code):.2f}", *[""] * 7)
    for name in names:
        for size, sizes in SIZES.items():
            found = measured(python, name, sizes, True)
            times = [found[key] for key in TIMES]
            row(name, size, *(f"{t:.2f}" for t in times), round(found["memory"]))


def growth(python, names):
    header("Growth", "Job", "Ten times the", "From", "Seconds", "Then", "Peak MB", "Then")
    for name, grown, sizes in GROWTH:
        if name in names:
            before = measured(python, name, sizes, False)
            after = measured(python, name, sizes | {grown: 10 * sizes[grown]}, False)
            memory = round(before["memory"]), round(after["memory"])
            row(
                name,
                grown,
                f"{sizes[grown]:,}",
                f"{before['cold']:.1f}",
                f"{after['cold']:.1f}",
                *memory,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pythons", nargs="+", default=[sys.executable], help="one for each PyMC")
    parser.add_argument("--jobs", nargs="+", default=[""], help="parts of the jobs' names")
    parser.add_argument("--sections", nargs="+", default=["sweep", "growth"])
    parser.add_argument("--cpu", action="store_true", help="count CPU time, not wall-clock time")
    options = parser.parse_args()
    if options.cpu:
        os.environ[ON_CPU] = "1"
    chosen = [name for name in EVERY_JOB if any(part in name for part in options.jobs)]
    for interpreter in options.pythons if "sweep" in options.sections else ():
        sweep(interpreter, chosen)
    if "growth" in options.sections:
        growth(options.pythons[0], chosen)
