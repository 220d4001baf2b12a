"""Executors, memory, threads and interruption."""

import _thread
import multiprocessing
import os
import signal
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pmdecide as dec
from pmdecide.rules.risk_table import BATCH_ROWS
from tests.models.conjugate_families import normal

SQUARED = dec.losses.squared("theta")
GRID = {"theta": np.linspace(0, 2, 4)}
DRAWS = BATCH_ROWS + 1000


def compare(half=lambda d: d["x"] / 2, executor=None):
    """Eight batches, two to a point, with a randomised rule among the rules."""
    rules = {"half": half, "noisy": lambda d, rng: d["x"] + rng.normal(size=d.sizes["draw"])}
    result = dec.risk(
        rules, SQUARED, at=GRID, draws=DRAWS, executor=executor, model=normal(), random_seed=1
    )
    return result.datasets()["risk"]


def half_that_kills_one_worker(marker):
    caller = os.getpid()

    def half(d):
        if os.getpid() != caller and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return d["x"] / 2

    return half


def local_cluster(**options):
    distributed = pytest.importorskip("distributed")
    return distributed.LocalCluster(
        host="127.0.0.1",
        protocol="tcp://",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        threads_per_worker=1,
        **options,
    )


def test_any_number_of_processes_gives_the_same_result_and_one_may_be_killed(tmp_path):
    # Workers forked from a server that has imported PyMC need not import it again.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pmdecide.rules"])
    for workers in (1, 3):
        with ProcessPoolExecutor(workers, mp_context=context) as pool:
            xr.testing.assert_identical(compare(executor=pool), compare())
    with ProcessPoolExecutor(2, mp_context=context) as pool:
        found = compare(half_that_kills_one_worker(tmp_path / "killed"), pool)
    assert (tmp_path / "killed").exists()
    xr.testing.assert_identical(found, compare())


def test_a_dask_cluster_gives_the_same_result_and_passes_on_a_refusal():
    with local_cluster(n_workers=2, processes=False) as cluster, cluster.get_client() as client:
        xr.testing.assert_identical(compare(executor=client.get_executor()), compare())
        with pytest.raises(dec.LossError, match="'half' returned NaN"):
            compare(lambda d: d["x"].where(d["x"] < 5.5), client.get_executor())


@pytest.mark.slow
def test_a_dask_cluster_loses_no_result_with_a_killed_worker(tmp_path):
    with local_cluster(n_workers=2) as cluster, cluster.get_client() as client:
        found = compare(half_that_kills_one_worker(tmp_path / "killed"), client.get_executor())
    assert (tmp_path / "killed").exists()
    xr.testing.assert_identical(found, compare())


def test_calls_from_two_threads_do_not_disturb_each_other():
    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(lambda _: compare(), range(2)):
            xr.testing.assert_identical(found, compare())


@pytest.mark.slow
def test_memory_is_bounded_when_data_sets_are_large():
    with pm.Model() as model:
        pm.Normal("x", pm.Flat("theta"), observed=np.zeros(100_000))
    tracemalloc.start()
    try:
        dec.risk(lambda d: d["x"].mean(axis=-1), SQUARED, at={"theta": 0}, draws=400, model=model)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.25 * (400 * 100_000 * 8)


def test_ctrl_c_stops_within_a_batch(request):
    # A process that was started in the background ignores the signal.
    before, calls = signal.signal(signal.SIGINT, signal.default_int_handler), []
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def half(d):
        if d.sizes["draw"] == BATCH_ROWS:
            calls.append(_thread.interrupt_main())
        return d["x"] / 2

    with pytest.raises(KeyboardInterrupt):
        dec.risk(half, SQUARED, at=GRID, draws=10**7, model=normal())
    assert len(calls) <= 1


def test_the_model_is_left_as_it_was():
    with pm.Model() as model:
        x = pm.Normal("x", pm.Normal("theta"), pm.Data("sd", 1.0), observed=0.5)
    before = model.str_repr(), x.owner.inputs[0].get_value().bit_generator.state
    dec.risk(lambda d: d["x"], SQUARED, at={"sd": [2, 3]}, draws=100, model=model)
    assert before == (model.str_repr(), x.owner.inputs[0].get_value().bit_generator.state)
    assert model["sd"].get_value() == 1
