"""Requests go through SGLang's plugin loader, HTTP routes, request merging and diffusers backend.

A function call replaces the sockets to the scheduler's process, and its worker.
"""

from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from fastapi.testclient import TestClient

import s2fast
from tests.servers.stubs import install_stubs
from tests.servers.support import REQUEST, REQUEST_OPTIONS, SEED, assert_differs, generate_expected, get_logged_runs

STUBBED_PACKAGES = (
    *("addict", "aiohttp", "blake3", "compressed_tensors", "einops", "flashinfer"),
    *("sentencepiece", "setproctitle", "sgl_kernel", "torchvision", "tvm_ffi", "zmq"),
)


@pytest.fixture(scope="module")
def server(model_path, settings_path, tmp_path_factory):
    install_stubs(*STUBBED_PACKAGES)
    from sglang.multimodal_gen.runtime.platforms.plugins import apply_plugin_hooks

    apply_plugin_hooks()

    from sglang.multimodal_gen.runtime.entrypoints.http_server import create_app
    from sglang.multimodal_gen.runtime.managers.gpu_worker import build_pipeline
    from sglang.multimodal_gen.runtime.managers.scheduler import Scheduler
    from sglang.multimodal_gen.runtime.pipelines_core.schedule_batch import OutputBatch
    from sglang.multimodal_gen.runtime.scheduler_client import async_scheduler_client
    from sglang.multimodal_gen.runtime.server_args import ServerArgs, set_global_server_args

    output_directory = str(tmp_path_factory.mktemp("outputs"))
    server_args = ServerArgs.from_kwargs(
        model_path=model_path, backend="diffusers", dit_precision="fp32", output_path=output_directory
    )
    set_global_server_args(server_args)
    pipeline = build_pipeline(server_args)
    scheduler = object.__new__(Scheduler)
    scheduler.server_args = server_args
    state = SimpleNamespace(
        args=server_args,
        client=TestClient(create_app(server_args)),
        build_pipeline=build_pipeline,
        merge_requests=scheduler._try_merge_generation_reqs,
        run_request=lambda request: pipeline.forward(request, server_args).output,
    )

    async def forward_requests(requests, **_):
        state.request = deepcopy(requests[0])
        state.image = state.run_request(requests[0])
        return OutputBatch(output=state.image)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(async_scheduler_client, "forward", forward_requests)
        yield state


def post_request(server, **fields):
    """Return the image that the backend gave to the HTTP route."""
    response = server.client.post("/v1/images/generations", json=REQUEST | fields)
    assert response.status_code == 200, response.text
    return server.image


def test_a_request_without_fields_gets_the_settings_and_is_logged(server, model_path, caplog):
    image = post_request(server)
    assert torch.equal(image, generate_expected(model_path, {}))
    assert_differs(image, generate_expected(model_path))
    [run] = get_logged_runs(caplog)
    assert (run["backend"], run["s2_seed"]) == ("fused", s2fast.derive_s2_seed(SEED))


@pytest.mark.parametrize("options", REQUEST_OPTIONS, ids=str)
def test_a_request_with_an_option_equals_compile_alone(server, model_path, options):
    image = post_request(server, diffusers_kwargs=options)
    assert torch.equal(image, generate_expected(model_path, options))
    assert_differs(image, generate_expected(model_path))
    assert_differs(image, generate_expected(model_path, {}))


def test_a_request_overrides_the_arguments_of_the_settings(server, model_path):
    arguments, options = {"num_inference_steps": 2, "guidance_scale": 5.0}, {"s2_scale": 1.0}
    image = post_request(server, diffusers_kwargs=options, **arguments)
    assert torch.equal(image, generate_expected(model_path, options, **arguments))


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("images/generations", {"json": REQUEST | {"diffusers_kwargs": {"s2_scale": -1}}}, "s2_scale must be"),
        ("images/generations", {"json": REQUEST | {"s2_scale": 1}}, "Move it to diffusers_kwargs"),
        ("images/edits", {"data": {"prompt": "fox", "s2_scale": "1"}}, "passes no S² fields"),
        ("videos", {"data": {"prompt": "fox", "diffusers_kwargs": '{"s2_seed": -1}'}}, "s2_seed must be"),
        ("videos", {"json": {"prompt": "fox", "extra_params": {"s2_seed": 1}}}, "Move it to diffusers_kwargs"),
    ],
)
def test_an_invalid_or_ignored_field_is_status_400(server, route, body, message):
    response = server.client.post(f"/v1/{route}", **body)
    assert response.status_code == 400 and message in response.text, response.text


def test_warmup_requests_run_with_a_list_of_scales_and_are_not_logged(server, caplog):
    from sglang.multimodal_gen.runtime.server_warmup import build_client_warmup_reqs

    [request, *_] = build_client_warmup_reqs(replace(server.args, warmup_resolutions=[REQUEST["size"]]))
    assert request.num_inference_steps < 4 and server.run_request(request).isfinite().all()
    assert not get_logged_runs(caplog)


def create_requests(server, seeds, **fields):
    """Return the scheduler's request and the image for each seed."""
    results = [(post_request(server, seed=seed, **fields), server.request) for seed in seeds]
    return [request for _, request in results], [image for image, _ in results]


def test_a_merged_batch_equals_the_separate_requests(server):
    requests, images = create_requests(server, (1, 2), diffusers_kwargs={"s2_seed": 5})
    torch.testing.assert_close(server.run_request(server.merge_requests(requests)), torch.cat(images))


def test_a_field_that_equals_sglangs_default_is_not_merged_with_an_omitted_one(server):
    [omitted], _ = create_requests(server, [1], diffusers_kwargs={"s2_seed": 5})
    [explicit], _ = create_requests(server, [2], diffusers_kwargs={"s2_seed": 5}, guidance_scale=omitted.guidance_scale)
    assert server.merge_requests([omitted, explicit]) is None


@pytest.mark.parametrize(
    "fields",
    [{}, {"n": 2, "diffusers_kwargs": {"s2_seed": 5}}, {"diffusers_kwargs": {"s2_seed": 5, "s2_scale": [[1]]}}],
)
def test_requests_are_not_merged_if_that_would_change_the_images(server, fields):
    assert server.merge_requests(create_requests(server, (1, 2), **fields)[0]) is None


@pytest.mark.parametrize("change", [{"backend": "auto"}, {"pipeline_class_name": "FluxPipeline"}])
def test_a_native_pipeline_is_rejected_before_it_loads(server, change):
    with pytest.raises(s2fast.UnsupportedError, match="Pass --backend diffusers"):
        server.build_pipeline(SimpleNamespace(**vars(server.args) | change))
