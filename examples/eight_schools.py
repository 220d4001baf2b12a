"""Does coaching raise test scores? A decision, a Bayes factor and an empirical Bayes fit.

The data are the estimated effects of coaching on SAT-V scores in eight schools, with their standard
errors, from Rubin (1981), "Estimation in parallel randomized experiments". The cost is made up.
"""

import pymc as pm

import pmdecide as dec

SCHOOLS = list("ABCDEFGH")
EFFECT = [28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0]
STANDARD_ERROR = [15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0]
COST = 4.5  # Coaching pays if it adds more points than this.


def gain(draws, action):
    return (draws["theta"] - COST) * (action == "coach")


def main():
    with pm.Model(coords={"school": SCHOOLS}):
        mu = pm.Normal("mu", 0, 5)
        tau = pm.HalfCauchy("tau", 5)
        z = pm.Normal("z", dims="school")
        theta = pm.Deterministic("theta", mu + tau * z, dims="school")
        pm.Normal("y", theta, STANDARD_ERROR, observed=EFFECT, dims="school")
        idata = pm.sample(chains=4, target_accept=0.95, random_seed=1)

        print("\n# Should each school keep its coaching?\n")
        decision = dec.decide(idata, utility=gain, actions=["coach", "stop"], per="school")
        print(decision)

        print("\n# Are there no differences between schools?\n")
        test = dec.bayes_factor(idata, {"tau": 0}, random_seed=1)
        print(test)

        print("\n# Which mean and spread do the data alone favour?\n")
        fit = dec.empirical_bayes(["mu", "tau"], idata=idata, random_seed=1)
        print(fit)
    return decision, test, fit


if __name__ == "__main__":
    main()
