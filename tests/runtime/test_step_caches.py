"""S² on a model with another library's step cache."""

import copy
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

import diffusers
import pytest
import torch
from diffusers.hooks import apply_mag_cache
from torch._dynamo.testing import CompileCounter

import s2fast
from s2fast.options import Options
from s2fast.pipelines.subclass import get_compiled_subclass
from s2fast.runtime.local_runner import LocalRunner
from s2fast.runtime.state import RuntimeState
from tests.census.entry import load_entries
from tests.support.modular import make_modular_cases
from tests.support.offloads import OFFLOADS
from tests.support.oracle import (
    assert_matches_reference,
    compute_max_relative_error,
    get_step_scale,
    return_block_inputs,
    run_stock_loop,
)
from tests.support.tiny import make_case
from tests.support.variants import make_variant, override_arguments

STEP_COUNT, FIRST_GUIDED_STEP, DEPTH = 6, 2, 4
OPTIONS = {"interval": (FIRST_GUIDED_STEP / STEP_COUNT, 1.0)}


def make_small_case(source):
    """`source` is a model name, or a function that returns the case."""
    if callable(source):
        return source()
    has_two_lists = source in ("flux", "hunyuan")
    return make_case(source, depth=DEPTH + 2 * has_two_lists, steps=STEP_COUNT)


def get_models(case):
    return [x for name in ("transformer", "transformer_2") if (x := getattr(case.pipe, name, None)) is not None]


def get_blocks(model):
    return [
        x for name in ("blocks", "transformer_blocks", "single_transformer_blocks") for x in getattr(model, name, ())
    ]


def make_diffusers_enabler(config):
    return lambda case: [model.enable_cache(config) for model in get_models(case)]


def make_first_block_enabler(threshold=0.1):
    return make_diffusers_enabler(diffusers.FirstBlockCacheConfig(threshold))


def enable_mag_cache(case):
    config = diffusers.MagCacheConfig(num_inference_steps=STEP_COUNT, max_skip_steps=2, mag_ratios=[1.0] * STEP_COUNT)
    if hasattr(case.model, "enable_cache"):
        case.model.enable_cache(config)
    else:
        apply_mag_cache(case.model, config)


def make_dbcache_enabler(target="pipe", uses_taylor=False, **settings):
    def enable_dbcache(case):
        cache_dit = pytest.importorskip("cache_dit")
        defaults = {"Fn_compute_blocks": 1, "max_warmup_steps": 1, "max_continuous_cached_steps": 2}
        cache_dit.enable_cache(
            getattr(case, target),
            cache_config=cache_dit.DBCacheConfig(**defaults | settings, residual_diff_threshold=0.9),
            calibrator_config=cache_dit.TaylorSeerCalibratorConfig() if uses_taylor else None,
        )

    return enable_dbcache


def disable_cache(case):
    if hasattr(case.model, "_is_cached"):
        pytest.importorskip("cache_dit").disable_cache(case.pipe)
    else:
        case.model.disable_cache()


def enable_sea_cache(case):
    make_diffusers_enabler(diffusers.SeaCacheConfig(threshold=9.0))(case)


@pytest.fixture
def case_factory():
    """Yield `make_small_case`, and afterwards remove cache-dit's patches from the classes of its pipelines."""
    original_calls = []

    def make_tracked_case(source):
        case = make_small_case(source)
        original_calls.append((type(case.pipe), type(case.pipe).__call__))
        return case

    yield make_tracked_case
    for cls, call in original_calls:
        if "_original_call" in vars(cls):
            cls.__call__ = call
            del cls._original_call, cls._is_cached
    get_compiled_subclass.cache_clear()


