"""Lets a test observe the fast paths through a PyTorch mode, which would otherwise disable them."""


def mark_as_harmless(mode_class):
    """Return `mode_class`, changed so that s2fast takes it for one of its own modes."""
    mode_class.__module__ = f"s2fast.{mode_class.__module__}"
    return mode_class
