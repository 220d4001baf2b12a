"""Statistics of arrays of draws: Monte Carlo errors, tails, comparisons and regressions."""
