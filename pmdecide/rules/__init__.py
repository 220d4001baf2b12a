"""Decision rules judged before the data: risk, dominance and minimax, and ready-made rules."""

from pmdecide.rules.bayes_rule import bayes
from pmdecide.rules.conditioning import rao_blackwell
from pmdecide.rules.likelihood_ratio import neyman_pearson
from pmdecide.rules.shrinkage import james_stein

__all__ = ["bayes", "james_stein", "neyman_pearson", "rao_blackwell"]
