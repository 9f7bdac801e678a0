"""Parameters that carry a pytest marker."""

import pytest


def mark_exhaustive(*values):
    """Return a parameter set that `make test-all` runs and `make test` omits."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)
