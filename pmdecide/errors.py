"""Refusals. Each message names the variable, the cause and the remedy."""


class PmdecideError(ValueError):
    """An answer could not be trusted, so none was given."""


class InputError(PmdecideError):
    """An argument is malformed, or names something that does not exist."""


class DrawsError(PmdecideError):
    """The draws are unusable, or are not posterior draws of this model."""


class ModelError(PmdecideError):
    """The model has a construct for which the answer is undefined or would be wrong."""


class LossError(PmdecideError):
    """A loss, utility or rule returned something unusable, or has no expectation."""


class ActionError(PmdecideError):
    """The action set is empty or infeasible, or the optimum is unbounded."""


class InfeasibleError(ActionError):
    """No action keeps to the constraints."""


class ConvergenceError(PmdecideError):
    """A computation did not reach an answer that its own checks support."""


class LimitError(PmdecideError):
    """The request is past a stated, adjustable limit on work or memory."""
