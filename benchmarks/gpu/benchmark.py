"""The base classes of the work that a worker process does for its case."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import format_exc
from typing import Any

import pytest
import torch
from filelock import FileLock
from torch import Tensor

from benchmarks.gpu.cases import Case
from s2fast.bench.machine import describe_machine
from s2fast.bench.timing import measure_seconds
from tests.gpu import GPU, IS_DRY_RUN
from tests.support import cuda_simulator

type Timer = Callable[[Callable[[], object]], float]  # returns the seconds of one call


class CaseBenchmark:
    """Each phase updates `result`, which the worker sends to the scheduler even if the phase raises.

    The "load" phase runs before the case has any GPU memory. "warm_up" runs concurrently with other workers, and
    "measure" runs alone. "profile" runs concurrently with other workers', and holds `gpu_lock` while it uses the GPU.
    """

    def __init__(self, case: Case, scratch_directory: Path) -> None:
        self.case, self.scratch_directory = case, scratch_directory
        self.gpu_lock = FileLock(scratch_directory / "gpu.lock")
        self.device = torch.device("cuda:0" if GPU == "cuda" else GPU)
        self.result: dict[str, Any] = {"errors": {}}

    def run_load_phase(self) -> None:
        if IS_DRY_RUN:
            cuda_simulator.install_simulator(pytest.MonkeyPatch())
            # Dynamo would otherwise compile the recorder for each op that a compiled block calls in a capture.
            recorder = cuda_simulator.Recording
            recorder.__torch_dispatch__ = torch.compiler.disable(recorder.__torch_dispatch__)
            torch.compiler.set_stance(force_backend="eager")  # traces the blocks, and generates no code
        elif not torch.cuda.is_available():
            raise RuntimeError("PyTorch finds no CUDA device. REHEARSE=1 runs the stages on the CPU.")
        else:
            self.result["device_memory_gib"] = torch.cuda.get_device_properties(self.device).total_memory / 2**30
        self.result["machine"] = describe_machine(self.device)

    def run_warm_up_phase(self) -> None:
        """Build and compile what the "measure" phase needs."""

    def run_measure_phase(self) -> None:
        """Time the case."""

    def run_profile_phase(self) -> None:
        """Profile the case. This phase is last, because kernel launches stay slower once a profiler has run."""

    @contextmanager
    def record_error(self, key: str) -> Iterator[None]:
        """Store an exception's traceback under `key` and continue. Afterwards, release the cached GPU memory."""
        try:
            yield
        except Exception:
            self.result["errors"][key] = format_exc()
        self.release_memory()

    def release_memory(self) -> None:
        """Return the allocator's cached memory to the GPU for the other workers, and record the peak."""
        if self.device.type == "cuda":
            self.result["peak_reserved_gib"] = torch.cuda.max_memory_reserved(self.device) / 2**30
            torch.cuda.empty_cache()


class MicroBenchmark(CaseBenchmark):
    """Times single kernels. The warm-up calls each one once, which compiles it."""

    def time_kernels(self, timer: Timer) -> dict[str, Any]:
        """Return the entries of `result`, with each kernel timed by `timer`."""
        raise NotImplementedError

    def run_warm_up_phase(self) -> None:
        self.time_kernels(measure_seconds)

    def run_measure_phase(self) -> None:
        self.result |= self.time_kernels(measure_seconds if IS_DRY_RUN else measure_device_seconds)

    def make_tensor(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=torch.bfloat16)


def measure_device_seconds(call: Callable[[], object]) -> float:
    """Return the median seconds of `call` on the GPU, including its launch."""
    from triton.testing import do_bench

    return do_bench(call, warmup=5, rep=30, return_mode="median") / 1e3
