"""Console output: warnings, error summaries and progress bars, kept apart from the output of other packages."""

import logging
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tqdm import tqdm

from s2fast.errors import S2FastWarning

ANSI_ESCAPE_PATTERN = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# PyTorch's CPU and MPS allocators, mmap, the CUDA runtime, cuBLAS and cuDNN raise a plain `RuntimeError`.
OUT_OF_MEMORY_PATTERN = re.compile(
    r"out of memory|not enough memory|can(no|')t allocate memory|_ALLOC(ATION)?_FAILED|bad_alloc", re.IGNORECASE
)


@contextmanager
def defer_third_party_warnings() -> Iterator[None]:
    """Buffer other packages' warnings and log messages, such as that a prompt was truncated. Print each once on exit.

    Messages emitted during an import are discarded, because they concern features that s2fast does not use. So are
    deprecation warnings, and log records below WARNING.
    """
    deferred_messages: dict[str, None] = {}  # an ordered set
    original_factory, original_showwarning = logging.getLogRecordFactory(), warnings.showwarning

    def defer_message(message: str) -> None:
        if not any("importlib._bootstrap" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)):
            deferred_messages[ANSI_ESCAPE_PATTERN.sub("", message).strip()] = None

    def make_log_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = original_factory(*args, **kwargs)
        if record.name and not record.name.startswith("s2fast"):
            if record.levelno >= logging.WARNING:
                defer_message(f"{record.name.partition('.')[0]}: {record.getMessage()}")
            record.levelno = -1  # below the level of every handler, including those that the packages install
        return record

    def show_warning(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
        if issubclass(category, S2FastWarning):
            print_warning(str(message))
        elif not issubclass(category, DeprecationWarning | FutureWarning):
            defer_message(f"{category.__name__}: {message}")

    logging.setLogRecordFactory(make_log_record)
    warnings.showwarning = show_warning
    try:
        yield
    finally:
        logging.setLogRecordFactory(original_factory)
        warnings.showwarning = original_showwarning
        sys.stdout.flush()
        for message in deferred_messages:
            print(f"Notice from {message}", file=sys.stderr)


def disable_loading_progress_bars() -> None:
    """Disable the progress bars of diffusers and transformers. Hub downloads keep theirs if stderr is a terminal."""
    import diffusers
    import huggingface_hub.utils as hub
    import transformers

    should_show_downloads = sys.stderr.isatty() and not hub.are_progress_bars_disabled()
    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()  # this also disables the Hub's
    if should_show_downloads:
        hub.enable_progress_bars()


def print_warning(message: str) -> None:
    tqdm.write(f"s2fast: warning: {message}", file=sys.stderr)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(OUT_OF_MEMORY_PATTERN.search(str(error)))


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message of `error`, truncated and without ANSI escapes, or else its class name."""
    return ANSI_ESCAPE_PATTERN.sub("", str(error)).strip().partition("\n")[0][:400] or type(error).__name__
