"""Extrapolates the predictions of the steps at which no block runs."""
