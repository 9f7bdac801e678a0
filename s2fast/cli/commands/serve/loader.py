"""Makes the server load MODEL and its LoRAs as `generate` does, so that both give the same image."""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Any

import torch

from s2fast.cli.job import load_pipeline_on_device
from s2fast.cli.loading.model import ModelSource
from s2fast.integrations.serving_adapter import ModelLoader, PublishedManifest, ResolvedPipeline
from s2fast.pipelines.components import Pipeline


@dataclass(frozen=True)
class CommandModelLoader(ModelLoader):
    model: ModelSource
    command_flags: argparse.Namespace
    device: torch.device

    def resolve_pipeline(
        self, original: Callable[..., ResolvedPipeline], flags: argparse.Namespace
    ) -> ResolvedPipeline:
        if self.model.base is not None:
            return original(argparse.Namespace(**vars(flags) | {"model": self.model.base}))
        call_signature = signature(self.model.pipeline_class.__call__)
        parameters = [x for name, x in call_signature.parameters.items() if self.model.spec.takes_argument(name)]
        return self.model.pipeline_class, call_signature.replace(parameters=parameters), None, None, None

    def load_manifest(
        self, original: Callable[..., PublishedManifest | None], model: str, path: str | None, **hub_arguments: str
    ) -> PublishedManifest | None:
        if path is None and (self.model.base is None or Path(model).is_file()):  # it is not a repository
            return None
        return original(model, path, **hub_arguments)

    def load_pipeline(self, original: Callable[..., Pipeline], flags: argparse.Namespace) -> Pipeline:
        device = torch.device(flags.device_map or self.device)  # --data-parallel sets `device_map` for each copy
        pipe = load_pipeline_on_device(self.model, self.command_flags, device)
        pipe.set_progress_bar_config(disable=True)
        return pipe

    def convert_arguments(self, pipe: Pipeline, arguments: Mapping[str, Any]) -> dict[str, Any]:
        other_arguments = {name: value for name, value in arguments.items() if name != "prompt"}
        if "prompt" not in arguments:
            return other_arguments
        return {**other_arguments, **self.model.spec.get_prompt_arguments(pipe, arguments["prompt"])}