@dataclass
class Oracle:
    """Runs the stock loop with the cache, and the sub-networks on an uncached copy of the model.

    It adds the correction to every branch. That gives the S² equation, because CFG's weights sum to 1.
    """

    source: str | Callable
    enable_cache: Callable
    is_cond_computed: list = field(default_factory=list)  # for each step, whether every block of cond ran
    has_subnetworks: list = field(default_factory=list)  # for each step, whether sub-networks ran
    block_evaluations: int = 0
    scale: float = 0  # ω at the current step

    @torch.no_grad()
    def __call__(self, masks, s2_scale=0.25):
        case, uncached_case = make_small_case(self.source), make_small_case(self.source)
        uncached_models = dict(zip(get_models(case), get_models(uncached_case), strict=True))
        cls = type(case.pipe)  # cache-dit patches the class, so the oracle needs an unpatched subclass
        case.pipe.__class__ = type(cls.__name__, (cls,), {"__call__": inspect.unwrap(cls.__call__)})
        self.enable_cache(case)
        block_calls, deltas, prompt = [], {}, case.arguments.get("prompt_embeds")
        for block in (block for model in uncached_models for block in get_blocks(model)):
            attention = next(x for name, x in block.named_children() if "attn" in name)
            attention.register_forward_hook(lambda *_: block_calls.append(1))

        def run_uncached(model, args, kwargs, mask=()):
            with ExitStack() as hooks:
                for index in mask:
                    block = get_blocks(uncached_models[model])[index]
                    hooks.enter_context(block.register_forward_hook(return_block_inputs, with_kwargs=True))
                return uncached_models[model](*args, **kwargs)[0]

        def add_correction(model, args, kwargs, result):
            block_count, output, text = len(block_calls), result[0], kwargs.get("encoder_hidden_states")
            block_calls.clear()
            self.block_evaluations += block_count * len(output)  # with one sample, each row is a branch
            if cond_rows := [0] if prompt is None else [i for i, x in enumerate(text) if torch.equal(x, prompt[0])]:
                step, depth = len(self.is_cond_computed), len(get_blocks(model))
                self.is_cond_computed.append(block_count == depth)
                self.scale = 0 if step < FIRST_GUIDED_STEP else get_step_scale(s2_scale, step, masks)
                if not self.scale:
                    deltas.clear()
                self.has_subnetworks.append(bool(self.scale) and (block_count == depth or model not in deltas))
                if self.has_subnetworks[-1]:
                    subs = [run_uncached(model, args, kwargs, mask) for mask in masks[step]]
                    deltas[model] = (torch.stack(subs).mean(0) - run_uncached(model, args, kwargs))[cond_rows]
                    self.block_evaluations += depth * (block_count < depth)
                    self.block_evaluations += sum(depth - mask[0] - len(mask) for mask in masks[step])
            output = output - self.scale * deltas.get(model, 0)
            return (output,) if isinstance(result, tuple) else type(result)(output)

        for model in uncached_models:
            model.register_forward_hook(add_correction, with_kwargs=True)
        return case()


def assert_matches_oracle(case, source, enable_cache, call_count=1, get_run=lambda case: case.run):
    """Compare the results and the `Run` of `case` with the oracle's, and return the oracle's result."""
    results = [case() for _ in range(call_count)]
    run, oracle = get_run(case), Oracle(source, enable_cache)
    expected = oracle(run.masks, run.s2_scale)
    assert all(compute_max_relative_error(result, expected) < 1e-5 for result in results)
    assert {True, False} == set(oracle.is_cond_computed[FIRST_GUIDED_STEP:]), oracle.is_cond_computed
    assert [bool(step_masks) for step_masks in run.masks] == oracle.has_subnetworks
    assert run.block_evaluations == oracle.block_evaluations
    assert len(run.approximations) == 1 and "Cache" in run.approximations[0]
    return expected


@pytest.mark.parametrize("s2_scale", [[0, 0, 0.5, 1, 2, 3], [0, 0, 2, 0, 1, 0.5]])
def test_a_cached_step_uses_the_scale_of_that_step(s2_scale):
    enable_mag_cache(case := make_small_case("wan2.1"))
    assert_matches_oracle(case.compile(s2_scale=s2_scale), "wan2.1", enable_mag_cache)


