"""Custom code that keeps state between passes. A cache is rejected by name, and a counter or a log keeps working."""

import argparse
import functools
import itertools
import threading
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import s2fast
from examples.own_model import Block, SiT, sample
from s2fast.runtime.python_state import MAX_COPIED_NUMEL
from tests.support.custom_models import build_model_and_inputs, run_three_pass_loop
from tests.support.oracle import assert_matches_reference, compute_max_relative_error, run_stock_loop
from tests.support.tiny import make_case

STEP_COUNT = 5
CALL_COUNTS = {}


def get_blocks(model):
    return [
        x for name in ("blocks", "transformer_blocks", "single_transformer_blocks") for x in getattr(model, name, ())
    ]


def wrap_forward(module, wrapper):
    """Replace the forward of `module` with `wrapper(forward, *args, **kwargs)`."""
    forward = module.forward
    module.forward = functools.wraps(forward)(lambda *args, **kwargs: wrapper(forward, *args, **kwargs))


class ScheduledCache:
    """Like FORA, it counts the model's calls, and returns each block's stored output where its schedule says so."""

    def __init__(self, model, schedule):
        self.schedule, self.step, self.outputs = schedule, 0, {}
        wrap_forward(model, self.call_model)
        for block in get_blocks(model):
            wrap_forward(block, self.call_block)

    def call_model(self, forward, *args, **kwargs):
        output = forward(*args, **kwargs)
        self.step += 1
        return output

    def call_block(self, forward, *args, **kwargs):
        if self.schedule[self.step]:
            self.outputs[forward] = forward(*args, **kwargs)
        return self.outputs[forward]


def install_residual_cache(model):
    """Like TeaCache, it replaces the forward, and skips all blocks if the latents are close to the previous ones."""

    def run_cached(forward, hidden_states, **kwargs):
        previous, model.previous_latents = getattr(model, "previous_latents", None), hidden_states
        if previous is None or not torch.allclose(previous[-1], hidden_states[-1]):
            model.previous_output = forward(hidden_states, **kwargs)[0]
        return (model.previous_output[-len(hidden_states) :],)

    wrap_forward(model, run_cached)


def install_layer_cache(model):
    layer, call_count, output = get_blocks(model)[-1].attn1, 0, None

    def run_cached(forward, *args, **kwargs):
        nonlocal call_count, output
        if call_count < 8 or call_count % 2 == 0:
            output = forward(*args, **kwargs)
        call_count += 1
        return output

    wrap_forward(layer, run_cached)


def install_hook_cache(model):
    state = SimpleNamespace(call_count=0, output=None)

    def replace_output(module, args, output):
        state.call_count += 1
        if state.call_count % 3 == 0:
            return state.output
        state.output = output

    get_blocks(model)[-1].register_forward_hook(replace_output)


def install_permanent_cache(model):
    outputs = {}
    wrap_forward(get_blocks(model)[-1].attn1, lambda forward, *args: outputs.setdefault(0, forward(*args)))


def install_global_counter(model):
    """It stores no tensor. Sparse attention packages count calls in this way, to stay dense in the first steps."""

    def scale_output(forward, *args, **kwargs):
        CALL_COUNTS[id(model)] += 1
        return forward(*args, **kwargs) * (1 if CALL_COUNTS[id(model)] < 7 else 0.5)

    CALL_COUNTS[id(model)] = 0
    wrap_forward(get_blocks(model)[-1].attn1, scale_output)


@dataclass(slots=True)
class SlottedCounter:
    call_count: int = 0


def install_attribute_counter(model, state):
    def scale_output(forward, *args, **kwargs):
        state.call_count = getattr(state, "call_count", 0) + 1
        return forward(*args, **kwargs) * (1 if state.call_count < 7 else 0.5)

    wrap_forward(get_blocks(model)[-1].attn1, scale_output)


def install_array_counter(model, counts):
    """`counts` is a tensor or a NumPy array, which is modified in place."""

    def scale_output(forward, *args, **kwargs):
        counts[...] += 1
        return forward(*args, **kwargs) * (1 if counts.max() < 7 else 0.5)

    wrap_forward(get_blocks(model)[-1].attn1, scale_output)


def install_weak_cache(model):
    layer, outputs = get_blocks(model)[-1].attn1, weakref.WeakKeyDictionary()
    wrap_forward(layer, lambda forward, *args: outputs.setdefault(layer, forward(*args)))


