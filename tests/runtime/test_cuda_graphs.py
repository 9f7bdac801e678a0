"""When CUDA graphs are captured and reused, and the eager fallback where a graph would be wrong."""

import gc
import threading

import pytest
import torch
from diffusers.models.attention_processor import JointAttnProcessor2_0
from torch.utils._pytree import tree_leaves

import s2fast
from s2fast.blocks.fused.block_ops import BlockOps
from s2fast.runtime.cuda_graphs import cache as graphs
from s2fast.runtime.cuda_graphs import capture, policy, signature
from tests.gpu import GPU, IS_DRY_RUN
from tests.support.modes import mark_as_harmless
from tests.support.oracle import assert_matches_reference, compute_max_relative_error, run_reference_loop
from tests.support.tiny import make_case

SMALL_OPTIONS = {"pool": [(2,), (5, 7)], "interval": (0.3, 1)}  # with 3 steps: three plans


def compile_small_case(where, name="sd3", **options):
    return make_case(name, where.device, steps=3).compile(**SMALL_OPTIONS | options)


@pytest.mark.parametrize("name", ["sd3", "wan2.1", "dit"])
def test_each_plan_is_captured_once_and_later_calls_match_the_first(graph_config, name):
    case = compile_small_case(graph_config, name)
    cold = case()
    assert case.run.captures == 3
    cold_copy = cold.clone()
    assert_matches_reference(case, s2_scale=0.6, s2_seed=5, guidance_scale=2.5)
    assert case.run.captures == 0
    assert torch.equal(cold, cold_copy)
    assert torch.equal(case(), cold)


def test_graphs_use_a_single_memory_pool_and_common_buffers(simulated_cuda):
    case = make_case("sd3", steps=8).compile(interval=(0, 1))
    case()
    case(height=48, num_inference_steps=1)
    assert len(simulated_cuda.graphs) == 9
    assert len({graph.pool for graph in simulated_cuda.graphs}) == 1
    cache = case.pipe._s2fast.runtime_state.graphs
    (entry,), first_buffers = cache.adapter_sets.values(), next(iter(cache.static_buffers.values()))
    outputs = [outputs for (buffers, _), (_, outputs) in entry.graphs.items() if buffers is first_buffers]
    assert len(outputs) == 8 and len({x.data_ptr() for x in tree_leaves(outputs)}) == 2


@pytest.mark.gpu
def test_memory_does_not_grow_with_the_pool():
    reserved = []
    for pool in ([(1,)], 32):
        size = {} if IS_DRY_RUN else {"size": (1024, 1024), "num_attention_heads": 16}
        case = make_case("sd3", GPU, depth=24, **size).compile(pool=pool)
        gc.collect()
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        s2fast.warmup(case.pipe, **case.arguments)
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved() - before)
        del case
    assert reserved[1] <= 1.5 * reserved[0]


