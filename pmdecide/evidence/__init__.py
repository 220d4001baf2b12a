"""Marginal likelihoods."""
