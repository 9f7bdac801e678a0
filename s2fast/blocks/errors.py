"""Errors for blocks that an optimization does not support."""

from s2fast.errors import BackendError

REMEDIES = {
    "backend": "Use backend='auto'",
    "attention": "Use attention='auto'",
    "attention_density": "Use attention_density=1",
}


class UnsupportedBlockError(Exception):
    """An optimization does not support a block or its arguments. The message is a clause that gives the reason.

    It never reaches the user: the caller falls back to the stock block, or raises `make_backend_error`.
    """


def make_backend_error(option_name: str, value: object, reason: object) -> BackendError:
    """Return the error for an explicit option that cannot be applied. `option_name` is a key of `REMEDIES`."""
    return BackendError(f"{option_name}={value!r} is not supported: {reason}. {REMEDIES[option_name]}.")
