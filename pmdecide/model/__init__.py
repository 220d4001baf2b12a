"""The only importer of PyMC and PyTensor, and the only layer that knows their versions."""
