"""Captures CUDA graphs, and restores PyTorch's state after a capture fails."""

import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import cuda

from s2fast.engines.streams import use_private_stream
from s2fast.utils.garbage_collection import disable_garbage_collection

DEVICE_TYPE = "cuda"
_CAPTURE_LOCK = threading.Lock()  # PyTorch allows one capture per process
# The text of cudaErrorStreamCaptureUnsupported, which the thread that makes the illegal call receives.
ILLEGAL_CALL_MESSAGE = "not permitted when stream is capturing"
MAX_GENERATOR_RESET_ATTEMPTS = 100


class CaptureInterruptedError(RuntimeError):
    """CUDA invalidated a capture in which this thread made no illegal call, so a retry can succeed."""


def is_available() -> bool:
    return torch.get_device_module(DEVICE_TYPE).is_available()


class CUDAGraphCapturer:
    """Captures graphs into one memory pool. It uses one stream, because freed blocks are reused per stream."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pool = cuda.graph_pool_handle()
        self.last_stream = cuda.current_stream(device)

    def wait_for_last_stream(self) -> None:
        """Make the current stream wait for the last one that used the static buffers, possibly in another thread."""
        stream = cuda.current_stream(self.device)
        if stream != self.last_stream:
            stream.wait_stream(self.last_stream)
            self.last_stream = stream

    def run_warmup[T](self, function: Callable[[], T]) -> T:
        """Return `function()`, run eagerly on the capture stream so that libraries create their handles and kernels."""
        with _CAPTURE_LOCK:
            with self._use_capture_stream():
                result = function()
            cuda.current_stream(self.device).synchronize()
            cuda.empty_cache()  # the pool cannot use these blocks, and a capture cannot free them
        return result

    def capture_graph(self, function: Callable[[], object]) -> cuda.CUDAGraph:
        """Return the graph of `function`. After an error, PyTorch 2.11 cannot capture into this pool again."""
        # Destroying an unreachable graph would invalidate the capture.
        with _CAPTURE_LOCK, self._use_capture_stream(), disable_garbage_collection(), _use_private_blas_workspace():
            try:
                return self._capture_into_pool(function, self.pool)
            except BaseException:
                self._reset_generator()
                raise

    def synchronize(self) -> None:
        """Block until the last replay has finished, so that its buffers can be freed."""
        self.last_stream.synchronize()

    def _capture_into_pool(self, function: Callable[[], object], pool: "cuda._POOL_HANDLE") -> cuda.CUDAGraph:
        graph, is_invalidated = cuda.CUDAGraph(), False
        try:
            try:
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                function()
            except BaseException:
                try:
                    graph.capture_end()
                except RuntimeError:
                    is_invalidated = True
                raise
            is_invalidated = True  # if the next line raises
            graph.capture_end()
        except BaseException as error:
            self._release_graph(graph, pool)
            if is_invalidated and _is_external_error(error):
                raise CaptureInterruptedError(str(error)) from error
            raise
        return graph

    def _release_graph(self, graph: cuda.CUDAGraph, pool: "cuda._POOL_HANDLE") -> None:
        """Release a failed capture's reference to `pool`. In PyTorch 2.11 the allocator is still routing to it."""
        graph.reset()
        with suppress(RuntimeError):  # raised if capture_end or reset has ended the routing and owns the reference
            torch._C._cuda_endAllocateToPool(self.device.index, pool)
            torch._C._cuda_releasePool(self.device.index, pool)

    def _reset_generator(self) -> None:
        """Take the default generator out of capture mode, which in PyTorch 2.11 only a successful capture does."""
        for _ in range(MAX_GENERATOR_RESET_ATTEMPTS):
            with suppress(RuntimeError):  # another thread can invalidate this capture too
                self._capture_into_pool(lambda: torch.zeros(1, device=self.device), cuda.graph_pool_handle())
                return

    @contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        device_type = self.device.type
        with (
            use_private_stream(self.device, "capture"),
            # Tensors that a capture creates in inference mode could not be updated by a later call outside it.
            torch.inference_mode(False),
            torch.no_grad(),
            # Autocast frees its cached casts when its context exits, and a graph would still read them.
            torch.autocast(device_type, enabled=torch.is_autocast_enabled(device_type), cache_enabled=False),
        ):
            yield


def _is_external_error(error: BaseException) -> bool:
    """Return whether another thread can have caused `error`. Its text depends on the library that noticed first."""
    if not isinstance(error, RuntimeError) or isinstance(error, torch.OutOfMemoryError):
        return False
    return ILLEGAL_CALL_MESSAGE not in "".join(traceback.format_exception(error))  # which includes chained errors


@contextmanager
def _use_private_blas_workspace() -> Iterator[None]:
    """Make cuBLAS allocate its workspace in the graph's pool. Inductor and graph destructors free the cached ones."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
