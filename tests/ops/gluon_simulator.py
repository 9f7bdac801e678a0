"""Runs the Hopper attention kernel's source on CPU tensors, since Triton's interpreter does not support Gluon.

Each partition is a thread. Every asynchronous operation takes effect as late as the hardware allows, and a pending
TMA load fills its destination with NaN. So a missing wait or an early release gives a wrong result, and a wrong
barrier phase gives a timeout. Layouts are ignored.
"""

import ast
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from types import SimpleNamespace

import torch

from s2fast.ops.cuda import attention_hopper

DEADLOCK_TIMEOUT = 30  # seconds
PROGRAM_COUNT = 2  # fewer than the tiles of most tests, so that a program takes several


class Pointer:
    """A scalar pointer. This class and the next three have the method names of Gluon's types."""

    def __init__(self, tensor, offset=0):
        self.tensor, self.offset = tensor, offset

    def __add__(self, offset):
        return Pointer(self.tensor, self.offset + offset)

    def load(self, predicate=True, other=None):
        return self.tensor.view(-1)[self.offset].clone() if predicate else torch.as_tensor(other)

    def store(self, value):
        self.tensor.view(-1)[self.offset] = value


class Descriptor:
    def __init__(self, descriptor):
        self.tensor = descriptor.base.as_strided(descriptor.shape, descriptor.strides)
        self.dtype, self.layout = descriptor.base.dtype, None
        self.shape = shape = descriptor.block_shape
        self.block_type = SimpleNamespace(shape=shape, nbytes=shape[2] * shape[3] * self.dtype.itemsize)

    def get_overlap(self, coordinates, buffer):
        """Return the parts of the tensor and of `buffer` that a copy at `coordinates` touches."""
        assert list(buffer.shape) == list(self.shape) and min(coordinates) >= 0
        box = self.tensor[tuple(slice(x, x + size) for x, size in zip(coordinates, buffer.shape, strict=True))]
        return box, buffer.tensor[tuple(map(slice, box.shape))]


class SharedMemory:
    def __init__(self, tensor):
        self.tensor, self.shape = tensor, tensor.shape

    def index(self, index):
        return SharedMemory(self.tensor[int(index)])

    def reshape(self, shape):
        return SharedMemory(self.tensor.view(shape))

    def slice(self, start, length, dim):
        return SharedMemory(self.tensor.narrow(dim, start, length))

    def permute(self, order):
        return SharedMemory(self.tensor.permute(order))

    def load(self, layout):
        return self.tensor.clone()

    def store(self, value):
        self.tensor.copy_(value)


class Barrier:
    """An mbarrier. A phase completes after `arrival_count` arrivals and all expected bytes."""

    def __init__(self):
        self.condition, self.pending_copies = threading.Condition(), []
        self.arrival_count = self.arrivals = self.pending_bytes = self.phase = 0

    def set_arrival_count(self, count):
        self.arrival_count = count

    def arrive(self, byte_count=0, predicate=True):
        with self.condition:
            if predicate:
                self.arrivals, self.pending_bytes = self.arrivals + 1, self.pending_bytes + byte_count
                assert self.arrivals <= self.arrival_count
                self._update_phase()

    def wait(self, phase):
        def is_complete():
            while self.phase == phase and self.pending_copies:
                self.pending_bytes -= self.pending_copies.pop()()
                self._update_phase()
            return self.phase != phase

        with self.condition:
            assert self.condition.wait_for(is_complete, DEADLOCK_TIMEOUT), "deadlock"

    def _update_phase(self):
        if self.arrivals == self.arrival_count and not self.pending_bytes:
            self.arrivals, self.phase = 0, self.phase ^ 1
            self.condition.notify_all()


class PendingOperations(threading.local):
    def __init__(self):
        self.products, self.stores = [], []


@dataclass
class Product:
    operands: tuple
    result: torch.Tensor | None = None