def test_a_known_shape_captures_nothing_and_the_cache_is_bounded(graph_config, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_SHAPES", 2)
    case, captures = make_case("sd3", graph_config.device, steps=1).compile(), []
    for height in (16, 32, 16, 48, 64, 48):
        assert_matches_reference(case, height=height)
        captures.append(case.run.captures)
        assert len(case.pipe._s2fast.runtime_state.graphs.static_buffers) <= 2
    assert captures == [1, 1, 0, 1, 1, 0]


@pytest.mark.parametrize("name", ["sd3", "wan2.2", "dit"])
def test_after_warmup_no_seed_or_step_count_captures(graph_config, name):
    case = make_case(name, graph_config.device, steps=3).compile(pool=[(2,), (3,), (5, 7), (8,)])
    s2fast.warmup(case.pipe, **case.arguments)
    assert_matches_reference(case, s2_seed="random", num_inference_steps=7)
    assert case.run.cuda_graphs
    assert case.run.captures == 0


def make_prompt(case, length):
    return {"prompt_embeds": case.arguments["prompt_embeds"][:, :length].clone()}


def test_auto_captures_a_variable_length_pass_after_it_has_repeated(graph_config, monkeypatch):
    monkeypatch.setattr(policy, "MIN_RAGGED_RUN_COUNT", 3)
    eager = make_case("qwen", graph_config.device, depth=4, steps=4).compile(
        pool=[(2,)], interval=(0.3, 1), cuda_graphs=False
    )
    case = make_case("qwen", graph_config.device, depth=4, steps=4).compile(pool=[(2,)], interval=(0.3, 1))
    capture_counts = []
    for length in (2, 3, 3):
        assert torch.equal(case(**make_prompt(case, length)), eager(**make_prompt(eager, length)))
        assert case.run.cuda_graphs
        capture_counts.append(case.run.captures)
    assert capture_counts == [1, 0, 1]  # the unconditional pass, then the guided pass once length 3 recurs


def test_a_new_prompt_length_captures_nothing_after_warmup(graph_config, monkeypatch):
    monkeypatch.setattr(policy, "MIN_RAGGED_RUN_COUNT", 1)
    case = make_case("qwen", graph_config.device, depth=4, steps=3).compile(pool=[(2,)])
    s2fast.warmup(case.pipe, **case.arguments)
    case(**make_prompt(case, 2))
    assert case.run.captures == 0
    assert any("s2fast.warmup has not seen" in note for note in case.run.notes)


def test_graphs_stay_valid_across_inference_mode_and_autocast(graph_config):
    case = compile_small_case(graph_config)
    with torch.inference_mode():
        first = case()
    with torch.autocast(graph_config.device, torch.bfloat16):
        autocast_result = case()
    with torch.autocast(graph_config.device, torch.bfloat16):
        assert torch.equal(case(), autocast_result)
    assert compute_max_relative_error(autocast_result, first) > 1e-4
    assert torch.equal(assert_matches_reference(case), first)
    assert case.run.captures == 0


class CountingProcessor(JointAttnProcessor2_0):
    calls = 0

    def __call__(self, attn, *args, **kwargs):
        self.calls += 1
        return super().__call__(attn, *args, **kwargs)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: model.proj_out.register_forward_hook(lambda _, __, out: out * 2), "proj_out is offloaded or"),
        (lambda model: model.set_attn_processor(CountingProcessor()), r"custom code (CountingProcessor)"),
    ],
)
def test_code_that_a_replay_would_skip_disables_graphs(graph_config, change, reason):
    case = compile_small_case(graph_config)
    case()
    change(case.model)
    assert_matches_reference(case)
    assert not case.run.cuda_graphs
    assert any(reason in note for note in case.run.notes)
    with pytest.raises(s2fast.BackendError, match="cuda_graphs=True"):
        case.compile(cuda_graphs=True)()


def test_random_layers_and_opaque_arguments_disable_graphs(graph_config):
    case = compile_small_case(graph_config, "dit")
    case.model.train()
    case()
    assert any("training mode" in note for note in case.run.notes)
    case = compile_small_case(graph_config, "wan2.1")
    assert_matches_reference(case, attention_kwargs={"helper": object()})
    assert not case.run.cuda_graphs


def test_cuda_graphs_false_disables_graphs(graph_config):
    case = compile_small_case(graph_config, cuda_graphs=False)
    assert_matches_reference(case)
    assert not case.run.cuda_graphs


@pytest.fixture(params=["sync", "stale"])
def broken_capture(request, monkeypatch):
    """Make each capture raise, or freeze its inputs. Return the expected text of the warning."""
    if request.param == "sync":
        original = capture.CUDAGraphCapturer.capture_graph
        monkeypatch.setattr(
            capture.CUDAGraphCapturer,
            "capture_graph",
            lambda self, function: original(self, lambda: torch.ones(1, device=self.device).item()),
        )
        return "a capture failed"
    monkeypatch.setattr(graphs, "_get_tensors", lambda inputs: [])
    return "self-check"


def test_auto_warns_once_and_runs_eagerly_after_a_failed_capture(graph_config, broken_capture):
    case = compile_small_case(graph_config)
    with pytest.warns(s2fast.S2FastWarning, match=broken_capture):
        cold = assert_matches_reference(case)
    assert torch.equal(case(), cold)
    assert not case.run.cuda_graphs
    assert any(broken_capture in note for note in case.run.notes)


def test_cuda_graphs_true_raises_after_a_failed_capture(graph_config, broken_capture):
    with pytest.raises(s2fast.BackendError, match=broken_capture):
        compile_small_case(graph_config, cuda_graphs=True)()


