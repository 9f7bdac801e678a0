"""`parallel="branches"` and torchrun, in real processes that communicate through gloo on the loopback interface."""

import os
import re
import time
from functools import partial
from unittest import mock

import diffusers
import pytest
import torch
import torch.distributed as dist

import s2fast
from examples.own_model import SiT, sample
from s2fast.cli import main
from s2fast.guidance.schedule import resolve_seed
from tests.support import saved_models
from tests.support.custom_models import (
    AttributeSkipSiT,
    LongSkipSiT,
    add_late_hook,
    build_model_and_inputs,
    run_three_pass_loop,
)
from tests.support.modes import mark_as_harmless
from tests.support.modular import make_modular_cases
from tests.support.oracle import assert_matches_reference, compute_max_relative_error, run_stock_loop
from tests.support.ranks import run_on_ranks, run_torchrun
from tests.support.step_budgets import make_placement
from tests.support.tiny import add_lora, make_case
from tests.support.variants import make_variant

PARALLEL = {"parallel": "branches"}


@mark_as_harmless
class AttentionRecorder(torch.overrides.TorchFunctionMode):
    """Records the batch size of each SDPA call. A hook would be custom code, which changes the plans."""

    def __init__(self):
        super().__init__()
        self.batch_sizes = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        output = function(*args, **kwargs or {})
        if function is torch.nn.functional.scaled_dot_product_attention:
            self.batch_sizes.append(len(output))
        return output


def compare_with_single_process(rank):
    """Return this rank's block evaluations as a fraction of a single process's."""
    for name in ("sd3-controlnet", "wan-vace", "dit", "flux", "flux-kontext", "qwen-padded", "cogvideox-rope"):
        assert_matches_reference(
            make_variant(name).compile(**PARALLEL, s2_seed="random"), run_stock_loop, num_inference_steps=2
        )
    assert_matches_reference(
        make_case("wan2.2").compile(**PARALLEL, masks_per_step=3, pool=[(0, 4), (8, 9), (9,), (4, 5)], protect=()),
        run_stock_loop,
    )
    assert_matches_reference(make_case("wan2.1", depth=4).compile(**PARALLEL), s2_scale=[1, 0, 2, 0.5])
    case, latents = make_case("sd3", depth=4, steps=2).compile(**PARALLEL), torch.linspace(-1, 1, 96).view(1, 4, 4, 6)
    case(s2_seed="generator", latents=latents, generator=torch.Generator().manual_seed(rank))
    assert case.run.s2_seed == s2fast.derive_s2_seed(0)
    case, arguments = (
        make_case("wan2.1", depth=6, batch=2, steps=3),
        {"s2_scale": [[1, 2, 1], [0, 3, 1]], "preset": "fast"},
    )
    assert compute_max_relative_error(case.compile(**PARALLEL)(**arguments), case.compile()(**arguments)) < 1e-5
    for case in (
        make_case("wan2.1", depth=6, steps=6),
        make_case("sd3", depth=6, steps=6),
        make_modular_cases("wan2.1", depth=6)[0],
    ):
        options = {"preset": "fast", "step_budget": 0.7}
        assert compute_max_relative_error(case.compile(**PARALLEL, **options)(), case.compile(**options)()) < 1e-5
    case = make_case("wan2.1", depth=3, steps=8)
    options = {"step_budget": make_placement(case)}
    assert compute_max_relative_error(case.compile(**PARALLEL, **options)(), case.compile(**options)()) < 1e-5
    for cls in (SiT, LongSkipSiT, AttributeSkipSiT):
        model, x, labels = build_model_and_inputs(cls)
        result, run = sample(s2fast.Denoiser(model, **PARALLEL, pool=[(1,), (8,)]), x, labels, steps=3)
        assert compute_max_relative_error(result, run_three_pass_loop(model, x, labels, run.masks)) < 1e-5
    case = make_case("sd3", depth=4, size=(16, 16), steps=3).compile(**PARALLEL, pool=[(1,)], interval=(0, 1))
    if rank == 0:  # the other ranks must also adopt the plan for custom code
        case.model.register_forward_hook(lambda *_: None)
    assert_matches_reference(case)
    add_late_hook(case, lambda x, is_late: x + x.mean(0) if is_late else None)
    assert_matches_reference(case, run_stock_loop, s2_scale=2.0)

    case = make_case("sd3", depth=24, steps=28, size=(16, 16))
    case.compile()()
    single_process_count = case.run.block_evaluations

    with AttentionRecorder() as recorder:
        case.compile(**PARALLEL, backend="stock")()
    assert case.run.block_evaluations == sum(recorder.batch_sizes)
    return case.run.block_evaluations / single_process_count


