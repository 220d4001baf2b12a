"""Maximise an integral over latent values in the hyperparameters that it leaves free."""
