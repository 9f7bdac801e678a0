"""A sub-network reuses the prefix, and runs on cond's rows alone, only at the steps where that changes nothing."""

import diffusers
import pytest
import torch
from torch import nn

import s2fast
from examples.own_model import Block, SiT, sample
from s2fast.pipelines.transformer_resolver import TransformerResolver
from s2fast.runtime.accounting import RunRecorder
from s2fast.runtime.plan import ExecutionPlan, execute_plan
from s2fast.utils.call_args import BatchChunk
from tests.census.entry import load_entries
from tests.support.custom_models import (
    FIRST_LATE_TIMESTEP,
    AttributeSkipSiT,
    add_late_hook,
    build_model_and_inputs,
    run_three_pass_loop,
)
from tests.support.oracle import assert_matches_reference, compute_max_relative_error, run_stock_loop
from tests.support.tiny import make_case
from tests.support.variants import make_noise

STEP_COUNT = 3


class LateSkipSiT(SiT):
    """`apply_skip(x, skip)` receives block 0's output after the last block, but only at the last step."""

    def forward(self, x, t, labels):
        x, condition, outputs = self.embed(x), self.time(t[:, None]) + self.label(labels), []
        for block in self.blocks:
            outputs.append(x := block(x, condition))
        return self.head(self.apply_skip(x, outputs[0]) if t[0] > FIRST_LATE_TIMESTEP else x)


class ArgumentSkipBlock(Block):
    def forward(self, x, condition, state):
        x = super().forward(x, condition)
        state.setdefault("skip", x)
        return x


class ArgumentSkipSiT(SiT):
    """The blocks pass the skip on in a dict."""

    def __init__(self, width, tokens):
        super().__init__(width, tokens=tokens)
        self.blocks = nn.ModuleList(ArgumentSkipBlock(width) for _ in self.blocks)

    def forward(self, x, t, labels):
        x, condition, state = self.embed(x), self.time(t[:, None]) + self.label(labels), {}
        for block in self.blocks:
            x = block(x, condition, state) if "forward" not in vars(block) else x
        return self.head(x + state["skip"] if t[0] > FIRST_LATE_TIMESTEP else x)


def make_late_skip_class(apply_skip):
    return type("LateSkipSiT", (LateSkipSiT,), {"apply_skip": staticmethod(apply_skip)})


LATE_SKIP_CLASSES = {
    "sum": make_late_skip_class(lambda x, skip: x + 2 * skip),
    "in place": make_late_skip_class(lambda x, skip: x.add_(skip)),
    "list": make_late_skip_class(lambda x, skip: x + torch.tensor(skip.tolist())),
    "argument": ArgumentSkipSiT,
    "attribute": AttributeSkipSiT,
}


class SiTPipeline(diffusers.DiffusionPipeline):
    """The loop of `run_three_pass_loop`, with both branches in one batch."""

    def __init__(self, transformer, scheduler):
        super().__init__()
        self.register_modules(transformer=transformer, scheduler=scheduler)

    @torch.no_grad()
    def __call__(self, x, labels):
        self.scheduler.set_timesteps(sigmas=[1 - step / STEP_COUNT for step in range(STEP_COUNT)])
        labels = torch.cat([torch.full_like(labels, 10), labels])
        for t in self.scheduler.timesteps:
            uncond, cond = self.transformer(torch.cat([x, x]), (1 - t / 1000).expand(len(labels)), labels).chunk(2)
            x = self.scheduler.step(-(uncond + 4 * (cond - uncond)), t, x).prev_sample
        return x


@pytest.mark.parametrize("is_pipeline", [False, True], ids=["denoiser", "pipeline"])
@pytest.mark.parametrize("skip_type", LATE_SKIP_CLASSES)
def test_a_long_skip_at_late_timesteps_gets_the_output_of_its_block(skip_type, is_pipeline):
    model, x, labels = build_model_and_inputs(LATE_SKIP_CLASSES[skip_type])
    del model.blocks[4:]
    options = {"pool": [(2,)], "interval": (0, 1)}
    if is_pipeline:
        pipe = s2fast.compile(SiTPipeline(model, diffusers.FlowMatchEulerDiscreteScheduler()), **options)
        result, run = pipe(x, labels), s2fast.last_run(pipe)
        assert torch.equal(pipe(x, labels), result)
    else:
        result, run = sample(s2fast.Denoiser(model, **options), x, labels, STEP_COUNT)
    assert compute_max_relative_error(result, run_three_pass_loop(model, x, labels, run.masks)) < 1e-5
    assert any("long skips" in note for note in run.notes)


