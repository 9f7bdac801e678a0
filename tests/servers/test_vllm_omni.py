"""Requests go through vllm-omni's plugin loader, HTTP routes, model loader and diffusers adapter.

vLLM is stubbed, and a function call replaces the engine and its worker.
"""

import dataclasses
import pkgutil
from types import SimpleNamespace
from typing import TypedDict

import numpy as np
import pytest
import torch
from fastapi import FastAPI
from fastapi.testclient import TestClient

import s2fast
from tests.servers.stubs import install_stubs
from tests.servers.support import (
    PROMPT,
    REQUEST,
    REQUEST_OPTIONS,
    SEED,
    SIZE,
    assert_differs,
    generate_expected,
    get_logged_runs,
)

STUBBED_PACKAGES = (
    *("av", "janus", "omegaconf", "openai", "prettytable", "soundfile", "torchaudio", "uvloop", "vllm", "zmq"),
    *("vllm_omni.config", "vllm_omni.patch", "vllm_omni.transformers_utils"),  # these patch and configure vLLM
    *("prometheus_client", "vllm_omni.entrypoints.openai.storage"),
)


class Prompt(TypedDict):
    prompt: str


class EngineError(Exception):
    args = ("The engine failed.",)


def install_vllm_stub():
    """Give the stub the few values that vllm-omni reads or derives from."""
    install_stubs(*STUBBED_PACKAGES)
    import vllm.config.utils
    import vllm.envs
    import vllm.inputs.engine
    import vllm.model_executor.layers.quantization
    import vllm.transformers_utils.repo_utils
    import vllm.utils.import_utils
    import vllm.utils.network_utils
    import vllm.v1.engine.exceptions

    vllm.__version__, vllm.__version_tuple__ = "dev", (0, 0)
    vllm.envs.VLLM_PLUGINS, vllm.envs.VLLM_USE_MODELSCOPE = None, False
    vllm.config.utils.config = lambda cls=None, **_: dataclasses.dataclass(cls, kw_only=True)
    vllm.model_executor.layers.quantization.QUANTIZATION_METHODS = []
    vllm.utils.network_utils.get_open_port = int  # 0, for a worker that never starts
    vllm.utils.import_utils.resolve_obj_by_qualname = pkgutil.resolve_name
    vllm.transformers_utils.repo_utils.get_model_path = lambda path, *_, **__: path
    vllm.v1.engine.exceptions.EngineDeadError = vllm.v1.engine.exceptions.EngineGenerateError = EngineError
    vllm.inputs.TextPrompt = vllm.inputs.TokensPrompt = vllm.inputs.EmbedsPrompt = Prompt
    vllm.inputs.engine.TokensInput = Prompt


def load_adapter(model_path, load_format="diffusers", **fields):
    from vllm_omni.diffusion.data import OmniDiffusionConfig
    from vllm_omni.diffusion.model_loader.diffusers_loader import DiffusersPipelineLoader

    config = OmniDiffusionConfig(model=model_path, diffusion_load_format=load_format, dtype=torch.float32, **fields)
    return DiffusersPipelineLoader(None, config).load_model(load_device="cpu", load_format=load_format)


def run_request(adapter, request):
    from vllm_omni.diffusion.worker.request_batch import DiffusionRequestBatch

    return adapter.forward(DiffusionRequestBatch(requests=[request])).output


@pytest.fixture(scope="module")
def server(model_path, settings_path):
    install_vllm_stub()
    from vllm_omni.diffusion.request import OmniDiffusionRequest
    from vllm_omni.entrypoints.openai import api_server
    from vllm_omni.plugins import load_omni_general_plugins

    load_omni_general_plugins()
    (app := FastAPI()).include_router(api_server.router)
    state = SimpleNamespace(client=TestClient(app), adapter=load_adapter(model_path))

    async def generate_images(prompt, sampling_params_list, request_id, **_):
        state.images = run_request(state.adapter, OmniDiffusionRequest(prompt, sampling_params_list[0], request_id))
        yield SimpleNamespace(images=state.images)

    app.state.api_server_count = 1
    app.state.stage_configs = [SimpleNamespace(stage_type="diffusion")]
    app.state.engine_client = SimpleNamespace(generate=generate_images)
    return state


