"""Empirical Bayes: hyperparameters that maximise the marginal likelihood. Start reading at `fit`.

`hyperparameters` makes the model a `joint` density. `solution` picks a `likelihood` that suits its
structure: exact, by `quadrature`, or by `monte_carlo` with one of the normal `approximations`. On
any of them, `maximum` finds the optimum by `ascent`, and on a boundary by a `barrier`, within a
limit on `work`. `normalising` gives it all its constants.
`estimates`, `profiles`, `uncertainty` and `shrinkage` are read off that optimum.
"""