@pytest.mark.parametrize(
    ("name", "install_cache", "variable"),
    [
        ("flux", lambda model: ScheduledCache(model, [1, 1, 1, 0, 1]), "ScheduledCache.step"),
        ("sd3", lambda model: ScheduledCache(model, [1] * STEP_COUNT), "ScheduledCache.step"),
        ("sana", lambda model: ScheduledCache(model, [1, 1, 0, 1, 0]), "ScheduledCache.step"),
        ("sd3", install_residual_cache, "previous_latents"),
        ("wan2.1", install_layer_cache, "call_count"),
        ("wan2.1", install_hook_cache, "call_count"),
        ("wan2.1", install_permanent_cache, "outputs"),
        ("wan2.1", install_global_counter, "CALL_COUNTS"),
        ("wan2.1", lambda model: install_attribute_counter(model, SlottedCounter()), "SlottedCounter.call_count"),
        ("wan2.1", lambda model: install_attribute_counter(model, threading.local()), "call_count"),
        ("wan2.1", lambda model: install_attribute_counter(model, argparse.Namespace()), "Namespace.call_count"),
        ("wan2.1", lambda model: install_array_counter(model, np.zeros(2)), "counts"),
        ("wan2.1", lambda model: install_array_counter(model, torch.zeros(())), "counts"),
        ("wan2.1", lambda model: install_array_counter(model, torch.zeros(3, dtype=torch.bfloat16)), "counts"),
        ("wan2.1", install_weak_cache, "outputs"),
    ],
)
def test_a_cache_is_rejected_by_name_and_left_in_its_initial_state(name, install_cache, variable):
    case, stock_case = (
        make_case(name, depth=6 if name == "flux" else 3, size=(16, 16), steps=STEP_COUNT) for _ in range(2)
    )
    for model in (case.model, stock_case.model):
        install_cache(model)
    with pytest.raises(s2fast.UnsupportedError, match=rf"step cache or a call counter \(.*{variable}"):
        case.compile()()
    assert compute_max_relative_error(case(s2_scale=0, step_budget=1), stock_case()) < 1e-5


@pytest.mark.parametrize("affects_output", [False, True])
def test_a_large_tensor_that_passes_update_in_place_is_rejected_only_if_the_output_reads_it(affects_output):
    case, totals = make_case("wan2.1", depth=3, size=(16, 16), steps=3).compile(), torch.zeros(2 * MAX_COPIED_NUMEL)

    def scale_output(forward, *args):
        totals.add_(1)
        return forward(*args) * (totals[0] if affects_output else 1)

    wrap_forward(case.model.blocks[-1].ffn, scale_output)
    if affects_output:
        with pytest.raises(s2fast.UnsupportedError, match="totals"):
            case()
    else:
        case()
        assert totals[0] == 2 * 3 + sum(2 not in mask for masks in case.run.masks for mask in masks)


def test_constant_tensors_and_an_open_file_are_not_state(tmp_path):
    case = make_case("wan2.1", depth=3, size=(16, 16), steps=2).compile()
    constants = torch.full((2,), torch.nan), torch.tensor(torch.nan), np.full(2, np.nan)
    with (tmp_path / "log").open("w") as log:
        wrap_forward(case.model.blocks[-1].ffn, lambda forward, x: print(len(constants), file=log) or forward(x))
        assert_matches_reference(case)
    assert not any("run twice" in note for note in case.run.notes)


@pytest.mark.parametrize(
    "make_iterator", [itertools.count, lambda: itertools.cycle(range(3)), lambda: (x for x in range(99))]
)
@pytest.mark.parametrize("is_bound", [False, True], ids=["next", "bound"])
def test_an_iterator_is_rejected_before_it_advances_and_an_int_works(make_iterator, is_bound):
    case, iterator = make_case("wan2.1", depth=3, size=(16, 16), steps=2).compile(interval=(0, 1)), make_iterator()
    count_call = iterator.__next__ if is_bound else functools.partial(next, iterator)
    wrap_forward(case.model.blocks[-1].ffn, lambda forward, x: forward(x) + 0 * count_call())
    with pytest.raises(s2fast.UnsupportedError, match=r"an iterator \(count_call"):
        case()
    assert next(iterator) == 0
    assert case(s2_scale=0, step_budget=1).isfinite().all()
    counts = [0]
    count_call = lambda: counts.__setitem__(0, counts[0] + 1) or counts[0]  # noqa: E731
    assert_matches_reference(case)


def test_removing_a_cache_resolves_the_error():
    """The cache has also served the passes that trace the model, so their results must be discarded."""
    case = make_case("sana", depth=3, steps=2).compile()
    ScheduledCache(case.model, [1, 0] * 50)
    with pytest.raises(s2fast.UnsupportedError, match="Remove that cache"):
        case()
    for module in case.model.modules():
        vars(module).pop("forward", None)
    assert_matches_reference(case, run_stock_loop, s2_scale=2.0)
    assert not any("not shared" in note for note in case.run.notes)