@pytest.mark.parametrize(
    ("enable_cache", "is_enabled_first"),
    [
        (make_first_block_enabler(), True),
        (make_first_block_enabler(), False),
        (enable_mag_cache, True),
        (enable_sea_cache, False),
        (make_dbcache_enabler(), True),
        (make_dbcache_enabler(uses_taylor=True, Bn_compute_blocks=1), False),
    ],
    ids=["first-block-before", "first-block-after", "mag", "sea", "db-before", "db-after"],
)
def test_each_cache_matches_the_oracle_until_it_is_disabled(case_factory, enable_cache, is_enabled_first):
    case = case_factory(source := "wan2.1")
    if is_enabled_first:
        enable_cache(case)
    case.compile(**OPTIONS)
    if not is_enabled_first:
        enable_cache(case)
    s2fast.warmup(case.pipe, **case.arguments)
    guided = assert_matches_oracle(case, source, enable_cache, call_count=2)
    assert case.run.backend == "fused"
    unguided = Oracle(source, enable_cache)([], 0)
    assert compute_max_relative_error(case(s2_scale=0), unguided) < 1e-5
    assert compute_max_relative_error(guided, unguided) > 1e-4
    disable_cache(case)
    assert_matches_reference(case, num_inference_steps=2)
    assert any(case.run.masks) and not case.run.approximations


def test_cache_dit_works_and_can_be_disabled_after_restore(case_factory):
    case, other_case = case_factory("wan2.1").compile(**OPTIONS), make_small_case("wan2.1").compile()
    make_dbcache_enabler()(case)
    s2fast.restore(case.pipe)
    assert compute_max_relative_error(case(), Oracle("wan2.1", make_dbcache_enabler())([], 0)) < 1e-5
    disable_cache(case)
    assert torch.equal(case(), make_small_case("wan2.1")())
    assert_matches_reference(other_case, num_inference_steps=2)


def make_wan_without_cfg():
    return override_arguments(make_small_case("wan2.1"), guidance_scale=1.0)


def make_flux_with_cfg():
    return override_arguments(make_small_case("flux"), true_cfg_scale=3.0)


def make_qwen_without_cfg():
    return override_arguments(make_small_case("qwen"), negative_prompt_embeds=None)


def make_vace_case():
    return override_arguments(make_variant("wan-vace"), num_inference_steps=STEP_COUNT)


@pytest.mark.parametrize(
    ("source", "enable_cache"),
    [
        *((name, make_dbcache_enabler()) for name in ("sd3.5", "wan2.2", "flux", "dit", "sana", "hunyuan", "ltx")),
        (make_qwen_without_cfg, make_dbcache_enabler(enable_separate_cfg=False)),
        *(
            (name, enable_mag_cache)
            for name in ("sd3", "cogvideox", make_flux_with_cfg, make_vace_case, make_wan_without_cfg)
        ),
        ("wan2.2", enable_sea_cache),
    ],
)
def test_each_model_and_cfg_layout_matches_the_oracle(case_factory, source, enable_cache):
    enable_cache(case := case_factory(source))
    assert_matches_oracle(case.compile(**OPTIONS, masks_per_step=2), source, enable_cache)


def test_the_delta_is_computed_once_if_every_guided_step_is_cached():
    make_first_block_enabler(1e9)(case := make_small_case("wan2.1").compile(**OPTIONS))
    result, oracle = case(), Oracle("wan2.1", make_first_block_enabler(1e9))
    assert compute_max_relative_error(result, oracle(case.run.masks)) < 1e-5
    assert compute_max_relative_error(result, case(s2_scale=0)) > 1e-4
    assert oracle.is_cond_computed.count(True) == oracle.has_subnetworks.count(True) == 1


