"""The plugin for vllm-omni: patches of its diffusers adapter."""

import inspect
import sys
import warnings
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from vllm_omni.diffusion.data import DiffusionOutput
from vllm_omni.diffusion.model_loader.diffusers_loader import DiffusersPipelineLoader
from vllm_omni.diffusion.models.diffusers_adapter import DiffusersAdapterPipeline
from vllm_omni.diffusion.worker.request_batch import DiffusionRequestBatch
from vllm_omni.errors import OmniClientError

from s2fast.api import last_run
from s2fast.errors import OptionError, S2FastWarning, UnsupportedError
from s2fast.integrations.server_plugins import (
    add_request_validation,
    get_warmup_options,
    load_plugin_config,
    parse_request_options,
)
from s2fast.integrations.serving_requests import ServerConfig, enable_request_log, log_run
from s2fast.pipelines.subclass import PER_CALL_OPTIONS

API_SERVER_MODULE = "vllm_omni.entrypoints.openai.api_server"
REQUEST_CONTAINERS = {
    "/v1/images/generations": ("extra_params",),
    "/v1/images/edits": (),
    "/v1/videos": ("extra_params",),
    "/v1/videos/sync": ("extra_params",),
    "/v1/chat/completions": ("extra_args", "extra_params", "extra_body.extra_args", "extra_body.extra_params"),
}


def install_plugin(settings_path: str | None) -> None:
    """Patch the loader of every diffusion pipeline, and in the HTTP server's process also its routes."""
    config = load_plugin_config("vllm-omni", settings_path)
    stock_load = DiffusersPipelineLoader.load_model

    @wraps(stock_load)
    def load_model(*args: Any, **kwargs: Any) -> DiffusersAdapterPipeline:
        load_format = inspect.signature(stock_load).bind(*args, **kwargs).arguments.get("load_format") or "default"
        if load_format != "diffusers":
            raise UnsupportedError(
                f"S2FAST_SETTINGS is set, but s2fast cannot run with diffusion_load_format={load_format!r}. Pass "
                "--diffusion-load-format diffusers, or unset S2FAST_SETTINGS."
            )
        _patch_adapter(adapter := stock_load(*args, **kwargs), config)
        return adapter

    DiffusersPipelineLoader.load_model = load_model
    if api_server := sys.modules.get(API_SERVER_MODULE):  # it includes `router` after the engine has started
        add_request_validation(api_server.router, config, REQUEST_CONTAINERS)


def _patch_adapter(adapter: DiffusersAdapterPipeline, config: ServerConfig) -> None:
    """Compile the adapter's pipeline, which already has its device, offloading and attention backend."""
    config.parse_request(adapter.od_config.diffusers_call_kwargs)
    config.compile_pipeline(adapter._pipeline)
    enable_request_log()
    adapter._accept_call_kwargs |= PER_CALL_OPTIONS.keys()
    adapter._build_call_kwargs = partial(_build_call_arguments, adapter._build_call_kwargs, adapter, config)
    adapter.forward = partial(_run_request, adapter.forward, adapter)


def _build_call_arguments(
    stock_build: Callable[[DiffusionRequestBatch], dict[str, Any]],
    adapter: DiffusersAdapterPipeline,
    config: ServerConfig,
    req: DiffusionRequestBatch,
) -> dict[str, Any]:
    """A request's value has priority over `--diffusers-call-kwargs`, and that over the settings file."""
    arguments, sampling = stock_build(req), req.sampling_params
    arguments |= parse_request_options(config, sampling.extra_args or {})
    if req.is_dummy_run():
        return arguments | get_warmup_options(config, config.parse_request(arguments))
    for name, value in config.default_arguments.items():
        # vllm-omni replaces an omitted CFG scale with 1, and records that in `<name>_provided`.
        is_provided = getattr(sampling, f"{name}_provided", name in arguments)
        if name in adapter._accept_call_kwargs and not is_provided:
            arguments[name] = adapter.od_config.diffusers_call_kwargs.get(name, value)
    if not sampling.guidance_scale_2_provided and "guidance_scale_2" not in config.default_arguments:
        arguments.pop("guidance_scale_2", None)  # vllm-omni's copy of the request's scale, which may be that 1
    return arguments


def _run_request(
    stock_forward: Callable[[DiffusionRequestBatch], DiffusionOutput],
    adapter: DiffusersAdapterPipeline,
    req: DiffusionRequestBatch,
) -> DiffusionOutput:
    if req.is_dummy_run():
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".* was made for \d+ steps", S2FastWarning)
            return stock_forward(req)
    try:
        output = stock_forward(req)
    except OptionError as error:
        raise OmniClientError(str(error)) from error
    if run := last_run(adapter._pipeline):
        log_run(run, req.request_id)
    return output
