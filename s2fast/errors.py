"""The exceptions and the warning of s2fast. After an exception, the pipeline is still usable."""


class S2FastError(Exception):
    """The base class of all s2fast errors. It is also raised directly, as for a pipeline that is not compiled."""


class OptionError(S2FastError, ValueError):
    """An option's value is invalid, or is incompatible with the model or the schedule."""


class UnsupportedError(S2FastError):
    """S²-Guidance would give a wrong result with this type of pipeline, or in its current state."""


class BackendError(S2FastError):
    """An explicitly requested backend, kernel or feature cannot run, or the ranks of `parallel` disagree or fail."""


class S2FastWarning(RuntimeWarning):
    """A fast path failed its self-check, or a CUDA graph could not be captured, so a slower path runs instead."""
