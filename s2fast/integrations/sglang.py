"""The plugin for SGLang's diffusion server: hooks on its diffusers backend."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from sglang.multimodal_gen.runtime.entrypoints.openai import image_api, video_api
from sglang.multimodal_gen.runtime.pipelines.diffusers_pipeline import DiffusersExecutionStage, DiffusersPipeline
from sglang.multimodal_gen.runtime.pipelines_core.schedule_batch import Req
from sglang.multimodal_gen.runtime.platforms.plugins import HookRegistry, HookType
from sglang.multimodal_gen.runtime.server_args import Backend, ServerArgs

from s2fast.api import last_run, warmup
from s2fast.errors import UnsupportedError
from s2fast.integrations.server_plugins import (
    add_request_validation,
    get_warmup_options,
    load_plugin_config,
    parse_request_options,
)
from s2fast.integrations.serving_requests import RequestError, ServerConfig, enable_request_log, log_run
from s2fast.settings import CallArgument

RUNTIME = "sglang.multimodal_gen.runtime"
STAGE = f"{RUNTIME}.pipelines.diffusers_pipeline.DiffusersExecutionStage"
REQUEST_CONTAINERS = {
    "/v1/images/generations": ("diffusers_kwargs",),
    "/v1/images/edits": (),
    "/v1/videos": ("diffusers_kwargs",),
}


def install_plugin(settings_path: str | None) -> None:
    """Register the hooks. SGLang would skip one whose target is missing, so `PRIVATE_APIS` lists every target."""
    config = load_plugin_config("SGLang", settings_path)
    hooks = SGLangHooks(config)
    HookRegistry.register(f"{RUNTIME}.pipelines_core.build_pipeline", hooks.build_pipeline, HookType.AROUND)
    HookRegistry.register(f"{STAGE}._build_pipeline_kwargs", hooks.update_call_arguments, HookType.AFTER)
    HookRegistry.register(f"{STAGE}.forward", hooks.log_request, HookType.AFTER)
    HookRegistry.register(
        f"{RUNTIME}.managers.scheduler.Scheduler._try_merge_generation_reqs", hooks.merge_requests, HookType.AROUND
    )
    for router in (image_api.router, video_api.router):
        add_request_validation(router, config, REQUEST_CONTAINERS)


class SGLangHooks:
    """An AROUND hook first receives the original function, and an AFTER hook its result."""

    def __init__(self, config: ServerConfig) -> None:
        self.config = config

    def build_pipeline(
        self, stock_build: Callable[[ServerArgs], DiffusersPipeline], server_args: ServerArgs
    ) -> DiffusersPipeline:
        """Compile the pipeline after SGLang has applied its offloading, attention backend, cache and torch.compile."""
        class_name = server_args.pipeline_class_name or DiffusersPipeline.__name__
        if server_args.backend != Backend.DIFFUSERS or class_name != DiffusersPipeline.__name__:
            raise UnsupportedError(
                "S2FAST_SETTINGS is set, but s2fast cannot run in SGLang's native pipelines. Pass --backend diffusers "
                "without --pipeline-class-name, or unset S2FAST_SETTINGS."
            )
        pipeline = stock_build(server_args)
        self.config.compile_pipeline(pipeline.diffusers_pipe)
        enable_request_log()  # SGLang has added its log handler by now
        return pipeline

    def update_call_arguments(
        self, arguments: dict[str, Any], stage: DiffusersExecutionStage, batch: Req
    ) -> dict[str, Any]:
        fields = _get_diffusers_kwargs(batch)
        options = parse_request_options(self.config, fields)
        defaults = {name: value for name, value in self._resolve_defaults(batch).items() if name not in fields}
        if batch.is_warmup:
            warmup(stage.diffusers_pipe, **stage._filter_pipeline_kwargs(arguments | defaults))
            return arguments | get_warmup_options(self.config, options)
        if seeds := batch.extra.get("dynamic_batch_seeds"):  # SGLang would draw all noise from the first seed
            device = arguments["generator"].device
            arguments["generator"] = [torch.Generator(device).manual_seed(seed) for seed in seeds]
        return arguments | defaults

    def log_request(self, batch: Req, stage: DiffusersExecutionStage, *_: object, **__: object) -> None:
        if not batch.is_warmup and (run := last_run(stage.diffusers_pipe)):
            log_run(run, batch.request_id)

    def merge_requests(
        self, stock_merge: Callable[[object, Sequence[Req]], Req | None], scheduler: object, reqs: Sequence[Req]
    ) -> Req | None:
        """Return None, which runs `reqs` in sequence, if a batch would change their results.

        A batch has one mask order, and takes one generator for each image. SGLang merges only requests whose
        `diffusers_kwargs` are equal, but it does not distinguish an omitted field from its own default for it.
        """
        if len(reqs) > 1:
            try:
                overrides = self.config.parse_request(_get_diffusers_kwargs(reqs[0]))
            except RequestError:  # each request raises it when it runs
                return None
            options, defaults = self.config.options.with_overrides(**overrides), self._resolve_defaults(reqs[0])
            if options.s2_seed == "generator" or options.sample_scales:
                return None
            if any(req.num_outputs_per_prompt > 1 or self._resolve_defaults(req) != defaults for req in reqs):
                return None
        return stock_merge(scheduler, reqs)

    def _resolve_defaults(self, request: Req) -> dict[str, CallArgument]:
        """Return the arguments of the settings file, with the value of `request` for each one that it sets."""
        explicit_names = request.extra.get("explicit_fields", ())
        return {
            name: getattr(request, name) if name in explicit_names else value
            for name, value in self.config.default_arguments.items()
        }


def _get_diffusers_kwargs(request: Req) -> Mapping[str, Any]:
    return request.extra.get("diffusers_kwargs") or {}
