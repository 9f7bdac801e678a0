"""`s2_seed="generator"`."""

import pytest
import torch
from diffusers import AdaptiveProjectedGuidance, StableDiffusion3Pipeline
from diffusers.modular_pipelines import PipelineState
from hypothesis import given, settings
from hypothesis import strategies as st

import s2fast
from s2fast.guidance.seeds import derive_generator_s2_seed
from tests.support.modular import CFG, make_modular_cases
from tests.support.oracle import assert_matches_reference
from tests.support.tiny import make_case


def make_generator(seed, device="cpu"):
    return torch.Generator(device).manual_seed(seed)


@pytest.fixture(scope="module")
def case():
    return make_case("sd3", depth=6, steps=3, size=(16, 16)).compile(s2_seed="generator", s2_scale=1)


@settings(max_examples=25)
@given(st.integers(-(2**63), 2**64 - 1))
def test_a_new_generator_gives_the_derived_seed(seed):
    assert 0 <= derive_generator_s2_seed(make_generator(seed)) == s2fast.derive_s2_seed(seed) < 2**32


def test_derived_seeds_are_stable_across_releases():
    assert [s2fast.derive_s2_seed(seed) for seed in (0, 42)] == [4117779887, 143721709]


@pytest.mark.parametrize("seed", [1.5, "1", None, True])
def test_a_seed_that_is_no_integer_is_rejected(seed):
    with pytest.raises(s2fast.OptionError, match="seed must be an integer"):
        s2fast.derive_s2_seed(seed)


def test_each_seed_has_another_order_and_captures_no_graph(device_config):
    case = make_case("sd3", device_config.device, depth=6, steps=3).compile(s2_seed="generator", s2_scale=1)
    s2fast.warmup(case.pipe, **case.arguments)
    orders = set()
    for seed in range(3):
        case(generator=make_generator(seed, device_config.device))
        orders.add(tuple(case.run.masks))
        assert case.run.s2_seed == s2fast.derive_s2_seed(seed)
        assert (case.run.cuda_graphs, case.run.captures) == (device_config.graphs, 0)
    assert len(orders) > 1


def test_the_recorded_integer_reproduces_the_image_and_nothing_is_drawn(case):
    generator, other_generator, global_state = make_generator(3), make_generator(3), torch.get_rng_state()
    image = assert_matches_reference(case)
    assert torch.equal(image, case(generator=generator))
    assert torch.equal(image, case(generator=other_generator, s2_seed=case.run.s2_seed))
    assert torch.equal(generator.get_state(), other_generator.get_state())
    assert torch.equal(global_state, torch.get_rng_state())


def test_a_reused_or_default_generator_gives_a_reproducible_sequence_of_orders(case):
    def collect_seeds(generator):
        return [(case(generator=generator), case.run.s2_seed)[1] for _ in range(3)]

    seeds = collect_seeds(make_generator(5))
    assert len(set(seeds)) == 3 and seeds[0] == s2fast.derive_s2_seed(5)
    with torch.random.fork_rng():
        torch.manual_seed(5)
        assert collect_seeds(None) == seeds


def test_the_default_generator_is_that_of_the_pipelines_device(device_config):
    case = make_case("sd3", device_config.device, depth=4, steps=1).compile(s2_seed="generator")
    with torch.random.fork_rng():
        torch.manual_seed(5)
        first_seed, second_seed = ((case(generator=None), case.run.s2_seed)[1] for _ in range(2))
    assert first_seed == s2fast.derive_s2_seed(5) != second_seed


def test_a_batch_follows_its_first_generator():
    case = make_case("sd3", depth=4, steps=1, batch=2).compile()
    case(generator=[make_generator(8), make_generator(9)], s2_seed="generator")
    assert case.run.s2_seed == s2fast.derive_s2_seed(8)


def test_a_subclass_can_create_the_generator():
    class SeededPipeline(StableDiffusion3Pipeline):
        def __call__(self, seeds, **kwargs):
            call = super().__call__
            return [torch.cat([call(**kwargs | {"generator": make_generator(seed)})[0] for seed in seeds])]

    case = make_case("sd3", depth=6, steps=2)
    case.pipe.__class__ = SeededPipeline
    images = case.compile(s2_seed="generator")(seeds=[4, 5], generator=None)
    assert case.run.s2_seed == s2fast.derive_s2_seed(4)
    assert torch.equal(images, case(seeds=[4, 5], generator=None, s2_seed=case.run.s2_seed))


@pytest.mark.parametrize("base", [CFG, AdaptiveProjectedGuidance])
def test_a_modular_pipeline_and_the_guider_follow_the_generator(base):
    case, _ = make_modular_cases(
        "sd3", depth=6, steps=2, guider=lambda x: s2fast.S2Guidance(base=base(x), s2_seed="generator")
    )
    expected = case()
    assert case.pipe.guider.run.s2_seed == s2fast.derive_s2_seed(3)
    torch.testing.assert_close(case.compile(s2_seed="generator")(), expected)
    assert case.run.s2_seed == s2fast.derive_s2_seed(3)
    case.pipe(PipelineState({"generator": make_generator(6)}), **case.arguments)
    assert case.run.s2_seed == s2fast.derive_s2_seed(6)


def test_calibration_does_not_depend_on_s2_seed():
    case = make_case("sd3", depth=4, steps=2, size=(16, 16))
    arguments = case.make_seeded_arguments({"step_budgets": ()})
    expected = s2fast.calibrate(case.pipe, **arguments)
    assert s2fast.calibrate(case.compile(s2_seed="generator").pipe, **arguments, s2_seed="generator") == expected
