"""Simulates `torch.cuda`'s streams and graphs on the CPU, with the restrictions of a real capture.

A capture records each ATen call once, with its Python scalars and the storages that it accesses, and a replay runs only
the recorded calls. A host synchronization invalidates the capture. A capture produces no results: every storage that it
wrote is filled with NaN, and so is pool memory, which does not persist between replays. A replay that reads a freed
storage raises.

Streams come from a pool of 32, and a device synchronization in any thread invalidates a capture. An invalidated capture
leaves the allocators and the default generator in the same state as in PyTorch 2.11.
"""

import gc
import inspect
import itertools
import threading
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from s2fast.engines import streams
from s2fast.runtime.cuda_graphs import capture
from tests.support.modes import mark_as_harmless

aten = torch.ops.aten
STREAM_POOL_SIZE = 32
ILLEGAL_CALL_MESSAGE = "operation not permitted when stream is capturing"
INVALIDATED_MESSAGE = "operation failed due to a previous error during capture"
HOST_READS = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.item, torch.Tensor.__bool__, torch.Tensor.cpu}
HOST_OPS = {aten.lift_fresh.default, aten.nonzero.default, aten.masked_select.default}


class Address(NamedTuple):
    """The location of a tensor. `storage` is the `id` of its storage."""

    storage: int
    dtype: torch.dtype
    offset: int
    shape: tuple
    stride: tuple


def _map_instances(function, cls, values):
    """Apply `function` to each instance of `cls` in an op's arguments, each of which is a value or a list."""
    return [
        function(x) if isinstance(x, cls) else _map_instances(function, cls, x) if isinstance(x, (list, tuple)) else x
        for x in values
    ]


@cache
def _get_op_traits(function):
    """Return whether the op needs a host synchronization, and whether it mutates an argument."""
    return function in HOST_OPS or torch.Tag.data_dependent_output in function.tags, function._schema.is_mutable


