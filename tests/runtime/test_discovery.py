"""Discovery of the blocks and passthroughs of models that are not in the registry."""

import diffusers
import pytest
import torch
from torch import nn

import s2fast
from s2fast.cli.loading.pipeline_spec import get_pipeline_spec
from s2fast.runtime.discovery.passthrough import infer_passthrough
from tests.census.entry import load_entries
from tests.census.oracle import run_pipeline
from tests.support.oracle import assert_matches_reference, compute_max_relative_error, run_stock_loop
from tests.support.tiny import make_case
from tests.support.variants import make_noise

LAYER = nn.Linear(4, 4)


def run_concatenating_block(text, image):
    tokens = torch.cat([text, image], 1).float()
    return (tokens + 1e6 * LAYER(tokens)).to(image).split(text.shape[1], 1)[::-1]


def run_inplace_block(text, image):
    image += LAYER(text)
    image[:, 1:] = image[:, 1:] + 1
    return None, image


@pytest.mark.parametrize(
    ("block", "expected_keys"),
    [
        (lambda text, image: (LAYER(text) + image, text + LAYER(image)), ("image", 0)),
        (run_concatenating_block, ("image", 0)),
        (run_inplace_block, (None, "image")),
        (lambda text, image: text + image + LAYER(image).type_as(text), 0),
        (lambda text, image: LAYER(image).type_as(text), None),
        (lambda text, image: image.mul_(2).add_(1), None),
        (lambda text, image: (image + 1).transpose(1, 2), None),
        (lambda text, image: (image + 1, LAYER(text)), None),
    ],
)
@torch.no_grad()
def test_passthrough_distinguishes_streams_of_equal_shape_for_any_weights(block, expected_keys):
    result, passthrough = infer_passthrough(block, ((make_noise(2, 4, 4),), {"image": make_noise(2, 4, 4, seed=1)}))
    assert (passthrough and passthrough.keys) == expected_keys
    torch.testing.assert_close(result, block(make_noise(2, 4, 4), make_noise(2, 4, 4, seed=1)), rtol=0, atol=0)


def test_discovery_runs_once_and_costs_less_than_a_step():
    case, batch_sizes = make_case("sana", depth=24, steps=2).compile(), []
    for block in case.model.transformer_blocks:
        block.register_forward_hook(lambda _, __, result: batch_sizes.append(len(result)))
    first_result, extra_count = case(), sum(batch_sizes) - case.run.block_evaluations
    assert 0 < extra_count < case.run.block_evaluations / 2 / 4
    batch_sizes.clear()
    assert torch.equal(case(), first_result) and sum(batch_sizes) == case.run.block_evaluations


def test_a_hook_on_the_first_block_leaves_the_others_droppable():
    case = make_case("sana", depth=4, steps=2).compile()
    case.model.transformer_blocks[0].register_forward_pre_hook(lambda _, args: (0.7 * args[0], *args[1:]))
    assert_matches_reference(case, run_stock_loop)


def test_a_resumed_pass_skips_the_refiners():
    case, calls = load_entries()["ZImagePipeline"].build().compile(), []
    case.model.noise_refiner[0].register_forward_hook(lambda *_: calls.append(1))
    case()
    calls.clear()
    case()
    assert len(calls) == len(case.run.masks) and all(case.run.masks)


class ExternalResidualModel(nn.Module):
    """A model whose blocks are bare layers. Its forward adds the residuals."""

    def __init__(self):
        super().__init__()
        self.stack = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x, skipped=()):
        for i, layer in enumerate(self.stack):
            x = x if i in skipped else x + layer(x)
        return x


class CustomPipeline(diffusers.DiffusionPipeline):
    def __init__(self, net, scheduler):
        super().__init__()
        self.register_modules(net=net, scheduler=scheduler)

    @torch.no_grad()
    def __call__(self, predict=lambda net, x: net(x)):
        self.scheduler.set_timesteps(2)
        x = make_noise(2, 16, 8)
        for t in self.scheduler.timesteps:
            x = self.scheduler.step(predict(self.net, x), t, x).prev_sample
        return x


