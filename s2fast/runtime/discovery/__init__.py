"""Finds a transformer's blocks and what a dropped block returns, and validates plans against the model."""
