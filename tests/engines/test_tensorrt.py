"""`backend="tensorrt"`. The engines are real. Without a GPU, a simulator runs them."""

import os
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import s2fast
from s2fast.bench.model_configs import MODEL_CONFIGS
from s2fast.blocks.fused.models import get_fused_block_spec
from s2fast.cli.commands.export.writer import INPUT_SHAPE_GETTERS
from s2fast.engines import block_graph, disk_cache, trt_build
from s2fast.engines.block_graph import compute_standard_attention, export_block_graph, get_block_cache_key
from s2fast.engines.embed_head import EmbedHeadExporter
from s2fast.pipelines.transformer_resolver import TransformerResolver
from tests.gpu import GPU, IS_DRY_RUN
from tests.support import tensorrt_simulator
from tests.support.cuda_simulator import STREAM_POOL_SIZE
from tests.support.markers import mark_exhaustive
from tests.support.oracle import assert_matches_reference, compute_max_relative_error
from tests.support.tiny import add_lora, make_case

needs_tensorrt = pytest.mark.skipif(not any(map(find_spec, trt_build.PACKAGES)), reason="needs TensorRT")


@pytest.fixture(autouse=True)
def _isolate_engine_cache(tmp_path, monkeypatch, cached_onnx_registry):
    """Each test builds its engines. Tracing takes longer, so graphs come from the test session's cache."""
    session_directory = disk_cache.get_cache_directory()

    def load_from_session_cache(*args):
        with mock.patch.dict(os.environ, S2FAST_CACHE=str(session_directory)):
            return disk_cache.load_or_build(*args)

    monkeypatch.setattr(block_graph, "load_or_build", load_from_session_cache)
    monkeypatch.setenv("S2FAST_CACHE", str(tmp_path))


def export_real_width_graphs(name, dtype):
    """Return the graph of each distinct block in a model on the meta device."""
    model_config = MODEL_CONFIGS[name]
    pipe = model_config.build_pipeline(dtype, "meta")
    transformer = TransformerResolver().validate_pipeline(pipe)[0]
    spec = transformer.spec
    shapes = INPUT_SHAPE_GETTERS[type(pipe).__name__](pipe, transformer.model)
    bindings = EmbedHeadExporter(transformer.model, spec.block_lists[0], spec.passthrough, shapes).get_block_bindings()
    blocks = {get_block_cache_key(x, get_fused_block_spec(x)): x for x in transformer.blocks}
    return [
        export_block_graph(x, get_fused_block_spec(x), bindings, compute_standard_attention) for x in blocks.values()
    ]


@needs_tensorrt
@pytest.mark.parametrize(
    ("name", "graph_count", "token_count", "dtype"),
    [
        ("sd3-medium", 2, 4096, torch.float16),
        mark_exhaustive("wan-1.3b", 1, 32760, torch.bfloat16),
        mark_exhaustive("sd3-medium", 2, 4096, torch.bfloat16),
        mark_exhaustive("sd3.5-medium", 3, 4096, torch.float16),
        mark_exhaustive("sd3.5-medium", 3, 4096, torch.bfloat16),
        mark_exhaustive("wan-1.3b", 1, 32760, torch.float16),
    ],
    ids=str,
)
def test_real_width_engines_fuse_attention_and_are_built_once(name, graph_count, token_count, dtype, monkeypatch):
    profile = trt_build.get_profile({"batch": 2, "tokens": token_count, "text_tokens": 333})
    graphs = export_real_width_graphs(name, dtype)
    engines = [trt_build.load_or_build_engine(graph, profile, "none", bytes) for graph in graphs]
    assert len(set(engines)) == graph_count
    assert all(b"mha" in engine.lower() for engine in engines), "attention was not fused"
    monkeypatch.delattr(trt_build, "build_engine")
    monkeypatch.delattr(block_graph, "trace_to_onnx")
    graphs = export_real_width_graphs(name, dtype)
    assert [trt_build.load_or_build_engine(graph, profile, "none", bytes) for graph in graphs] == engines


