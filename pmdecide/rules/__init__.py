"""Decision rules judged before the data: risk, dominance and minimax, and ready-made rules."""

from pmdecide.arguments import published
from pmdecide.rules.bayes import bayes
from pmdecide.rules.james_stein import james_stein
from pmdecide.rules.neyman_pearson import neyman_pearson
from pmdecide.rules.rao_blackwell import rao_blackwell

__all__ = ["bayes", "james_stein", "neyman_pearson", "rao_blackwell"]
globals().update({name: published(globals()[name], __name__) for name in __all__})