@pytest.mark.parametrize(
    ("enable_cache", "offload", "is_offloaded_first"),
    [
        (enable_mag_cache, "groups-of-1", True),
        (enable_mag_cache, "groups-of-3", False),
        (enable_sea_cache, "sequential", True),
        (make_dbcache_enabler(), "sequential", True),
        (make_dbcache_enabler(), "sequential", False),
    ],
)
def test_a_cache_works_with_offloading_in_either_order(
    case_factory, tmp_path, enable_cache, offload, is_offloaded_first
):
    case = case_factory("wan2.1").compile(**OPTIONS, pool=[(2,)])
    if not is_offloaded_first:
        enable_cache(case)
    OFFLOADS[offload](case.model, torch.device("cpu"), str(tmp_path))
    if is_offloaded_first:
        enable_cache(case)
    assert_matches_oracle(case, "wan2.1", enable_cache)


@pytest.mark.parametrize(
    ("source", "enable_cache"),
    [("sd3", enable_mag_cache), ("wan2.1", make_dbcache_enabler("model", num_inference_steps=STEP_COUNT))],
)
def test_warmup_and_calibration_bypass_a_cache_that_is_never_reset(case_factory, source, enable_cache):
    enable_cache(case := case_factory(source).compile(**OPTIONS))
    s2fast.warmup(case.pipe, **case.arguments)
    arguments = case.arguments | {"num_inference_steps": 2, "step_budgets": ()}
    assert s2fast.calibrate(case.pipe, **arguments) == s2fast.calibrate(
        make_small_case(source).compile(**OPTIONS).pipe, **arguments
    )
    assert_matches_oracle(case, source, enable_cache)


@pytest.mark.parametrize("enable_cache", [enable_sea_cache, make_dbcache_enabler()], ids=["sea", "db"])
def test_an_interrupt_in_a_subnetwork_leaves_the_cache_enabled(case_factory, enable_cache):
    def interrupt_subnetwork(*_):
        if any(frame.function == "run_subnetworks" for frame in inspect.stack(0)):
            raise KeyboardInterrupt

    enable_cache(case := case_factory("wan2.1").compile(**OPTIONS))
    with case.model.proj_out.register_forward_hook(interrupt_subnetwork), pytest.raises(KeyboardInterrupt):
        case()
    assert_matches_oracle(case, "wan2.1", enable_cache)


@pytest.mark.parametrize("is_compiled", [True, False])
def test_modular_pipelines_and_the_guider_match_the_oracle(is_compiled):
    case, _ = make_modular_cases("wan2.1", steps=STEP_COUNT, depth=DEPTH)
    enable_mag_cache(case)
    if is_compiled:
        case.compile(**OPTIONS)
    else:
        case.pipe.update_components(guider=s2fast.S2Guidance(base=case.pipe.guider, **OPTIONS))
    get_run = (lambda case: case.run) if is_compiled else (lambda case: case.pipe.guider.run)
    assert_matches_oracle(
        case, lambda: make_modular_cases("wan2.1", steps=STEP_COUNT, depth=DEPTH)[1], enable_mag_cache, 2, get_run
    )


@pytest.mark.parametrize(
    "enable_cache", [enable_mag_cache, make_dbcache_enabler("model", num_inference_steps=STEP_COUNT)], ids=["mag", "db"]
)
def test_a_denoiser_matches_the_oracle(enable_cache):
    enable_cache(case := make_small_case("wan2.1"))
    arguments, scheduler = case.arguments, case.pipe.scheduler
    scheduler.set_timesteps(STEP_COUNT)
    x = torch.randn(1, 4, 2, 4, 6, generator=torch.Generator().manual_seed(3))
    with s2fast.Denoiser(case.model, **OPTIONS).sampling(STEP_COUNT) as guide, case.model.cache_context("cond"):
        for step, t in enumerate(scheduler.timesteps):
            x = scheduler.step(guide(step, (x, t[None], arguments["prompt_embeds"])), t, x).prev_sample
    oracle = Oracle(make_wan_without_cfg, enable_cache)
    assert compute_max_relative_error(x, oracle(guide.run.masks)) < 1e-5
    assert [bool(entry) for entry in guide.run.masks] == oracle.has_subnetworks and not all(oracle.is_cond_computed)


