"""Empirical Bayes: hyperparameters that maximise the marginal likelihood."""
