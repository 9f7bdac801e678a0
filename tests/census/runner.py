"""Runs all checks of one census entry."""

import logging
import warnings
from dataclasses import dataclass, field

import torch

import s2fast
from s2fast.blocks import optimizer
from s2fast.blocks.stock import linear
from tests.census.comparison import ModeResult, Status, check_mode
from tests.census.entry import load_entries
from tests.census.low_precision import DTYPES, check_dtype


@dataclass(frozen=True)
class PipelineResult:
    """The result of each mode in fp32, and of one mode in each of `DTYPES`, by name. Empty without an entry."""

    modes: dict[str, ModeResult] = field(default_factory=dict)
    dtypes: dict[str, ModeResult] = field(default_factory=dict)

    @property
    def status(self):
        """FAILED if any check failed, else PASSED if any passed, else UNSUPPORTED. Without checks, NOT_BUILT."""
        statuses = {result.status for result in (*self.modes.values(), *self.dtypes.values())}
        return next((x for x in (Status.FAILED, Status.PASSED, Status.UNSUPPORTED) if x in statuses), Status.NOT_BUILT)


def check_pipeline(name):
    """Return the `PipelineResult` of the entry `name`. Call it in a worker process: it changes global settings."""
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", s2fast.S2FastWarning)
    # Tiny models then get the same kernels as real models.
    optimizer.MAX_SMALL_WEIGHT_NUMEL = linear.MAX_SMALL_WEIGHT_NUMEL = 0
    entry = load_entries()[name]
    return PipelineResult(
        {mode_name: _run_check(check_mode, entry, mode) for mode_name, mode in entry.modes.items()},
        {dtype_name: _run_check(check_dtype, entry, dtype) for dtype_name, dtype in DTYPES.items()},
    )


def _run_check(check, *args):
    try:
        return check(*args)
    except Exception as error:
        return ModeResult(Status.FAILED, f"It raised {error!r:.200}.")
