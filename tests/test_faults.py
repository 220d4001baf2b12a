"""What holds for every job: under Ctrl-C, threads, repetition, caps on memory, and JAX."""

import gc
import multiprocessing
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from threadpoolctl import threadpool_limits

from pmdecide.batches import map_batches, serial_blas
from pmdecide.display import progress
from pmdecide.model.snapshot import state_of
from tests import jobs
from tests.jobs import JOBS, Shops

QUICK = ["decide, per shop with a total", "marginal_likelihood", "empirical_bayes", "risk"]
EVERY = [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in JOBS]


@pytest.fixture(scope="module")
def case():
    return Shops(shops=6, rows=60, draws=2000)


def run(code):
    root = Path(__file__).resolve().parents[1]
    done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.split()


@pytest.mark.parametrize("name", [name for name in EVERY if "ready-made" not in str(name)])
def test_ctrl_c_stops_a_job_and_leaves_nothing_changed_or_running(name, case, monkeypatch):
    state, draws = state_of(case.model), case.posterior.copy(deep=True)
    threads, stages = set(threading.enumerate()), []

    def interrupt(job, stage, done):
        stages.append(stage)
        raise KeyboardInterrupt

    monkeypatch.setattr(progress._Job, "advance", interrupt)
    with pytest.raises(KeyboardInterrupt):
        JOBS[name](case)
    assert len(stages) == 1
    assert set(threading.enumerate()) <= threads
    assert not multiprocessing.active_children()
    assert state_of(case.model) == state
    xr.testing.assert_identical(case.posterior, draws)


@pytest.mark.parametrize("name", EVERY)
def test_two_threads_get_what_one_gets(name, case):
    fresh = Shops(shops=6, rows=60, draws=2000)
    _ = fresh.model, fresh.means, fresh.coin, fresh.posterior
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(JOBS[name], [fresh, fresh])
    alone = JOBS[name](case).summary()
    pd.testing.assert_frame_equal(first.summary(), alone)
    pd.testing.assert_frame_equal(second.summary(), alone)


@pytest.mark.slow
@pytest.mark.parametrize("new_models", [False, True])
@pytest.mark.parametrize("name", QUICK)
def test_a_hundred_calls_do_not_grow_memory(name, new_models, case):
    def memory_after(calls):
        for _ in range(calls):
            repr(JOBS[name](Shops(shops=6, rows=60, draws=2000) if new_models else case))
        # What was built for a model becomes garbage only once the model has been collected.
        gc.collect()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    memory_after(90 if not new_models else 10)
    tracemalloc.start()
    try:
        assert abs(memory_after(2) - memory_after(8)) < 400_000
    finally:
        tracemalloc.stop()


def test_deciding_on_stored_draws_loads_neither_pymc_nor_matplotlib():
    code = """
import sys
from tests.jobs import Shops, decide_per_shop
shown = repr(decide_per_shop(Shops()))
print("shop 0" in shown, *{"pymc", "pytensor", "matplotlib"} & set(sys.modules))
"""
    assert run(code) == ["True"]


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are those of Linux")
def test_huge_requests_are_refused_under_caps_on_memory_and_time():
    code = """
import resource
from tests.jobs import Shops, dec
case = Shops(predictors=40)
model, draws = case.model, case.posterior
select, decide = dec.spike_and_slab, dec.decide
pages = int(open("/proc/self/statm").read().split()[5])
resource.setrlimit(resource.RLIMIT_DATA, (pages * resource.getpagesize() + 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
for request in (
    lambda: select(draws, "beta", model=model, method="enumerate"),
    lambda: decide(draws, lambda d, a: (d["tau"] - a) ** 2, range(10**9)),
):
    try:
        request()
    except dec.LimitError:
        print("refused")
"""
    assert run(code) == ["refused", "refused"]


@pytest.mark.parametrize(
    "job", [jobs.marginal_likelihood, pytest.param(jobs.bayes_factor, marks=pytest.mark.slow)]
)
def test_jax_gives_the_same_values(job, case):
    with_jax, plain = job(case, backend="jax").summary(), job(case).summary()
    if "evaluations" in plain:
        # Rounding decides the step at which a climb in the search for modes stops.
        np.testing.assert_allclose(with_jax.pop("evaluations"), plain.pop("evaluations"), rtol=0.02)
    pd.testing.assert_frame_equal(with_jax, plain, atol=1e-5)


def test_jax_keeps_its_settings_and_pymc_can_still_change_them():
    found = run(
        "import jax, pytensor, pytensor.tensor as pt\n"
        "from pmdecide.model.graph.function import BatchedFunction, np\n"
        "before, x = dict(jax.config.values), pt.dscalar()\n"
        "(ours,) = BatchedFunction([x], [x + 1e-12], [1.0], 'jax')(np.ones(50))\n"
        "print(before == jax.config.values, (ours > 1).all())\n"
        "print(pytensor.function([x], x + 1e-12, mode='JAX')(1.0).dtype)"
    )
    assert found == ["True", "True", "float64"]


@pytest.mark.parametrize("limit", ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "threadpoolctl"])
def test_a_limit_of_one_thread_is_kept(limit, monkeypatch):
    monkeypatch.setenv(limit, "1")
    with threadpool_limits(1 if limit == "threadpoolctl" else None), serial_blas():
        used = map_batches(lambda _: threading.current_thread(), 100, 1)
    assert set(used) == {threading.current_thread()}
