"""Simulates the part of TensorRT that needs a GPU. TensorRT builds the engines, and onnxruntime executes them.

Each method is checked against the real class's signature, and each enqueue against TensorRT's documented rules.
"""

import re
import weakref
from types import SimpleNamespace

import torch

from s2fast.engines import ort, trt, trt_build


def check_signatures(real_class):
    """Return a class decorator that checks each method's name and argument count against pybind11's docstrings."""

    def decorator(cls):
        for name, method in vars(cls).items():
            if not name.startswith("_"):
                overloads = re.findall(rf"{name}\((self.*)\) ->", getattr(real_class, name).__doc__)
                assert method.__code__.co_argcount in {len(re.findall(r"(?:^|, )\w+: ", x)) for x in overloads}, name
        return cls

    return decorator


def install_simulator(monkeypatch, simulated_cuda):
    """Patch TensorRT's runtime, and return a dict from each serialized engine to the arguments that built it."""
    library, tensors, engine_sources = trt_build.load_tensorrt()[0], weakref.WeakValueDictionary(), {}
    enqueue_streams = simulated_cuda.enqueue_streams = []
    data_ptr, build_engine = torch.Tensor.data_ptr, trt_build.build_engine

    @check_signatures(library.IExecutionContext)
    class Context:
        def __init__(self, graph, ranges):
            self.graph, self.ranges, self.shapes, self.addresses = graph, ranges, {}, {}
            self.session = ort.load_engine(graph, {}, torch.device("cpu"), torch.float32)

        def set_input_shape(self, name, shape):
            self.shapes[name] = shape
            dim_ranges = {dim: (low, high) for dim, low, high in self.ranges}
            limits = [dim_ranges.get(dim, (dim, dim)) for dim in self.graph.inputs[name]]
            return all(low <= size <= high for size, (low, high) in zip(shape, limits, strict=True))

        def update_device_memory_size_for_shapes(self):
            assert self.shapes.keys() == self.graph.inputs.keys()
            return 1000

        def set_device_memory(self, memory, size):
            self.workspace = memory
            assert tensors[memory].nbytes >= size >= 1000

        def set_tensor_address(self, name, memory):
            self.addresses[name] = memory
            return name in (*self.graph.inputs, *self.graph.outputs)

        def execute_async_v3(self, stream_handle):
            stream = simulated_cuda.current_stream()
            assert stream_handle == stream.cuda_stream
            assert stream is not simulated_cuda.default_stream(), (
                "TensorRT synchronizes the device on the default stream"
            )
            enqueue_streams.append(stream)
            assert not simulated_cuda.capturing, "each CUDA graph would need a separate execution context"
            assert self.workspace in tensors, "the workspace has been freed"
            inputs, outputs = (
                {x: tensors[self.addresses[x]] for x in names} for names in (self.graph.inputs, self.graph.outputs)
            )
            assert {name: tuple(x.shape) for name, x in inputs.items()} == self.shapes
            assert all(x.is_contiguous() for x in (*inputs.values(), *outputs.values()))
            self.session(inputs, outputs)
            return True

    @check_signatures(library.IRuntimeConfig)
    class Config:
        def set_execution_context_allocation_strategy(self, strategy):
            self.strategy = strategy

    @check_signatures(library.ICudaEngine)
    class Engine:
        def __init__(self, *source):
            self.source = source

        def create_runtime_config(self):
            return Config()

        def create_execution_context(self, config):
            assert getattr(config, "strategy", config) == library.ExecutionContextAllocationStrategy.USER_MANAGED
            assert all(hasattr(library.IRuntimeConfig, name) for name in vars(config).keys() - {"strategy"})
            return Context(*self.source)

    @check_signatures(library.Runtime)
    class Runtime:
        def __init__(self, logger):
            assert isinstance(logger, library.ILogger)

        def deserialize_cuda_engine(self, serialized):
            return Engine(*engine_sources[serialized])

    def record_build(*source):
        engine_sources[engine := build_engine(*source)] = source
        return engine

    def record_pointer(x):
        tensors[pointer := data_ptr(x)] = x
        return pointer

    cuda = SimpleNamespace(
        is_available=lambda: True,
        device=simulated_cuda.device,
        get_device_name=lambda device: "simulator",
        get_device_capability=lambda device: (0, 0),
        current_stream=simulated_cuda.current_stream,
        default_stream=simulated_cuda.default_stream,
    )
    monkeypatch.setattr(library, "Runtime", Runtime)
    monkeypatch.setattr(trt_build, "build_engine", record_build)
    monkeypatch.setattr(torch.Tensor, "data_ptr", record_pointer)
    monkeypatch.setattr(trt, "cuda", cuda)
    monkeypatch.setattr(trt, "DEVICE_TYPE", "cpu")
    return engine_sources
