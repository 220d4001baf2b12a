"""Evaluate a deterministic PyTensor graph at many points at once, with no compiler.

Compiling a model's graph costs more than evaluating it some tens of thousands of times in NumPy,
so the graph is interpreted: each node runs once for a whole batch. Inside this package every
array has the batch on its last axis, of length 1 for a constant. Most operations then work as
they are written, and a product with a constant matrix is one BLAS call.
"""