def test_a_cache_that_is_enabled_after_a_first_call_is_rejected():
    case = make_case("sd3", depth=3, steps=3).compile()
    cache = ScheduledCache(case.model, [1] * 100)
    assert_matches_reference(case)
    cache.schedule, cache.step = [1, 0] * 50, 0
    with pytest.raises(s2fast.UnsupportedError, match="step cache"):
        case()


def test_a_block_with_a_counter_in_a_buffer_is_rejected_by_a_denoiser():
    class WarmupBlock(Block):
        def forward(self, x, condition):
            self.call_count += 1
            return super().forward(x, condition * (self.call_count > 12))

    model, x, labels = build_model_and_inputs(SiT)
    model.blocks[-1] = WarmupBlock(32)
    model.blocks[-1].register_buffer("call_count", torch.tensor(0))
    with pytest.raises(s2fast.UnsupportedError, match=r"WarmupBlock\.call_count"):
        sample(s2fast.Denoiser(model), x, labels, steps=STEP_COUNT)
    assert model.blocks[-1].call_count == 0


def test_a_counter_keeps_working_and_is_tested_only_in_the_first_call():
    case, counter = make_case("wan2.1", depth=3, steps=3).compile(), SimpleNamespace(call_count=0)

    def count_call(forward, *args, **kwargs):
        counter.call_count += 1
        return forward(*args, **kwargs)

    for block in case.model.blocks:
        wrap_forward(block, count_call)
    result = case()
    assert counter.call_count == case.run.block_evaluations and any("run twice" in x for x in case.run.notes)
    assert torch.equal(assert_matches_reference(case), result) and not any("run twice" in x for x in case.run.notes)


def test_a_logging_hook_adds_no_pass(capsys):
    case, outputs = make_case("sd3", depth=3, steps=3).compile(), []
    case.model.transformer_blocks[-1].register_forward_hook(lambda _, __, output: print(outputs.append(output[1])))
    case()
    assert len(capsys.readouterr().out.split()) == len(outputs) == 3 + sum(map(len, case.run.masks))


def test_a_lazy_initialization_runs_once():
    class LazySiT(SiT):
        is_initialized, call_count, table = False, 0, None

        def forward(self, x, t, labels):
            if not self.is_initialized:
                self.embed.weight.data.mul_(2)
                self.is_initialized = True
            if self.table is None:
                self.table = torch.ones(1, *x.shape[1:])
            self.call_count += 1
            return super().forward(x + self.table, t, labels)

    (model, x, labels), reference_model = build_model_and_inputs(LazySiT), build_model_and_inputs(LazySiT)[0]
    result, run = sample(s2fast.Denoiser(model), x, labels, steps=2)
    assert compute_max_relative_error(result, run_three_pass_loop(reference_model, x, labels, run.masks)) < 1e-5
    assert not any("not shared" in note for note in run.notes)


def test_a_random_model_with_a_counter_is_not_rejected():
    class RandomSiT(SiT):
        call_count = 0

        def forward(self, *args):
            self.call_count += 1
            return torch.dropout(super().forward(*args), 0.5, train=True)

    model, x, labels = build_model_and_inputs(RandomSiT)
    assert sample(s2fast.Denoiser(model), x, labels, steps=2)[0].isfinite().all()


@pytest.mark.parametrize("name", ["sd3", "wan2.1"])
def test_a_subnetwork_draws_its_own_noise_in_the_blocks_of_its_prefix(name):
    """With a shared prefix it would reuse cond's noise, unlike the reference loop."""
    case = make_case(name, depth=4, size=(16, 16), steps=2).compile(pool=[(2,)], interval=(0, 1))
    layer = get_blocks(case.model)[1].get_submodule("ff" if name == "sd3" else "ffn")
    layer.register_forward_hook(lambda _, args, x: x + torch.randn_like(x))
    torch.manual_seed(0)
    result = case()
    assert any("not shared" in note for note in case.run.notes)
    if name == "sd3":  # on Wan, the reference loop runs its passes in another order
        torch.manual_seed(0)
        assert compute_max_relative_error(result, run_stock_loop(case, case.run.masks)) < 1e-5


def test_a_random_hook_gives_one_result_for_one_seed():
    case, results = make_case("sd3", depth=3, steps=2).compile(interval=(0, 1)), []
    get_blocks(case.model)[1].ff.register_forward_hook(lambda _, args, x: x + torch.randn_like(x))
    for _ in range(2):
        torch.manual_seed(0)
        results.append(case())
    assert torch.equal(*results)
