"""The error measure of the GPU tests."""


def compute_relative_error(actual, expected):
    """Return the relative L2 error, which is NaN if either tensor contains a NaN."""
    return float((actual.float() - expected.float()).norm() / expected.float().norm())