def test_invalid_input_raises_the_models_error_and_graphs_stay_enabled(graph_config):
    case = compile_small_case(graph_config)
    case()
    invalid_embeddings = torch.zeros(1, 5, 7, device=graph_config.device)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        case(prompt_embeds=invalid_embeddings, negative_prompt_embeds=invalid_embeddings)
    assert_matches_reference(case)
    assert case.run.cuda_graphs


def test_capture_in_another_thread_and_stream_matches_the_reference(graph_config):
    case, results = compile_small_case(graph_config), []
    case(s2_scale=0)

    def call_on_new_stream():
        with capture.cuda.stream(capture.cuda.Stream()):
            results.extend([case(), case.run])

    thread = threading.Thread(target=call_on_new_stream)
    thread.start()
    thread.join()
    assert results[1].captures == 2
    assert compute_max_relative_error(results[0], run_reference_loop(case, results[1].masks)) < 1e-5


def test_running_out_of_memory_affects_that_call_only(graph_config, monkeypatch):
    def raise_out_of_memory(self, function):
        raise torch.OutOfMemoryError("out of memory")

    case = compile_small_case(graph_config)
    with monkeypatch.context() as patch, pytest.warns(s2fast.S2FastWarning, match="out of memory") as caught:
        patch.setattr(capture.CUDAGraphCapturer, "run_warmup", raise_out_of_memory)
        assert_matches_reference(case, callback_on_step_end=lambda *_: {})
    assert sum(warning.category is s2fast.S2FastWarning for warning in caught) == 1
    assert_matches_reference(case)
    assert case.run.cuda_graphs


def test_auto_runs_large_inputs_eagerly(graph_config, monkeypatch):
    monkeypatch.setattr(policy, "MAX_AUTO_GRAPH_NUMEL", 100)
    case = compile_small_case(graph_config)
    case()
    assert not case.run.cuda_graphs
    case.compile(**SMALL_OPTIONS, cuda_graphs=True)()
    assert case.run.cuda_graphs


@pytest.mark.gpu
def test_a_graph_outlives_the_cached_blas_workspaces():
    a, b, out = torch.ones(16, 1 << 17).to(GPU), torch.ones(1 << 17, 16).to(GPU), torch.zeros(16, 16).to(GPU)
    capturer = capture.CUDAGraphCapturer(a.device)
    capturer.run_warmup(lambda: a @ b)
    graph = capturer.capture_graph(lambda: out.copy_(a @ b))  # a split-K GEMM, which uses the workspace
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    new_allocation = torch.zeros(1 << 23, device=GPU)
    graph.replay()
    assert (out == 1 << 17).all() and not new_allocation.any()


def test_warmup_graphs_stay_valid_when_the_first_sdpa_call_changes_the_priority(simulated_cuda, monkeypatch):
    """On Hopper, a process's first SDPA call changes the priority of the kernels."""
    order, original = [1, 2, 0, 3], torch._C._nn.scaled_dot_product_attention

    @mark_as_harmless
    class HopperPriorityMode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is original:
                order[:] = 3, 1, 2, 0
            return function(*args, **kwargs or {})

    monkeypatch.setattr(torch._C, "_get_sdp_priority_order", order.copy)
    signature._initialize_sdpa_priority.cache_clear()
    case = make_case("sd3", steps=2, depth=4).compile(attention="sdpa")
    with HopperPriorityMode():
        s2fast.warmup(case.pipe, **case.arguments)
        case()
    assert order[0] == 3
    assert (case.run.cuda_graphs, case.run.captures) == (True, 0)


def test_every_attention_shape_runs_eagerly_before_it_is_captured(simulated_cuda, monkeypatch):
    eager, captured, original = set(), set(), BlockOps.apply_attention

    def record_attention(self, attn, x, *rest):
        (captured if simulated_cuda.capturing else eager).add(x.shape)
        return original(self, attn, x, *rest)

    monkeypatch.setattr(BlockOps, "apply_attention", record_attention)  # on SD3.5 only the first blocks call it
    case = make_case("sd3.5", steps=2).compile(pool=[(6,), (1,)])
    s2fast.warmup(case.pipe, **case.arguments)
    assert len(captured) == 2 and captured <= eager
