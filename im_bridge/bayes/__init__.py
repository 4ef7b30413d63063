"""Posteriors under the user's prior and under priors derived from the model."""