class Simulator:
    """One program. `namespace` has the functions of `attention_hopper`, bound to simulated primitives."""

    def __init__(self, program_index, program_count):
        self.pending = PendingOperations()
        ignore = lambda *args, **kwargs: None  # noqa: E731
        layouts = ("NVMMADistributedLayout", "SliceLayout", "BlockedLayout", "DotOperandLayout")
        language = SimpleNamespace(
            **dict.fromkeys(layouts, ignore),
            **{name: getattr(torch, name) for name in ("float16", "float32", "int32", "int64", "exp2", "sum")},
            uint32=torch.int64,
            to_tensor=torch.as_tensor,
            static_range=range,
            load=Pointer.load,
            store=Pointer.store,
            program_id=lambda axis: torch.tensor(program_index),
            num_programs=lambda axis: program_count,
            cdiv=lambda a, b: (a + b - 1) // b,
            arange=lambda start, stop, layout: torch.arange(start, stop),
            zeros=lambda shape, dtype, layout: torch.zeros(shape, dtype=dtype),
            where=lambda condition, a, b: torch.where(torch.as_tensor(condition), a, b),
            max=torch.amax,
            min=torch.amin,
            maximum=lambda a, b: torch.fmax(a, torch.as_tensor(b)),
            minimum=torch.minimum,
            convert_layout=lambda x, layout, assert_trivial=False: x,
            allocate_shared_memory=allocate_shared_memory,
            warp_specialize=run_partitions,
        )
        constants = {name: x.value for name, x in vars(attention_hopper).items() if type(x).__name__ == "constexpr"}
        self.namespace = constants | {
            "gl": language,
            "range": lambda *bounds: map(torch.tensor, range(*bounds)),
            "load_bias": load_bias,
            "_load_async": load_async,
            "_store_async": lambda *arguments: self.pending.stores.append(arguments),
            "tma": SimpleNamespace(store_wait=self.wait_for_stores),
            "hopper": SimpleNamespace(
                warpgroup_mma=self.issue_product, warpgroup_mma_wait=self.wait_for_products, fence_async_shared=ignore
            ),
            "mbarrier": SimpleNamespace(
                MBarrierLayout=lambda: Barrier,
                init=Barrier.set_arrival_count,
                expect=Barrier.arrive,
                arrive=Barrier.arrive,
                wait=Barrier.wait,
            ),
        }
        exec(KERNEL_CODE, self.namespace)

    def issue_product(self, a, b, accumulator, is_async, use_acc=True):
        self.pending.products.append(Product((a, b, accumulator if use_acc else 0)))
        return self.pending.products[-1]

    def wait_for_products(self, pending_count, dependencies):
        while len(self.pending.products) > pending_count:
            product = self.pending.products.pop(0)
            a, b, accumulator = product.operands
            product.result = a.float() @ b.tensor.float() + accumulator
        results = [x.result if isinstance(x, Product) else x for x in dependencies]
        return results if len(results) > 1 else results[0]

    def wait_for_stores(self, pending_count):
        while len(self.pending.stores) > pending_count:
            descriptor, coordinates, buffer = self.pending.stores.pop(0)
            destination, source = descriptor.get_overlap(coordinates, buffer)
            destination.copy_(source)


def allocate_shared_memory(dtype, shape, layout):
    if layout is Barrier:
        return SimpleNamespace(index=[Barrier() for _ in range(shape[0])].__getitem__)
    return SharedMemory(torch.full(shape, torch.nan, dtype=dtype))


def load_async(descriptor, coordinates, barrier, buffer, predicate=True):
    def run_copy():
        source, destination = descriptor.get_overlap(coordinates, buffer)
        buffer.tensor.zero_()
        destination.copy_(source)
        return buffer.tensor.nbytes

    if predicate:
        with barrier.condition:
            buffer.tensor.fill_(torch.nan)
            barrier.pending_copies.append(run_copy)
            barrier.condition.notify_all()


def load_bias(mask, strides, batch, head, block, columns, key_count, block_size):
    """As `attention_tile.load_bias`, which the interpreter tests."""
    keys, bias = block * block_size + columns, torch.zeros(len(columns))
    if mask is not None:
        offset = mask.tensor.storage_offset() + mask.offset + batch * strides[0] + head * strides[1]
        values = mask.tensor.as_strided((key_count,), (strides[3],), offset)[keys.clamp(max=key_count - 1)]
        bias = bias.masked_fill(~values, -torch.inf) if values.dtype == torch.bool else values.float()
    return bias.masked_fill(keys >= key_count, -torch.inf)


def run_partitions(partitions, warp_counts, register_counts):
    with ThreadPoolExecutor(len(partitions)) as pool:
        for future in [pool.submit(function, *arguments) for function, arguments in partitions]:
            future.result()


class KernelTransformer(ast.NodeTransformer):
    """Removes decorators, annotations and the reads of a tensor's layout."""

    def visit_FunctionDef(self, node):
        node.decorator_list, node.returns = [], None
        for argument in node.args.args:
            argument.annotation = None
        return self.generic_visit(node)

    def visit_Attribute(self, node):
        return ast.Constant(None) if node.attr == "layout" else self.generic_visit(node)


def compile_kernel_functions():
    tree = ast.parse(inspect.getsource(attention_hopper))
    tree.body = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.decorator_list]
    return compile(ast.fix_missing_locations(KernelTransformer().visit(tree)), attention_hopper.__file__, "exec")


KERNEL_CODE = compile_kernel_functions()


def launch_kernel(kernel, grid, device, *arguments, **options):
    def convert_argument(x):
        assert not isinstance(x, tuple), "Triton 3.6 cannot launch a descriptor in a tuple"
        if isinstance(x, attention_hopper.TensorDescriptor):
            return Descriptor(x)
        return Pointer(x) if isinstance(x, torch.Tensor) else torch.tensor(x) if isinstance(x, int) else x

    for index in range(grid[0]):
        Simulator(index, grid[0]).namespace[kernel.__name__](*map(convert_argument, arguments))


def install_simulator(monkeypatch):
    """Make `s2fast.ops.cuda.attention` take its Hopper path on CPU tensors. The retry runs in the interpreter."""
    monkeypatch.setattr(attention_hopper, "launch_kernel", launch_kernel)
    monkeypatch.setattr(import_module("s2fast.ops.cuda.attention"), "_is_hopper", lambda device: True)
    monkeypatch.setattr(attention_hopper, "get_sm_count", lambda device: PROGRAM_COUNT)
