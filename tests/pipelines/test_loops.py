"""For any loop arithmetic, S² matches the equation or raises an error that names the cause."""

import inspect
import sys
import types

import diffusers
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import s2fast
from tests.support.loops import CFG_FORMULA, edit_pipeline_loop
from tests.support.oracle import (
    assert_matches_reference,
    compute_max_relative_error,
    run_reference_loop,
    run_stock_loop,
)
from tests.support.tiny import PipelineCase, make_case
from tests.support.variants import make_noise

MODEL = make_case("sd3", depth=4).model
STEP_COUNT, POOL = 3, [(1,), (2,)]


class CustomLoopPipeline(diffusers.DiffusionPipeline):
    """`calls` has a string for each transformer call of a step, with a letter for each branch in its batch.

    The letters are the keywords of `combine_branches`: c is cond, u is uncond, and p is a third branch.
    """

    def __init__(self, transformer, scheduler):
        super().__init__()
        self.register_modules(transformer=transformer, scheduler=scheduler)

    @torch.no_grad()
    def __call__(self, calls, combine_branches, batch=1, get_correction=None):
        x = make_noise(batch, 4, 4, 6)
        self.scheduler.set_timesteps(STEP_COUNT)
        for i, t in enumerate(self.scheduler.timesteps):
            branches = {}
            for branch_names in calls(i) if callable(calls) else calls:
                branches |= zip(
                    branch_names,
                    predict_branches(self.transformer, x, t, branch_names).chunk(len(branch_names)),
                    strict=True,
                )
            prediction = combine_branches(**branches) + (get_correction(i, x, t) if get_correction else 0)
            x = self.scheduler.step(prediction, t, x).prev_sample
        return x


def predict_branches(model, x, t, branch_names, **kwargs):
    embeddings = torch.cat([make_noise(len(x), 5, 12, seed=ord(branch_name)) for branch_name in branch_names])
    return model(
        x.repeat(len(branch_names), 1, 1, 1), embeddings, embeddings[:, 0, :8], t.expand(len(embeddings)), **kwargs
    ).sample


def make_compiled_pipeline(**options):
    pipe = CustomLoopPipeline(MODEL, diffusers.FlowMatchEulerDiscreteScheduler())
    return s2fast.compile(pipe, s2_scale=1.0, pool=POOL, interval=(0, 1), **options)


def run_reference(pipe, *args, gain=1, **kwargs):
    """Return the uncompiled loop's result with the correction added, computed with diffusers' `skip_layers`."""
    masks = s2fast.last_run(pipe).masks

    def compute_correction(i, x, t):
        return gain * (predict_branches(MODEL, x, t, "c") - predict_branches(MODEL, x, t, "c", skip_layers=masks[i][0]))

    return CustomLoopPipeline(**pipe.components)(*args, **kwargs, get_correction=compute_correction)


def assert_matches_equation(pipe, *args):
    assert compute_max_relative_error(pipe(*args), run_reference(pipe, *args)) < 1e-5


def apply_cfg(c, u=None):
    return c if u is None else u + 4 * (c - u)


@st.composite
def draw_branch_layouts(draw):
    branch_names = draw(st.permutations(draw(st.sampled_from(["c", "cu", "cup"]))))
    return "".join(draw(st.sampled_from(["", " "])) + branch_name for branch_name in branch_names).split()


@settings(max_examples=25)
@given(
    draw_branch_layouts(),
    st.floats(0.2, 9),
    st.floats(0.1, 3),
    st.sampled_from([1, -1, 0.5]),
    st.integers(1, 3),
    st.booleans(),
)
def test_any_branch_order_batching_and_scales_match_the_equation(calls, scale, third_scale, gain, batch, is_inplace):
    def combine_branches(c, u=None, p=None):
        total = c.clone() if u is None else u + scale * (c - u)
        if p is not None:
            total = total.add_(c - p, alpha=third_scale) if is_inplace else total + third_scale * (c - p)
        return gain * total

    pipe = make_compiled_pipeline()
    first_result, run = pipe(calls, combine_branches, batch), s2fast.last_run(pipe)
    expected = run_reference(pipe, calls, combine_branches, batch, gain=gain)
    assert compute_max_relative_error(first_result, expected) < 1e-5
    assert torch.equal(first_result, pipe(calls, combine_branches, batch))
    assert run.masks == s2fast.last_run(pipe).masks and run.block_evaluations == s2fast.last_run(pipe).block_evaluations


