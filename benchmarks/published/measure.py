"""The measurements, and their tables."""

import signal
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import pymc as pm

import pmdecide as dec
from benchmarks.common import header, row, show
from benchmarks.published.cache import Cache, Seconds, clocked, sample
from tests.harness import MAX_Z

# The grids' own error, and twice the default target.
GRID_ERROR, MAX_MCSE = 1e-4, 0.02


class TooSlow(BaseException):
    """Not an Exception, which the code that it interrupts might catch."""


@dataclass(frozen=True)
class Outcome:
    """One call. `failure` says why there is no value."""

    seconds: Seconds
    value: float = np.nan
    mcse: float = np.nan
    failure: str | None = None

    def score(self, truth, known_to):
        """Error over reported error."""
        return (self.value - truth) / np.hypot(self.mcse, known_to)


class Calls:
    """Times calls of pmdecide, stops each at `limit` CPU seconds, and lists those that fail."""

    def __init__(self, limit):
        self.limit, self.count, self.failures = limit, 0, []

    def __call__(self, label, call):
        def stop(*_):
            raise TooSlow

        def attempt():
            signal.signal(signal.SIGPROF, stop)
            signal.setitimer(signal.ITIMER_PROF, self.limit)
            try:
                return *call(), None
            except TooSlow:
                return np.nan, np.nan, f"stopped at {self.limit:g} s"
            except Exception as error:
                kind = "refused" if isinstance(error, dec.PmdecideError) else "crashed"
                return np.nan, np.nan, f"{kind}: {type(error).__name__}: {error}"
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)

        found, seconds = clocked(attempt)
        outcome = Outcome(seconds, *found)
        self.count += 1
        if outcome.failure:
            self.failures.append(f"- {label}, {' '.join(outcome.failure.split())}")
        return outcome

    def test(self, label, draws, model, null, seed):
        def call():
            found = dec.bayes_factor(draws, null, model=model, random_seed=seed, progressbar=False)
            return found.log_bf10, found.mcse

        return self(f"{label}, {atom(null)}", call)

    def evidence(self, label, draws, model, seed):
        def call():
            found = dec.marginal_likelihood(draws, model=model, random_seed=seed, progressbar=False)
            return found.log_marginal_likelihood, found.mcse

        return self(f"{label}, evidence", call)

    def empirical_bayes(self, label, model, names):
        def call():
            found = dec.empirical_bayes(names, model=model, random_seed=1, progressbar=False)
            str(found)
            return found.log_marginal_likelihood, found.log_marginal_likelihood_mcse

        return self(label, call)

    def report(self):
        print(f"\n{len(self.failures)} of {self.count} calls gave no answer.\n")
        print(*self.failures, sep="\n")


def warm_up(folder):
    """Pay for imports before any clock runs, as the short run of `pm.sample` does."""
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", pm.Normal("mu"), shape=3), observed=[0.0, 1.0, 3.0])
    draws = Cache(warm_up, folder).kept("draws", lambda: sample(model))
    dec.bayes_factor(draws, {"mu": 0}, model=model, random_seed=1, progressbar=False)


def atom(null):
    return ", ".join(f"`{name}` = {value}" for name, value in null.items())


def both(seconds):
    return f"{seconds.cpu:.1f} ({seconds.wall:.1f})"


def ratio(outcome, seconds):
    """On both clocks. A call that gave no answer is infinitely slow."""
    return np.full(2, np.inf) if outcome.failure else np.divide(outcome.seconds, seconds)


def shown(ratios):
    return "no answer" if np.isinf(ratios[0]) else f"{ratios[0]:.2f} ({ratios[1]:.2f})"


def summarise(title, ratios):
    rows = [
        (name, shown(np.median(found, axis=0)), shown(np.max(found, axis=0)))
        for name, found in ratios.items()
        if found
    ]
    show(title, ["Ratio of times, CPU (wall)", "Median", "Worst"], rows)


def answers(calls, label, case, draws, seed, with_evidence):
    found = [calls.test(label, draws, case.model, null, seed) for null in case.nulls]
    return found + ([calls.evidence(label, draws, case.model, seed)] if with_evidence else [])


def scores_of(calls, cache, found, seed, with_twin):
    """Errors over reported errors of the two tests, and of the evidence if it is in `found`."""
    case = cache.build()
    if case.exact:
        whole, *nulls = cache.exact()
        truths = [*((whole[0] - value, np.hypot(whole[1], e)) for value, e in nulls), whole]
    elif with_twin:
        twin, draws, label = case.twin(), cache.twin_draws(), f"{cache.name}'s twin"
        # Another seed, so that the two errors are independent.
        other = [calls.test(label, draws, twin, case.nulls[0], 1000 + seed)]
        other += [Outcome(None), calls.evidence(label, draws, twin, 1000 + seed)]
        truths = [(outcome.value, outcome.mcse) for outcome in other]
    else:
        return []
    return [outcome.score(*truth) for outcome, truth in zip(found, truths, strict=False)]