def test_a_step_cache_disables_cuda_graphs(graph_config, case_factory):
    make_dbcache_enabler()(
        case := case_factory(lambda: make_case("sd3", graph_config.device, steps=2, depth=DEPTH)).compile()
    )
    case()
    assert not case.run.cuda_graphs and any("graphs are off: cache-dit" in note for note in case.run.notes)


def test_compiled_blocks_are_not_compiled_again_for_each_step():
    make_first_block_enabler()(case := make_small_case("wan2.1").compile(**OPTIONS))
    case.model.blocks[2].compile(backend=(counter := CompileCounter()))
    assert_matches_oracle(case, "wan2.1", make_first_block_enabler())
    frame_count = counter.frame_count
    case()
    assert counter.frame_count == frame_count < STEP_COUNT


def test_the_lossless_cache_is_exact():
    case = make_case("qwen", depth=DEPTH, steps=2).compile()
    case.model.enable_cache(diffusers.TextKVCacheConfig())
    assert_matches_reference(case, run_stock_loop)
    assert any(case.run.masks) and not case.run.approximations


def test_cache_dit_skips_the_same_blocks_of_ltx2_as_in_the_stock_pipeline(case_factory):
    """Its forward of LTX-2 bypasses the cache after a pass with another batch size, such as a sub-network's."""
    entry = load_entries()["LTX2Pipeline"]
    case = override_arguments(case_factory(entry.build), **entry.modes["CFG on"].arguments)
    case.pipe.set_progress_bar_config(disable=True)
    case.compile(s2_scale=1e-6, interval=(0, 1))(num_inference_steps=2)  # traces diffusers' forward
    make_dbcache_enabler()(case)
    expected, stock_count = case(s2_scale=0), case.run.cfg_block_evaluations
    assert compute_max_relative_error(case(), expected) < 1e-5
    assert case.run.cfg_block_evaluations == stock_count < 2 * len(get_blocks(case.model)) * len(case.run.masks)
    assert any(case.run.masks) and "DBCache" in case.run.approximations[0]


def test_a_cache_that_skips_no_block_is_not_an_approximation():
    make_first_block_enabler(0.0)(case := make_small_case("wan2.1").compile(**OPTIONS))
    case(num_inference_steps=3)
    assert any(case.run.masks) and not case.run.approximations


def test_a_rollback_restores_the_deltas_and_their_step_indices():
    runner = LocalRunner(RuntimeState(Options()))
    expected, rollback_state = copy.copy(runner.step_cache_runner), runner.snapshot_state()
    vars(runner.step_cache_runner).update(deltas={0: torch.ones(1)}, last_guided_step=3, last_computed_step=3)
    rollback_state()
    assert vars(runner.step_cache_runner) == vars(expected)


def test_unsupported_cache_dit_modes_are_rejected_unless_the_scale_is_zero(case_factory):
    cache_dit = pytest.importorskip("cache_dit")
    make_dbcache_enabler()(rewritten := case_factory(make_vace_case))
    unsupported_cases = [(rewritten, "rewritten the blocks")]
    if hasattr(cache_dit.DBCacheConfig(), "mode"):
        make_dbcache_enabler(mode="v2")(per_block := case_factory("sd3"))
        unsupported_cases.append((per_block, "mode='v2'"))
    if hasattr(cache_dit, "DBPruneConfig"):  # removed in cache-dit 1.5.14
        unsupported_cases.append((pruned := case_factory("wan2.1"), "DBPrune"))
        cache_dit.enable_cache(pruned.pipe, cache_config=cache_dit.DBPruneConfig(Fn_compute_blocks=1))
    for case, cause in unsupported_cases:
        with pytest.raises(s2fast.UnsupportedError, match=f"{cause}.*step_budget"):
            case.compile()
        expected = case(num_inference_steps=2)
        assert compute_max_relative_error(expected, case.compile(s2_scale=0)(num_inference_steps=2)) < 1e-5
