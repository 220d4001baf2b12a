"""Sum discrete variables out of a density, exactly.

Probing finds which discrete elements each element of the log density reads. Elements that never
meet share a colour and are varied together, so a mixture of K components costs K evaluations and a
hidden Markov chain K², however long the data. Variable elimination then adds the states up.
"""