@pytest.mark.parametrize(("world_size", "max_fraction"), [(2, 0.51), (3, 0.41)])
def test_ranks_match_a_single_process_and_divide_its_work(world_size, max_fraction, tmp_path):
    fractions = run_on_ranks(compare_with_single_process, world_size, tmp_path)
    assert None not in fractions and max(fractions) <= max_fraction


def run_with_ulysses(rank):
    world_size = dist.get_world_size()
    for has_per_token_timesteps in (False, True):
        case = make_case("wan2.1", steps=3)
        case.pipe.register_to_config(expand_timesteps=has_per_token_timesteps)
        expected = case.compile()()
        mesh = dist.init_device_mesh("cpu", (world_size // 2, 1, 2), mesh_dim_names=("branches", "ring", "ulysses"))
        # diffusers looks for an accelerator even if `mesh` is set.
        with (
            mock.patch("torch._C._get_accelerator", lambda: torch.device("cpu")),
            mock.patch("torch.accelerator.device_count", lambda: 1),
        ):
            case.model.enable_parallelism(
                config=diffusers.ContextParallelConfig(ulysses_degree=2, mesh=mesh["ring", "ulysses"])
            )
        assert compute_max_relative_error(case(), expected) < 1e-5
        if world_size == 4:
            assert compute_max_relative_error(case.compile(**PARALLEL)(), expected) < 1e-5
    with pytest.raises(s2fast.UnsupportedError, match="block 0"):
        case.compile(protect=(), pool=[(0,)])()
    if world_size == 2:
        with pytest.raises(s2fast.BackendError, match="takes all the ranks"):
            case.compile(**PARALLEL)()
    return True


@pytest.mark.parametrize("world_size", [2, 4])
def test_ulysses_works_with_and_without_branches(world_size, tmp_path):
    assert all(run_on_ranks(run_with_ulysses, world_size, tmp_path))


def cause_mismatches_then_exit(rank):
    def fail_on_second_rank(*_):
        if rank == 1:
            raise ZeroDivisionError("division by zero")
        return {}

    case = make_case("wan2.1").compile(**PARALLEL)
    for arguments, cause in (
        ({"s2_scale": 0.3 + rank}, "disagree on s2_scale"),
        ({"s2_scale": [1, 1, 1, rank]}, "disagree on s2_scale"),
        ({"guidance_scale": 3.0 + rank}, "disagree on the CFG scale"),
        ({"height": 32 + 16 * rank}, "disagree on the sizes"),
        ({"num_inference_steps": 4 + rank}, "disagree"),
        ({"generator": torch.Generator().manual_seed(rank)}, "disagree on the latents"),
        ({"negative_prompt_embeds": case.arguments["negative_prompt_embeds"].roll(rank, 1)}, "or the prompt"),
        ({"callback_on_step_end": fail_on_second_rank}, "Rank 1 has failed|by zero"),
    ):
        with pytest.raises((s2fast.BackendError, ZeroDivisionError), match=cause):
            case(**arguments)
    assert_matches_reference(case)
    add_lora(case)
    case.model.set_adapters("style", 0.5 + rank)
    with pytest.raises(s2fast.BackendError, match="the LoRAs"):
        case()
    case.model.unload_lora()
    with pytest.raises(s2fast.BackendError, match="has died"):
        case(callback_on_step_end=lambda *_: os._exit(1) if rank else {})
    return True


def test_a_mismatched_failed_or_exited_rank_raises(tmp_path):
    assert run_on_ranks(cause_mismatches_then_exit, 2, tmp_path) == [True, None]


def hang_second_rank(timeout_marker, rank):
    os.environ["S2FAST_TIMEOUT"] = "1"
    case = make_case("sd3").compile(**PARALLEL)
    dist.barrier()
    if rank:
        deadline = time.monotonic() + 6
        while not timeout_marker.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return timeout_marker.exists()
    with pytest.raises(s2fast.BackendError, match="not answered"):
        case()
    timeout_marker.touch()
    return True


def test_an_unresponsive_rank_raises_after_the_timeout(tmp_path):
    assert run_on_ranks(partial(hang_second_rank, tmp_path / "timed-out"), 2, tmp_path) == [True, True]


def draw_seed(rank):
    return resolve_seed("random")


def test_ranks_get_the_same_random_seed(tmp_path):
    first, second = run_on_ranks(draw_seed, 2, tmp_path)
    assert first == second >= 0


def test_a_single_process_is_rejected():
    with pytest.raises(s2fast.BackendError, match="torchrun"):
        make_case("sd3").compile(**PARALLEL)


def test_the_branches_example_prints_the_same_result_on_both_ranks(tmp_path):
    first, second = re.findall(r"sum to (-?\d+\.\d+)", run_torchrun(tmp_path, "examples/branches.py"))
    assert first == second


@pytest.mark.parametrize("parallel_flags", [[], ["--parallel", "branches"]], ids=["shards", "branches"])
def test_generate_under_torchrun_resumes_an_incomplete_prompt_list(tmp_path, parallel_flags):
    model, prompts = saved_models.save_pipeline(saved_models.build_sd3, tmp_path / "model"), tmp_path / "prompts.txt"
    prompts.write_text("a\nb\nc\nd\ne\n")
    flags = ["generate", model, "--prompts", str(prompts), "--out", str(tmp_path / "out")]
    flags += ["--steps", "2", "--height", "16", "--width", "16", "--device", "cpu"]
    assert main(flags) == 0
    existing_image, *deleted_images = images = sorted(tmp_path.glob("out/*.png"))
    expected, mtime = [path.read_bytes() for path in images], existing_image.stat().st_mtime_ns
    for path in deleted_images:
        path.unlink()
    output = run_torchrun(tmp_path, "s2fast/__main__.py", *flags, *parallel_flags)
    assert [output.count(path.name) for path in images] == [0, 1, 1, 1, 1]
    assert ([path.read_bytes() for path in images], existing_image.stat().st_mtime_ns) == (expected, mtime)


@pytest.mark.parametrize(
    ("parallel_flags", "backend", "expected_kwargs"),
    [([], "gloo", {}), (["--parallel", "branches"], "cpu:gloo,cuda:nccl", {"device_id": torch.device("cuda", 3)})],
    ids=["shards", "branches"],
)
def test_generate_starts_nccl_only_for_branches_and_on_the_selected_device(
    monkeypatch, parallel_flags, backend, expected_kwargs
):
    for name, value in {"WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("s2fast.cli.job.select_device", torch.device)
    monkeypatch.setattr(torch.cuda, "set_device", mock.Mock())
    monkeypatch.setattr(dist, "init_process_group", init := mock.Mock(side_effect=s2fast.BackendError("No GPU.")))
    assert main(["generate", "demo", "--prompt", "Bag", "--device", "cuda:3", *parallel_flags]) == 1
    init.assert_called_once_with(backend, timeout=mock.ANY, **expected_kwargs)