def test_branch_layout_can_change_between_steps_and_calls():
    pipe, layouts = make_compiled_pipeline(), [["uc"], ["c"], ["cu"], ["u", "c"], ["c", "u"]]
    for start_index in range(len(layouts)):
        calls = (layouts[start_index:] + layouts).__getitem__
        assert_matches_equation(pipe, calls, apply_cfg, 2)


@pytest.mark.parametrize(
    "combine_branches",
    [
        lambda c, u: apply_cfg(c.detach(), u),
        lambda c, u: apply_cfg(c.data, u.clone()),
        lambda c, u: apply_cfg(c.max(c.new_tensor(-99)), u),
    ],
)
def test_detach_data_and_elementwise_max_preserve_branch_detection(combine_branches):
    pipe = make_compiled_pipeline()
    assert_matches_equation(pipe, ["cu"], combine_branches)


def test_call_with_an_unused_output_is_not_a_branch():
    pipe = make_compiled_pipeline()
    for calls in (["p", "uc"], ["c", "p", "u"]):
        combine_branches = lambda c, u, p: apply_cfg(c, u)  # noqa: E731
        assert_matches_equation(pipe, calls, combine_branches)


def test_cfg_scale_of_zero_at_the_first_step_does_not_swap_the_branches():
    pipe, scales = make_compiled_pipeline(), iter([0.0, 5.0, 5.0] * 2)
    s2fast.compile(pipe, s2_scale=1.0, pool=POOL, interval=(0.4, 1))
    combine_branches = lambda c, u: u + next(scales) * (c - u)  # noqa: E731
    result, masks = pipe(["uc"], combine_branches), s2fast.last_run(pipe).masks

    def compute_correction(i, x, t):
        return (
            predict_branches(MODEL, x, t, "c") - predict_branches(MODEL, x, t, "c", skip_layers=masks[i][0]) if i else 0
        )

    expected = CustomLoopPipeline(**pipe.components)(["uc"], combine_branches, get_correction=compute_correction)
    assert compute_max_relative_error(result, expected) < 1e-5


def test_equal_branch_weights_require_a_description():
    pipe, average_branches = make_compiled_pipeline(), lambda c, u: 0.5 * c + 0.5 * u
    with pytest.raises(s2fast.UnsupportedError, match=r"do not identify.*Description\(branches"):
        pipe(["cu"], average_branches)
    pipe = make_compiled_pipeline(description=s2fast.Description(branches=["cond", "uncond"]))
    assert_matches_equation(pipe, ["cu"], average_branches)
    assert_matches_equation(pipe, ["uc"], apply_cfg)


def test_cond_is_detected_under_cfg_zero_star():
    """The first step is zeroed, and uncond is rescaled so much that its weight exceeds cond's in magnitude."""
    pipe, step_gains = make_compiled_pipeline(), iter([0, 1, 1])

    def combine_branches(c, u):
        u = u * (c * u).sum() / (u * u).sum()
        return next(step_gains) * apply_cfg(c, u)

    def add_offset(model, args, output):
        output.sample.add_(torch.tensor([3.0, 9.0])[-len(output.sample) :].view(-1, 1, 1, 1))

    with MODEL.register_forward_hook(add_offset):
        pipe(["uc"], combine_branches)
    assert vars(pipe)["_s2fast"].layout_cache.layouts[2, 2].chunk.index == 1


def test_passing_a_bf16_prediction_to_a_layer_does_not_change_the_result():
    inserted_code = "self.transformer.pos_embed.proj(noise_pred.to(torch.bfloat16)); latents_dtype ="
    expected = make_case("sd3", dtype=torch.bfloat16).compile()()
    case = edit_pipeline_loop(make_case("sd3", dtype=torch.bfloat16), "latents_dtype =", inserted_code).compile()
    assert torch.equal(case(), expected)


def interleave_branches(c, u):
    batch = torch.cat([c, u])
    return apply_cfg(batch[::2], batch[1::2])


