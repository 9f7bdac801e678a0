"""Turns SIGINT and SIGTERM into exceptions at safe points, so that a command leaves no staging directory behind."""

import _thread
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from s2fast.utils import atomic_io

RETRY_DELAY_SECONDS = 0.005


@contextmanager
def handle_termination_signals() -> Iterator[None]:
    """Replace Python's default handlers. That of SIGTERM runs no `finally`, and that of SIGINT can interrupt one.

    A handler that the application has installed is not replaced.
    """
    default_handlers: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = [
        number for number, handler in default_handlers.items() if is_main_thread and signal.getsignal(number) == handler
    ]
    for number in signal_numbers:
        signal.signal(number, _handle_signal)
    try:
        yield
    finally:
        for number in signal_numbers:
            signal.signal(number, default_handlers[number])


def _handle_signal(signal_number: int, current_frame: FrameType | None) -> None:
    if any(frame.f_code.co_filename == atomic_io.__file__ for frame, _ in traceback.walk_stack(current_frame)):
        # Files are being renamed or cleaned up, so the signal is raised again later.
        threading.Timer(RETRY_DELAY_SECONDS, _thread.interrupt_main, [signal_number]).start()
    else:
        raise KeyboardInterrupt if signal_number == signal.SIGINT else SystemExit(128 + signal_number)