@needs_tensorrt
@pytest.mark.parametrize("name", ["sd3.5", "wan2.1"])
def test_pipeline_runs_on_engines_without_cuda_graphs(graph_config, name, monkeypatch, request):
    """TensorRT would need a separate execution context for each CUDA graph."""
    if graph_config.device == "cpu":
        tensorrt_simulator.install_simulator(monkeypatch, request.getfixturevalue("simulated_cuda"))
    case = make_case(name, graph_config.device, steps=2)
    with pytest.raises(s2fast.BackendError, match="without capture"):
        case.compile(backend="tensorrt", cuda_graphs=True)()
    original_output = assert_matches_reference(case.compile(backend="tensorrt", pool=[(3,), (5, 6)]))
    assert (case.run.backend, case.run.cuda_graphs) == ("tensorrt", False)
    monkeypatch.delattr(trt_build, "build_engine")
    add_lora(case)
    assert compute_max_relative_error(assert_matches_reference(case), original_output) > 1e-3
    assert_matches_reference(case, width=64)  # more tokens, within the same profile


@needs_tensorrt
def test_engines_run_on_the_current_stream_unless_it_is_the_default(simulated_cuda, monkeypatch):
    tensorrt_simulator.install_simulator(monkeypatch, simulated_cuda)
    case = make_case("sd3.5", steps=1).compile(backend="tensorrt", pool=[(3,)])
    assert_matches_reference(case)
    (stream,) = set(simulated_cuda.enqueue_streams)
    assert stream not in [simulated_cuda.Stream() for _ in range(STREAM_POOL_SIZE)]
    default_stream, enqueue_count = simulated_cuda.default_stream(), len(simulated_cuda.enqueue_streams)
    assert stream.waited_for == [default_stream] * enqueue_count
    assert default_stream.waited_for == [stream] * enqueue_count
    with simulated_cuda.stream(caller_stream := simulated_cuda.Stream()):
        assert_matches_reference(case)
    assert set(simulated_cuda.enqueue_streams[enqueue_count:]) == {caller_stream}


@needs_tensorrt
@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["sd3.5", "wan2.1"])
def test_16_bit_engines_match_stock_backend(name, dtype, monkeypatch, request):
    if IS_DRY_RUN:
        tensorrt_simulator.install_simulator(monkeypatch, request.getfixturevalue("simulated_cuda"))
        dtype = torch.float32  # the simulator computes in fp32
    case = make_case(name, GPU, dtype, steps=1, attention_head_dim=64, size=(256, 256))
    actual, expected = case.compile(backend="tensorrt")(), case.compile(backend="stock")()
    assert compute_max_relative_error(actual, expected) < max(1e-5, 16 * torch.finfo(dtype).eps)


@needs_tensorrt
def test_missing_gpu_or_package_raises(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(s2fast.BackendError, match="needs a GPU"):
        make_case("sd3").compile(backend="tensorrt")
    monkeypatch.setattr("s2fast.engines.engine.find_spec", lambda name: "tensorrt" not in name)
    with pytest.raises(s2fast.BackendError, match="needs the tensorrt or tensorrt_rtx package"):
        make_case("sd3").compile(backend="tensorrt")


@needs_tensorrt
def test_cache_key_includes_graph_profile_version_and_gpu(monkeypatch):
    builds, graph = [], SimpleNamespace(serialized=b"first")
    monkeypatch.setattr(trt_build, "build_engine", lambda *_: builds.append(1) or b"engine")
    for token_count, gpu_name in ((100, "a"), (120, "a"), (130, "a"), (100, "b")):
        trt_build.load_or_build_engine(graph, trt_build.get_profile({"tokens": token_count}), gpu_name, bytes)
    for owner, name, value in ((graph, "serialized", b"second"), (trt_build.load_tensorrt()[0], "__version__", "99")):
        monkeypatch.setattr(owner, name, value)
        trt_build.load_or_build_engine(graph, trt_build.get_profile({"tokens": 100}), "a", bytes)
    assert len(builds) == 5  # 100 and 120 tokens have the same profile
