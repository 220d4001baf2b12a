"""Models that others wrote, on their data: `python -m benchmarks.published`.

Every third model of each family, in the order in which they were written, is in `held_out`. That
rule was fixed before any run. Nothing in pmdecide may be tuned to those models.
"""
