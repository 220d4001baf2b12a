"""Cost and honesty of Bayes factors and of empirical Bayes, on models that others wrote."""

import argparse
import logging
import os
import tempfile
import warnings
from pathlib import Path

from benchmarks.published import held_out, measure, tuning
from benchmarks.published.cache import Cache
from benchmarks.published.case import POSTERIORDB, SHARED_DATA, MissingData
from tests.models.multimodal import MULTIMODAL

SETS = {"tuning": tuning.FAMILIES, "held-out": held_out.FAMILIES}


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.published", description=__doc__)
    add = parser.add_argument
    add("--sets", nargs="+", choices=SETS, default=["tuning"])
    add("--models", nargs="+", default=[""], help="parts of the names of models or families")
    add("--cache", type=Path, help="a folder for draws, times of sampling and exact values")
    add("--posteriordb", help=f"a checkout of stan-dev/posteriordb; default ${POSTERIORDB}")
    add("--data", help=f"the folder of CSV files; default ${SHARED_DATA} or ../shared/data")
    add("--seeds", type=int, default=1, help="runs of pmdecide on each model's draws")
    add("--limit", type=float, default=300, help="CPU seconds at which a call is stopped")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--only-tests", action="store_true", help="leave out the evidence and the twins")
    instead("--empirical", action="store_true", help="time the printout of empirical_bayes")
    instead("--multimodal", action="store_true", help="tally the models with several modes")
    instead("--fill", action="store_true", help="fill the cache, and do not run pmdecide")
    return parser.parse_args()


def choose(families, parts, folder):
    for family, builders in families.items():
        for build in builders:
            if any(part in build.__name__ or part in family for part in parts):
                try:
                    build()
                except MissingData as error:
                    print(f"<!-- {build.__name__} is left out: {error} -->")
                else:
                    yield family, Cache(build, folder)


def run(options, folder):
    if not options.fill:
        measure.warm_up(folder)
    if options.multimodal:
        chosen = [b for b in MULTIMODAL if any(part in b.__name__ for part in options.models)]
        measure.multimodal(chosen, options.limit, options.seeds)
        return
    for name in options.sets:
        title = f"{name.capitalize()} set"
        chosen = list(choose(SETS[name], options.models, folder))
        if not chosen:
            print(f"<!-- No model of the {name} set was chosen. -->")
        elif options.fill:
            for _, cache in chosen:
                cache.fill()
        elif options.empirical:
            measure.empirical_bayes(title, chosen, options.limit)
        else:
            measure.bayes_factors(title, chosen, options.limit, options.seeds, options.only_tests)


if __name__ == "__main__":
    options = parse()
    logging.getLogger("pymc").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    for variable, given in {POSTERIORDB: options.posteriordb, SHARED_DATA: options.data}.items():
        if given:
            os.environ[variable] = given
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.cache or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        run(options, folder)
