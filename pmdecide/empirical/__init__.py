"""Empirical Bayes: hyperparameters that maximise the marginal likelihood. Start reading at `fit`.

`hyperparameters` makes the model a `joint` density. `solution` picks a `likelihood` that suits its
structure: exact, by `quadrature`, or by `monte_carlo` on the draws of `chains`, with one of the
normal `approximations`. A `multistart` of `bfgs` finds the maximum, within the rounds of any
`monte_carlo_search`, and a `barrier` method follows it to any boundary. `normalising` gives it all
its constants. `estimates` are read off it at once, and `profiles`, `uncertainty` and `shrinkage`
are `deferred` until they are asked for.
"""
