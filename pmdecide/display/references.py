"""The works that a methods section can cite, by the words that cite them."""

from collections.abc import Iterable

_JASA = "Journal of the American Statistical Association"

REFERENCES = {
    "Berger 1985": (
        "Berger, J. O. (1985). *Statistical Decision Theory and Bayesian Analysis*, 2nd edition. "
        "Springer."
    ),
    "Berger and Sellke 1987": (
        "Berger, J. O. and Sellke, T. (1987). Testing a point null hypothesis: the "
        f"irreconcilability of P values and evidence. *{_JASA}* 82(397), 112–122."
    ),
    "Friedman 1991": (
        "Friedman, J. H. (1991). Multivariate adaptive regression splines. *The Annals of "
        "Statistics* 19(1), 1–67."
    ),
    "Green 1995": (
        "Green, P. J. (1995). Reversible jump Markov chain Monte Carlo computation and Bayesian "
        "model determination. *Biometrika* 82(4), 711–732."
    ),
    "Kass and Raftery 1995": (
        f"Kass, R. E. and Raftery, A. E. (1995). Bayes factors. *{_JASA}* 90(430), 773–795."
    ),
    "Klugkist, Kato and Hoijtink 2005": (
        "Klugkist, I., Kato, B. and Hoijtink, H. (2005). Bayesian model selection using "
        "encompassing priors. *Statistica Neerlandica* 59(1), 57–69."
    ),
    "Longstaff and Schwartz 2001": (
        "Longstaff, F. A. and Schwartz, E. S. (2001). Valuing American options by simulation: a "
        "simple least-squares approach. *The Review of Financial Studies* 14(1), 113–147."
    ),
    "Meng and Wong 1996": (
        "Meng, X.-L. and Wong, W. H. (1996). Simulating ratios of normalizing constants via a "
        "simple identity: a theoretical exploration. *Statistica Sinica* 6(4), 831–860."
    ),
    "Mitchell and Beauchamp 1988": (
        "Mitchell, T. J. and Beauchamp, J. J. (1988). Bayesian variable selection in linear "
        f"regression. *{_JASA}* 83(404), 1023–1032."
    ),
    "Morris 1983": (
        "Morris, C. N. (1983). Parametric empirical Bayes inference: theory and applications. "
        f"*{_JASA}* 78(381), 47–55."
    ),
    "Neal 2001": (
        "Neal, R. M. (2001). Annealed importance sampling. *Statistics and Computing* 11(2), "
        "125–139."
    ),
    "Rockafellar and Uryasev 2000": (
        "Rockafellar, R. T. and Uryasev, S. (2000). Optimization of conditional value-at-risk. "
        "*Journal of Risk* 2(3), 21–41."
    ),
    "Rouder et al. 2012": (
        "Rouder, J. N., Morey, R. D., Speckman, P. L. and Province, J. M. (2012). Default Bayes "
        "factors for ANOVA designs. *Journal of Mathematical Psychology* 56, 356–374."
    ),
    "Schönbrodt and Wagenmakers 2018": (
        "Schönbrodt, F. D. and Wagenmakers, E.-J. (2018). Bayes factor design analysis: planning "
        "for compelling evidence. *Psychonomic Bulletin & Review* 25(1), 128–142."
    ),
    "Schönbrodt et al. 2017": (
        "Schönbrodt, F. D., Wagenmakers, E.-J., Zehetleitner, M. and Perugini, M. (2017). "
        "Sequential hypothesis testing with Bayes factors: efficiently testing mean differences. "
        "*Psychological Methods* 22(2), 322–339."
    ),
    "Stephens 2017": (
        "Stephens, M. (2017). False discovery rates: a new deal. *Biostatistics* 18(2), 275–294."
    ),
    "Stinnett and Mullahy 1998": (
        "Stinnett, A. A. and Mullahy, J. (1998). Net health benefits: a new framework for the "
        "analysis of uncertainty in cost-effectiveness analysis. *Medical Decision Making* "
        "18(2 Suppl), S68–S80."
    ),
    "Strong, Oakley and Brennan 2014": (
        "Strong, M., Oakley, J. E. and Brennan, A. (2014). Estimating multiparameter partial "
        "expected value of perfect information from a probabilistic sensitivity analysis sample: "
        "a nonparametric regression approach. *Medical Decision Making* 34(3), 311–326."
    ),
    "Strong et al. 2015": (
        "Strong, M., Oakley, J. E., Brennan, A. and Breeze, P. (2015). Estimating the expected "
        "value of sample information using the probabilistic sensitivity analysis sample: a fast, "
        "nonparametric regression-based method. *Medical Decision Making* 35(5), 570–583."
    ),
}
"""Each is Markdown."""


def cited_in(texts: Iterable[str]) -> list[str]:
    """The full references, in alphabetical order."""
    whole = "\n".join(texts)
    return sorted(reference for key, reference in REFERENCES.items() if key in whole)