def bayes_factors(title, chosen, limit, seeds, only_tests):
    """`chosen` holds pairs of a family and a Cache. The first seed's calls give the times."""
    calls, scores, ratios = Calls(limit), defaultdict(list), defaultdict(list)
    header(
        f"{title}: Bayes factors",
        *(
            "Model",
            "Family",
            "Divergences",
            "Atom",
            "log BF10",
            "`pm.sample`, s",
            "Test, s",
            "Test / fit",
        ),
        *("Second / first", "Errors / reported"),
    )
    for family, cache in chosen:
        runs, own = [], []
        for seed in range(1, seeds + 1):
            case, (draws, sampling) = cache.build(), cache.fit()
            runs.append(answers(calls, cache.name, case, draws, seed, not only_tests))
            own += scores_of(calls, cache, runs[-1], seed, not only_tests)
        first, second, *_ = runs[0]
        cost, again = ratio(first, sampling), ratio(second, first.seconds)
        scores[family] += (own := [score for score in own if np.isfinite(score)])
        ratios["Test / fit"].append(cost)
        if family == "crossed slopes":
            ratios["Test / fit, crossed slopes"].append(cost)
        if not first.failure:
            ratios["Second test / first"].append(again)
        row(
            *(cache.name, family, int(draws["sample_stats"]["diverging"].sum())),
            atom(case.nulls[0]),
            first.failure.split(":")[0] if first.failure else estimate(first),
            *(both(sampling), both(first.seconds), shown(cost), shown(again)),
            " ".join(f"{score:+.1f}" for score in own),
        )
    summarise(f"{title}: cost", ratios)
    scores["all"] = [score for found in scores.values() for score in found]
    rows = [
        (
            family,
            len(found),
            f"{np.sqrt(np.mean(np.square(found))):.2f}",
            f"{max(np.abs(found)):.1f}",
        )
        for family, found in scores.items()
        if found
    ]
    show(f"{title}: error over reported error", ["Family", "Answers", "RMS", "Worst"], rows)
    calls.report()


def estimate(outcome):
    return f"{outcome.value:.3f} ± {outcome.mcse:.3f}"


def empirical_bayes(title, chosen, limit):
    calls, ratios = Calls(limit), []
    header(
        f"{title}: empirical Bayes",
        *("Model", "Estimated", "Log maximum", "`pm.sample`, s", "Printout, s", "Printout / fit"),
    )
    for _, cache in chosen:
        case = cache.build()
        if case.hyperparameters:
            sampling = cache.fit()[1]
            found = calls.empirical_bayes(cache.name, case.model, case.hyperparameters)
            ratios.append(ratio(found, sampling))
            row(
                *(cache.name, ", ".join(f"`{name}`" for name in case.hyperparameters)),
                found.failure.split(":")[0] if found.failure else estimate(found),
                *(both(sampling), both(found.seconds), shown(ratios[-1])),
            )
    summarise(f"{title}: cost of empirical Bayes", {"Printout / fit": ratios})
    calls.report()


def verdict(outcome, truth):
    if outcome.failure:
        return outcome.failure.split(":")[0]
    if not abs(outcome.score(truth, GRID_ERROR)) <= MAX_Z:
        return "wrong"
    return "right" if outcome.mcse <= MAX_MCSE else "right but imprecise"


def multimodal(builders, limit, seeds):
    """The evidence from draws in one mode, or the Bayes factor where the null has the modes."""
    calls, tally = Calls(limit), Counter()
    header(
        "Multimodal models",
        *("Model", "Parameters", "Mass of the sampled mode", "Error", "Verdict", "CPU (wall), s"),
    )
    for build in builders:
        for seed in range(1, seeds + 1):
            case, name = build(), build.__name__
            draws = case.draws(seed)
            if case.null:
                found, truth = calls.test(name, draws, case.model, case.null, seed), case.log_bf10
            else:
                found, truth = calls.evidence(name, draws, case.model, seed), case.log_evidence
            tally[verdict(found, truth)] += 1
            row(
                *(name, sum(values[0, 0].size for values in draws.values())),
                "null model" if case.null else f"{case.visited_share:.3g}",
                "" if found.failure else f"{found.value - truth:+.4f} ± {found.mcse:.4f}",
                *(verdict(found, truth), both(found.seconds)),
            )
    print(f"\n{', '.join(f'{count} {word}' for word, count in tally.most_common())}.")
    calls.report()