@mark_as_harmless
class Recording(TorchDispatchMode):
    """Records the ATen calls of one capture. Storages that the capture allocates belong to the graph's pool."""

    def __init__(self):
        super().__init__()
        self.calls, self.external_storages, self.is_invalid = [], {}, False
        self.pool_storage_ids, self.written_storages = set(), []
        self.retained_storages = []  # so that storage ids stay unique during the capture

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled during a capture, and Dynamo's wrapper costs as much as a small op

    def reject_call(self, function):
        self.is_invalid = True
        raise RuntimeError(f"{ILLEGAL_CALL_MESSAGE}: {function}")

    def record_address(self, tensor):
        if tensor.is_mkldnn:  # packed int8 weights, which replace FP8 weights on the CPU, expose no storage
            return tensor
        storage = tensor.untyped_storage()
        self.retained_storages.append(storage)
        if id(storage) not in self.pool_storage_ids:
            self.external_storages[id(storage)] = weakref.ref(storage)
        return Address(id(storage), tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        (needs_host, is_mutable), kwargs = _get_op_traits(function), kwargs or {}
        if self.is_invalid and function.namespace != "profiler":
            raise RuntimeError(INVALIDATED_MESSAGE)
        if needs_host:
            self.reject_call(function)
        recorded_args = _map_instances(self.record_address, torch.Tensor, (*args, *kwargs.values()))
        result, new_storages = function(*args, **kwargs), []
        for index, output in enumerate(result if isinstance(result, (list, tuple)) else [result]):
            if isinstance(output, torch.Tensor):
                storage = output.untyped_storage()
                if id(storage) not in self.pool_storage_ids and id(storage) not in self.external_storages:
                    self.pool_storage_ids.add(id(storage))
                    new_storages.append((index, id(storage)))
                if new_storages or is_mutable:
                    self.written_storages.append(storage)
        if new_storages or is_mutable:  # a view launches no kernel
            self.calls.append((function, recorded_args, len(args), tuple(kwargs), new_storages))
        return result


def _is_basic_index(index):
    return all(type(part) in (int, slice) for part in (index if isinstance(index, tuple) else (index,)))


@mark_as_harmless
class HostReadGuard(TorchFunctionMode):
    """Rejects the tensor methods that read device memory on the host without an ATen call."""

    def __init__(self, recording):
        super().__init__()
        self.recording = recording

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in HOST_READS:
            self.recording.reject_call(function.__name__)
        if function is torch.Tensor.__setitem__ and isinstance(args[2], int | float) and _is_basic_index(args[1]):
            args[0][args[1]].fill_(args[2])  # as on CUDA, where the scalar stays on the host
            return None
        return function(*args, **(kwargs or {}))


class Stream:
    def __init__(self, handle):
        self.cuda_stream, self.waited_for = handle, []

    def wait_stream(self, other):
        self.waited_for.append(other)

    def synchronize(self):
        pass


class SimulatedCuda:
    """The replacement for `torch.cuda`. The `*_pools` sets model the state of the caching allocators."""

    def __init__(self):
        self.handles, self.local = itertools.count(), threading.local()
        self.null_stream = Stream(next(self.handles))
        self.stream_pool = itertools.cycle([Stream(next(self.handles)) for _ in range(STREAM_POOL_SIZE)])
        self.capture_stream = self.recording = None
        self.graphs = weakref.WeakSet()
        self.used_pools = set()
        self.routed_pools, self.host_routed_pools, self.leaked_pools = set(), set(), set()
        self.is_generator_capturing = False

    @property
    def capturing(self):
        return self.recording is not None

    def current_stream(self, device=None):
        return getattr(self.local, "stream", self.null_stream)

    def default_stream(self, device=None):
        return self.null_stream

    def is_current_stream_capturing(self):
        return self.capturing and self.current_stream() is self.capture_stream

    def synchronize(self, device=None):
        if self.capturing:
            self.recording.reject_call("synchronize")

    def end_allocate_to_pool(self, device_index, pool):
        if pool not in self.routed_pools:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        self.routed_pools.remove(pool)

    def release_pool(self, device_index, pool):
        self.leaked_pools.remove(pool)

    @contextmanager
    def stream(self, stream):
        previous_stream, self.local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self.local.stream = previous_stream


class Graph:
    def __init__(self, simulator):
        self.simulator, self.record, self.pool = simulator, None, None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        simulator = self.simulator
        assert capture_error_mode == "thread_local"
        assert simulator.current_stream() is not simulator.null_stream, "the default stream cannot be captured"
        assert not gc.isenabled(), "the collector could destroy another graph during this capture"
        assert not simulator.capturing, "another capture is in progress"
        is_pool_alive = any(graph.pool is pool for graph in simulator.graphs)
        assert pool is None or is_pool_alive or pool not in simulator.used_pools, (
            "the pool was released with its last graph"
        )
        assert pool not in simulator.host_routed_pools, "already recording to mempool_id"
        self.pool, self.modes = pool, ExitStack()
        simulator.used_pools.add(pool)
        for pools in (simulator.routed_pools, simulator.host_routed_pools, simulator.leaked_pools):
            pools.add(pool)
        simulator.recording, simulator.capture_stream = Recording(), simulator.current_stream()
        simulator.is_generator_capturing = True
        self.modes.enter_context(simulator.recording)
        self.modes.enter_context(HostReadGuard(simulator.recording))

    def capture_end(self):
        self.modes.close()
        simulator = self.simulator
        recording, simulator.recording = simulator.recording, None
        for storage in recording.written_storages:
            storage.fill_(255)  # NaN in every float type
        recording.written_storages.clear()
        recording.retained_storages.clear()
        if recording.is_invalid:
            raise RuntimeError(INVALIDATED_MESSAGE)
        for pools in (simulator.routed_pools, simulator.host_routed_pools, simulator.leaked_pools):
            pools.remove(self.pool)
        simulator.is_generator_capturing = False
        self.record = recording.calls, recording.external_storages
        simulator.graphs.add(self)

    def reset(self):
        self.record = None
        self.simulator.graphs.discard(self)

    def replay(self):
        calls, external_storages = self.record
        memory = {key: reference() for key, reference in external_storages.items()}
        if any(storage is None for storage in memory.values()):
            raise AssertionError("the graph reads memory that has been freed")

        def load_tensor(address):
            return torch.empty(0, dtype=address.dtype).set_(
                memory[address.storage], address.offset, address.shape, address.stride
            )

        with torch.autocast("cpu", enabled=False), torch.no_grad():
            for function, recorded_args, positional_count, names, new_storages in calls:
                values = _map_instances(load_tensor, Address, recorded_args)
                kwargs = dict(zip(names, values[positional_count:], strict=True))
                result = function(*values[:positional_count], **kwargs)
                for index, key in new_storages:
                    memory[key] = (result if isinstance(result, torch.Tensor) else result[index]).untyped_storage()


def install_simulator(monkeypatch):
    """Patch the capture and stream modules to use a new `SimulatedCuda`, and return it."""
    simulator = SimulatedCuda()
    monkeypatch.setattr(capture, "DEVICE_TYPE", "cpu")
    replacements = {
        "CUDAGraph": lambda: Graph(simulator),
        "Stream": lambda device=None: next(simulator.stream_pool),
        "ExternalStream": lambda handle, device: Stream(handle),
        "device": nullcontext,
        "graph_pool_handle": object,
        "empty_cache": lambda: None,
    }
    for name, replacement in replacements.items():
        assert hasattr(torch.cuda, name)
        setattr(simulator, name, replacement)
    for module in (capture, streams):  # all other modules keep the real torch.cuda
        monkeypatch.setattr(module, "cuda", simulator)
    monkeypatch.setattr(streams, "create_stream_handle", lambda: next(simulator.handles))
    monkeypatch.setattr(streams, "get_private_stream", cache(inspect.unwrap(streams.get_private_stream)))
    for name, replacement in {
        "_cuda_endAllocateToPool": simulator.end_allocate_to_pool,
        "_cuda_releasePool": simulator.release_pool,
        "_cuda_clearCublasWorkspaces": lambda: None,
    }.items():
        monkeypatch.setattr(torch._C, name, replacement, raising=torch.backends.cuda.is_built())
    return simulator
