"""Selects the kernel for one attention or linear layer. Nothing here depends on a model family."""