def test_errors_name_each_missing_description_field():
    pipe, fields = CustomPipeline(ExternalResidualModel(), diffusers.FlowMatchEulerDiscreteScheduler()), {}
    expected = pipe(lambda net, x: 1.25 * net(x) - 0.25 * net(x, [2]))
    for name, value in {"transformers": "net", "blocks": "stack", "passthrough": torch.zeros_like}.items():
        with pytest.raises(s2fast.UnsupportedError, match=rf"s2fast\.Description\({name}=") as error_info:
            s2fast.compile(pipe, pool=[(2,)], description=s2fast.Description(**fields))()
        assert len(str(error_info.value)) <= 3 * 100
        fields[name] = value
    s2fast.compile(pipe, pool=[(2,)], description=s2fast.Description(**fields))
    assert compute_max_relative_error(pipe(), expected) < 1e-5


@pytest.mark.parametrize(
    "fields", [{"blocks": 3}, {"branches": ["a", "b"]}, {"passthrough": "x"}, {"transformers": [1]}]
)
def test_an_invalid_description_is_rejected(fields):
    with pytest.raises(s2fast.OptionError, match=next(iter(fields))):
        s2fast.Description(**fields)


def test_a_returned_cache_cannot_be_forecast():
    class CachingModel(ExternalResidualModel):
        def forward(self, x):
            return super().forward(x), {"keys": 1}

    pipe = CustomPipeline(CachingModel(), diffusers.FlowMatchEulerDiscreteScheduler())
    s2fast.compile(pipe, description=s2fast.Description("net", "stack", torch.zeros_like))
    with pytest.raises(s2fast.UnsupportedError, match="returns a cache"):
        pipe(lambda net, x: net(x)[0], step_budget=0.5)
    assert pipe(lambda net, x: net(x)[0], step_budget=1).isfinite().all()


@pytest.mark.parametrize("name", ["ZImagePipeline", "LTX2Pipeline", "Flux2KleinPipeline"])
def test_a_traced_model_supports_forecasts_calibration_and_warmup(name):
    case = (entry := load_entries()[name]).build().compile()
    arguments = entry.modes["CFG on"].arguments | {"num_inference_steps": 8}
    s2fast.warmup(case.pipe, **case.make_seeded_arguments(arguments))
    exact, exact_block_count = run_pipeline(case, arguments), case.run.block_evaluations
    forecast = run_pipeline(case, arguments | {"step_budget": [0, 1, 2, 4, 6, 7]})
    assert case.run.forecast_steps == [3, 5] and case.run.block_evaluations < 0.8 * exact_block_count
    assert 0 < compute_max_relative_error(forecast, exact) < 0.2
    calibration = s2fast.calibrate(case.pipe, step_budgets=(), **case.make_seeded_arguments(arguments))
    assert len(calibration.effects["transformer"]) == 6 and {0, 5} <= set(calibration.protect)


@pytest.mark.parametrize(
    "name", ["SkyReelsV2DiffusionForcingPipeline", "Kandinsky6TI2VAPipeline", "Cosmos3OmniPipeline"]
)
def test_a_no_op_callback_changes_neither_scheduler_copies_nor_forecasts(name):
    case = load_entries()[name].build().compile(step_budget=[0, 1, 2, 4])
    expected = run_pipeline(case, arguments := {"num_inference_steps": 5})
    assert torch.equal(run_pipeline(case, arguments | {"callback_on_step_end": lambda *_: {}}), expected)
    assert case.run.forecast_steps == [3]


@pytest.mark.parametrize("name", ["HeliosPyramidPipeline", "SanaSprintPipeline", "CosmosTextToWorldPipeline"])
def test_calibration_omits_step_budgets_where_they_are_unsupported(name):
    case = load_entries()[name].build()
    calibration = s2fast.calibrate(case.pipe, step_budgets=[0.75], **case.make_seeded_arguments({}))
    assert len(calibration.effects["transformer"]) == 6 and bool(calibration.step_budgets) == name.startswith("Cosmos")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ZImage", (None, None, "latent")),
        ("LTX2", (None, 24, "latent")),
        ("CosmosTextToWorld", (None, 30, "latent")),
        ("Cosmos2VideoToWorld", ("an image", 16, "latent")),
        ("FluxFill", ("an image", None, "latent")),
        ("DiT", (None, None, "pt")),
        ("QwenImageLayered", ("an image", None, "pt")),
    ],
)
def test_pipeline_spec_has_the_required_input_fps_and_output_type(name, expected):
    spec = get_pipeline_spec(getattr(diffusers, f"{name}Pipeline"))
    assert (spec.required_input, spec.fps, spec.raw_output_type) == expected