def test_only_a_step_with_a_long_skip_runs_again_and_it_is_counted():
    model, x, labels = build_model_and_inputs(LATE_SKIP_CLASSES["sum"])
    run = sample(s2fast.Denoiser(model, pool=[(9,)], interval=(0, 1)), x, labels, STEP_COUNT)[1]
    assert run.block_evaluations == STEP_COUNT * (2 * 12 + 2) + 11


@torch.no_grad()
def test_a_pass_that_runs_again_with_less_padding_is_counted():
    model, recorder = load_entries()["ZImagePipeline"].build().model, RunRecorder()
    captions = [make_noise(length, model.config.cap_feat_dim) for length in (3, 40)]
    call_args = ([make_noise(model.config.in_channels, 1, 4, 4)] * 2, torch.full((2,), 0.4), captions), {}
    transformer = TransformerResolver().get_handle(model, "transformer", call_args)
    execute_plan(transformer, ExecutionPlan(((3,),), BatchChunk(0, 2)), call_args, recorder)
    assert recorder.record.block_evaluations == 3


def convert_case(case, dtype):
    case.pipe.to(dtype=dtype).set_progress_bar_config(disable=True)
    case.arguments = {key: x.to(dtype) if torch.is_tensor(x) else x for key, x in case.arguments.items()}
    return case


def uses_whole_batch(run):
    return any("whole batch" in note for note in run.notes)


def test_pag_in_bf16_runs_subnetworks_on_the_whole_batch():
    """The processor splits any even batch in two, so on cond's two rows alone it would perturb the second sample."""
    case = convert_case(load_entries()["StableDiffusion3PAGPipeline"].build(), torch.bfloat16)
    case.pipe.pag_applied_layers = ["blocks.2"]
    case.compile(backend="stock")(guidance_scale=1.0, num_inference_steps=2)
    assert uses_whole_batch(case.run)


@pytest.mark.parametrize("is_inference", [False, True], ids=["no_grad", "inference_mode"])
@pytest.mark.parametrize(
    "change_output",
    [
        lambda x, is_late: x + is_late * x.mean(0),
        lambda x, is_late: torch.cat([x[:2], 2 * x[2:]]) if is_late else None,
        lambda x, is_late: (x.add_(x.mean(0)) if is_late else None, None)[1],
    ],
    ids=["interaction", "position", "in place"],
)
def test_a_hook_that_mixes_rows_only_at_late_timesteps_gets_the_whole_batch(change_output, is_inference):
    case = make_case("sd3", depth=4, batch=2, size=(16, 16), steps=3).compile(pool=[(1,)], interval=(0, 1))
    add_late_hook(case, change_output)
    with torch.inference_mode(is_inference):
        assert_matches_reference(case, run_stock_loop, s2_scale=2.0)
    assert uses_whole_batch(case.run)


def test_a_hook_that_only_observes_keeps_both_shortcuts():
    case = make_case("sd3", depth=4, size=(16, 16), steps=3).compile(pool=[(1,)], interval=(0, 1))
    add_late_hook(case, lambda x, is_late: None)
    case()
    assert case.run.block_evaluations == 3 * (2 * 4 + 2)


def test_a_hook_that_mixes_rows_gets_the_whole_batch_with_a_step_cache():
    case = make_case("cogvideox", depth=4, steps=2).compile(pool=[(1,)], interval=(0, 1))
    case.model.transformer_blocks[2].ff.register_forward_hook(lambda _, __, x: x + x.mean(0))
    expected = run_stock_loop(case, [((1,),)] * 2, 2.0)
    case.model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0))
    assert compute_max_relative_error(case(s2_scale=2.0), expected) < 1e-5


def test_a_patched_function_that_mixes_rows_invalidates_the_earlier_result(monkeypatch):
    case = make_case("sd3", depth=3, batch=2, size=(16, 16), steps=2).compile()
    case()
    forward = diffusers.models.attention.FeedForward.forward
    monkeypatch.setattr(diffusers.models.attention.FeedForward, "forward", lambda self, x: forward(self, x + x.mean(0)))
    assert_matches_reference(case, run_stock_loop)


def test_an_observing_hook_that_fails_on_cond_alone_at_a_late_step_gets_the_whole_batch():
    case, rows = make_case("sd3", depth=4, steps=3).compile(pool=[(1,)], interval=(0, 1)), []
    add_late_hook(case, lambda x, is_late: rows.append(x[1]) if is_late else None)
    assert_matches_reference(case, run_stock_loop)
