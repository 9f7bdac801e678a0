"""Fast, exact S²-Guidance for diffusers pipelines."""

from typing import TYPE_CHECKING

from s2fast.api import calibrate, compile, last_run, load_settings, lock, restore, save_settings, warmup
from s2fast.calibration.result import Calibration
from s2fast.description import Description
from s2fast.errors import BackendError, OptionError, S2FastError, S2FastWarning, UnsupportedError
from s2fast.guidance.seeds import derive_s2_seed
from s2fast.integrations.denoiser import Denoiser, combine
from s2fast.integrations.serving import serve
from s2fast.run import Run

if TYPE_CHECKING:
    from s2fast.pipelines.guider import S2Guidance

__version__ = "0.9.0"

__all__ = [
    "BackendError",
    "Calibration",
    "Denoiser",
    "Description",
    "OptionError",
    "Run",
    "S2FastError",
    "S2FastWarning",
    "S2Guidance",
    "UnsupportedError",
    "calibrate",
    "combine",
    "compile",
    "derive_s2_seed",
    "last_run",
    "load_settings",
    "lock",
    "restore",
    "save_settings",
    "serve",
    "warmup",
]


def __getattr__(name: str) -> "type[S2Guidance]":
    """Import `S2Guidance` at first use: it subclasses a class of diffusers, which is slow to import."""
    if name != "S2Guidance":
        raise AttributeError(f"module 's2fast' has no attribute {name!r}")
    from s2fast.pipelines.guider import S2Guidance

    return S2Guidance
