"""CUDA streams outside PyTorch's stream pool.

`torch.cuda.Stream()` returns one of 32 pooled streams in rotation, so two threads can hold the same one. Work that
another thread enqueues on a capturing stream becomes part of the graph.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Literal

import torch
from torch import cuda

# Without this flag the stream synchronizes with the default stream, which no thread could then use during a capture.
STREAM_NON_BLOCKING = 1

StreamPurpose = Literal["capture", "tensorrt"]


@contextmanager
def use_private_stream(device: torch.device, purpose: StreamPurpose) -> Iterator[None]:
    """Make the private stream for `purpose` current, ordered after and before the work on the caller's stream."""
    caller_stream, stream = cuda.current_stream(device), get_private_stream(device, purpose)
    stream.wait_stream(caller_stream)
    try:
        with cuda.device(device), cuda.stream(stream):
            yield
    finally:
        caller_stream.wait_stream(stream)


@cache
def get_private_stream(device: torch.device, purpose: StreamPurpose) -> cuda.Stream:
    """Return this process's stream for `purpose`. It is never destroyed: the caching allocator keeps its handle."""
    with cuda.device(device):
        # The driver API needs a current context in this thread, and a runtime API call binds the primary one.
        cuda.current_stream(device).synchronize()
        return cuda.ExternalStream(create_stream_handle(), device=device)


def create_stream_handle() -> int:
    """Return a new non-blocking stream in the current context. PyTorch's `cudart()` can only create blocking ones."""
    is_windows = os.name == "nt"
    if hip_version := torch.version.hip:
        # dlsym also searches a library's dependencies. GetProcAddress does not.
        library = f"amdhip64_{hip_version.partition('.')[0]}.dll" if is_windows else torch._C.__file__
        create_stream = ctypes.CDLL(library).hipStreamCreateWithFlags
    else:
        create_stream = ctypes.CDLL("nvcuda.dll" if is_windows else "libcuda.so.1").cuStreamCreate
    handle = ctypes.c_void_p()
    status = create_stream(ctypes.byref(handle), ctypes.c_uint(STREAM_NON_BLOCKING))
    if status or not handle.value:
        raise RuntimeError(f"{create_stream.__name__} failed with status {status}")
    return handle.value