def convert_to_tensor(images):
    return torch.from_numpy(np.stack(images)) / 255


def generate_expected_pixels(*args, **kwargs):
    return convert_to_tensor(generate_expected(*args, **kwargs, output_type="pil"))


def post_request(server, **fields):
    """Return the pixels that the adapter gave to the HTTP route."""
    response = server.client.post("/v1/images/generations", json=REQUEST | fields)
    assert response.status_code == 200, response.text
    return convert_to_tensor(server.images)


def test_a_request_without_fields_gets_the_settings_and_is_logged(server, model_path, caplog):
    image = post_request(server)
    assert torch.equal(image, generate_expected_pixels(model_path, {}))
    assert_differs(image, generate_expected_pixels(model_path))
    [run] = get_logged_runs(caplog)
    assert (run["backend"], run["s2_seed"]) == ("fused", s2fast.derive_s2_seed(SEED))


@pytest.mark.parametrize("options", REQUEST_OPTIONS, ids=str)
def test_a_request_with_an_option_equals_compile_alone(server, model_path, options):
    image = post_request(server, extra_params=options)
    assert torch.equal(image, generate_expected_pixels(model_path, options))
    assert_differs(image, generate_expected_pixels(model_path))
    assert_differs(image, generate_expected_pixels(model_path, {}))


def test_a_request_overrides_the_call_kwargs_which_override_the_settings(server, model_path, monkeypatch):
    arguments, options = {"num_inference_steps": 2, "guidance_scale": 5.0}, {"s2_scale": 1.0}
    expected = generate_expected_pixels(model_path, options, **arguments)
    with pytest.warns(s2fast.S2FastWarning, match="made for 4 steps"):
        monkeypatch.setattr(server, "adapter", load_adapter(model_path, diffusers_call_kwargs=arguments | options))
        assert torch.equal(post_request(server), expected)
    arguments, options = {"num_inference_steps": 4, "guidance_scale": 1.0}, {"s2_scale": 2.0}
    image = post_request(server, extra_params=options, **arguments)
    assert torch.equal(image, generate_expected_pixels(model_path, options, **arguments))


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("images/generations", {"json": REQUEST | {"extra_params": {"s2_scale": -1}}}, "s2_scale must be"),
        ("images/generations", {"json": REQUEST | {"extra_params": {"s2_scale": [1, 2]}}}, "has length 2"),
        ("images/generations", {"json": REQUEST | {"extra_params": {"drop_ratio": 0.5}}}, "but not drop_ratio"),
        ("images/generations", {"json": REQUEST | {"s2_scale": 1}}, "Move it to extra_params"),
        ("images/edits", {"data": {"prompt": PROMPT, "extra_params": '{"s2_seed": 1}'}}, "passes no S² fields"),
        ("videos", {"data": {"prompt": PROMPT, "s2_seed": "1"}}, "Move it to extra_params"),
        ("videos/sync", {"data": {"prompt": PROMPT, "extra_params": '{"s2_seed": -1}'}}, "s2_seed must be"),
        ("chat/completions", {"json": {"extra_body": {"s2_scale": 1}}}, "Move it to extra_args"),
    ],
)
def test_an_invalid_or_ignored_field_is_status_400(server, route, body, message):
    response = server.client.post(f"/v1/{route}", **body)
    assert response.status_code == 400 and message in response.text, response.text


def test_the_dummy_request_runs_with_a_list_of_scales_and_is_not_logged(server, caplog):
    from vllm_omni.diffusion.request import DUMMY_DIFFUSION_REQUEST_ID, OmniDiffusionRequest
    from vllm_omni.inputs.data import OmniDiffusionSamplingParams

    sampling = OmniDiffusionSamplingParams(height=SIZE, width=SIZE, guidance_scale=0.0, num_inference_steps=2)
    request = OmniDiffusionRequest(PROMPT, sampling, DUMMY_DIFFUSION_REQUEST_ID)
    assert len(run_request(server.adapter, request)) == 1
    assert not get_logged_runs(caplog)


def test_a_native_pipeline_is_rejected_before_it_loads(server, model_path):
    with pytest.raises(s2fast.UnsupportedError, match="Pass --diffusion-load-format diffusers"):
        load_adapter(model_path, "default")
