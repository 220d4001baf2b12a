"""Timing and Markdown tables for the benchmarks."""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

# A variable of the environment, so that new processes count the same clock.
ON_CPU = "PMDECIDE_BENCHMARK_CPU"


def clock():
    return time.process_time() if os.environ.get(ON_CPU) else time.perf_counter()


def timed(function, *arguments, **options):
    start = clock()
    return function(*arguments, **options), clock() - start


def in_a_new_process(function, *arguments, start="spawn"):
    with ProcessPoolExecutor(1, get_context(start)) as pool:
        return pool.submit(function, *arguments).result()


def header(title, *columns):
    print(f"\n### {title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def show(title, columns, rows):
    header(title, *columns)
    for cells in rows:
        row(*cells)