@pytest.mark.parametrize(
    ("calls", "combine_branches", "cause"),
    [
        (["cu"], lambda c, u: apply_cfg(torch.from_numpy(c.numpy()), u), "untraced tensor"),
        (["c", "u"], lambda c, u: apply_cfg(torch.from_numpy(c.numpy()), u), "untraced tensor"),
        (["c"], lambda c: torch.from_numpy(c.numpy()), "cannot be traced"),
        (["c"], lambda c: 4 * c - 3 * make_noise(*c.shape, seed=5), "untraced tensor"),
        (["c", "u"], lambda c, u: c - u, "add up to 0"),
        (["cu"], lambda c, u: c * u.std(), "statistic"),
        (["cu"], interleave_branches, "interleaves the samples"),
    ],
)
def test_untraceable_loop_raises_a_short_error_and_runs_unguided(calls, combine_branches, cause):
    pipe = make_compiled_pipeline()
    with pytest.raises(s2fast.UnsupportedError, match=f"CustomLoopPipeline .*{cause}.*s2_scale=0") as error_info:
        pipe(calls, combine_branches, 2)
    assert len(str(error_info.value)) <= 3 * 100
    assert "step" not in vars(pipe.scheduler) and not any("_compiled_call_impl" in vars(x) for x in MODEL.modules())
    unguided = pipe(calls, combine_branches, 2, s2_scale=0)
    assert (
        compute_max_relative_error(unguided, CustomLoopPipeline(**pipe.components)(calls, combine_branches, 2)) < 1e-5
    )


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        (
            "sd3",
            "self.scheduler.step(noise_pred, t, latents, return_dict=False)[0]",
            "latents - torch.from_numpy(noise_pred.numpy())",
            "an array",
        ),
        (
            "sd3",
            "self.transformer(\n",
            "(__import__('copy').deepcopy(self.transformer) if i else self.transformer)(",
            "cannot be traced",
        ),
        ("wan2.1", "noise_uncond = current_model(", "noise_uncond = current_model.forward(", "forward directly"),
    ],
)
def test_loop_that_bypasses_a_patch_raises(name, old, new, cause):
    with pytest.raises(s2fast.UnsupportedError, match=f"Custom .*{cause}"):
        edit_pipeline_loop(make_case(name), old, new).compile()()


def test_start_index_is_detected_from_the_timestep():
    full_case = make_case("sd3").compile()
    case = edit_pipeline_loop(make_case("sd3"), "enumerate(timesteps)", "enumerate(timesteps[2:])")
    full_case()
    assert_matches_reference(case.compile(), run_stock_loop)
    assert case.run.masks == full_case.run.masks[2:]


def test_skip_layer_guidance_is_detected_as_a_third_branch():
    arguments = {"skip_guidance_layers": [3], "skip_layer_guidance_start": -1, "skip_layer_guidance_stop": 1}
    assert_matches_reference(make_case("sd3").compile(), run_stock_loop, **arguments)


def test_loop_can_print_its_predictions_in_inference_mode():
    inserted_code = (
        "print(noise_pred.abs().mean().item(), repr(noise_pred), noise_pred.cpu().numpy().shape); latents_dtype ="
    )
    case = edit_pipeline_loop(make_case("sd3"), "latents_dtype =", inserted_code).compile()
    with torch.inference_mode():
        assert compute_max_relative_error(case(), run_reference_loop(case, case.run.masks)) < 1e-5


@pytest.mark.parametrize("name", ["sana", "flux"])
def test_classes_copied_to_another_module_need_no_registration(name, monkeypatch):
    """A Hub repository has such copies of the pipeline class and the transformer class."""
    case = make_case(name, depth=6)
    expected, pipe = case.compile(backend="stock")(), s2fast.restore(case.pipe)
    for owner in (pipe, case.model):
        cls, module = type(owner), types.ModuleType(f"hub_{type(owner).__name__}")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        vars(module).update(vars(sys.modules[cls.__module__]) | {"__name__": module.__name__})
        exec(inspect.getsource(cls).replace(f"class {cls.__name__}(", "class Copied("), vars(module))
        owner.__class__ = module.Copied
    assert compute_max_relative_error(PipelineCase(pipe, case.arguments).compile()(), expected) < 1e-5


def test_tensor_cfg_scale_matches_reference():
    case = edit_pipeline_loop(
        make_case("sd3"), CFG_FORMULA, "torch.lerp(noise_pred_uncond, noise_pred_text, torch.tensor(2.0 + i))"
    )
    assert_matches_reference(case.compile(), run_stock_loop)


def test_scaled_sum_with_an_offset_equals_the_sum_with_a_scalar():
    def run_formula(offset):
        formula = f"1.05 * ({CFG_FORMULA}) + {offset}"
        return edit_pipeline_loop(make_case("sd3", depth=4), CFG_FORMULA, formula).compile()()

    assert compute_max_relative_error(run_formula("0.1 * torch.ones_like(latents)"), run_formula("0.1")) < 1e-5
