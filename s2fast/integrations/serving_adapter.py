"""Adapts `diffusers serve`, which has no hooks, by wrapping the functions that load the model and run a request."""

import argparse
import json
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from inspect import Signature
from typing import Any

from diffusers import ModularPipeline
from diffusers.commands import serve as serve_command
from diffusers.commands.serve import app, backends, manifest
from diffusers.commands.serve.backends import DiffusersBackend
from diffusers.commands.serve.manifest import GMSError, Manifest, ResolvedRequest
from diffusers.commands.serve.scheduler import GenerationJob
from fastapi import FastAPI

from s2fast.api import last_run, warmup
from s2fast.errors import OptionError, S2FastWarning, UnsupportedError
from s2fast.integrations.serving_metrics import MetricsMiddleware, Outcome, ServerMetrics
from s2fast.integrations.serving_requests import RequestError, ServerConfig, enable_request_log, log_run
from s2fast.pipelines.arguments import add_keyword_parameters
from s2fast.pipelines.components import Pipeline, require_transformer
from s2fast.pipelines.subclass import PER_CALL_OPTIONS
from s2fast.settings import STEP_COUNT_ARGUMENT
from s2fast.utils.patching import patch_attribute

type JsonObject = dict[str, Any]
# The pipeline's class, the signature of its call, its output fields, its commit hash and its workflows.
type ResolvedPipeline = tuple[type, Signature, set[str] | None, str | None, JsonObject | None]
type PublishedManifest = tuple[bytes, JsonObject, str | None]  # the bytes, their content and their source

# The request parameters that must be positive. Pipelines do not validate that: 0 steps return the decoded noise.
COUNT_PARAMETERS = ("steps", "num_outputs", "height", "width", "num_frames")


class ModelLoader:
    """Loads the model as `diffusers serve` does. The command line overrides this, for its other kinds of MODEL."""

    def resolve_pipeline(
        self, original: Callable[..., ResolvedPipeline], flags: argparse.Namespace
    ) -> ResolvedPipeline:
        return original(flags)

    def load_manifest(
        self, original: Callable[..., PublishedManifest | None], model: str, path: str | None, **hub_arguments: str
    ) -> PublishedManifest | None:
        return original(model, path, **hub_arguments)

    def load_pipeline(self, original: Callable[..., Pipeline], flags: argparse.Namespace) -> Pipeline:
        return original(flags)

    def convert_arguments(self, pipe: Pipeline, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments of the pipeline call for those of a request."""
        return dict(arguments)


class ServerAdapter:
    """One run of the server. Each wrapper takes the function that it replaces as `original`.

    Args:
        default_arguments: The pipeline arguments for the requests and warm-up calls that do not set them.
        warmup_calls: The arguments of the calls to warm up before the server listens.
    """

    def __init__(
        self,
        config: ServerConfig,
        default_arguments: Mapping[str, object],
        warmup_calls: Sequence[Mapping[str, Any]],
        loader: ModelLoader | None = None,
    ) -> None:
        self._config, self._default_arguments, self._warmup_calls = config, default_arguments, warmup_calls
        self._loader, self._metrics = loader or ModelLoader(), ServerMetrics()

    def run_server(self, arguments: Sequence[str]) -> None:
        """Run `diffusers serve` with the command-line `arguments`, until it stops."""
        parser = argparse.ArgumentParser(prog="diffusers")
        serve_command.ServeCommand.register_subcommand(parser.add_subparsers())
        flags = parser.parse_args(["serve", *arguments])
        if flags.remote:
            raise UnsupportedError(
                "arguments has --remote, which starts a paid Hugging Face Job that runs without s2fast. "
                "Omit the flag, and call s2fast.serve on the machine that has the GPU."
            )
        wrappers: list[tuple[object, str, Callable[..., object]]] = [
            (serve_command, "_resolve_pipeline", self._resolve_pipeline),
            (manifest, "load_manifest", self._loader.load_manifest),
            (manifest, "Manifest", self._create_manifest),
            (backends, "_load_pipeline", self._load_pipeline),
            (backends, "DiffusersBackend", self._create_backend),
            (app, "create_app", self._create_app),
        ]
        enable_request_log()
        with ExitStack() as patches:
            for module, name, wrapper in wrappers:
                patches.enter_context(patch_attribute([module], name, partial(_bind_original, wrapper)))
            serve_command.ServeCommand(flags).run()

    def _resolve_pipeline(
        self, original: Callable[..., ResolvedPipeline], flags: argparse.Namespace
    ) -> ResolvedPipeline:
        """Add the per-call options to the signature, from which the server derives a request's parameters."""
        cls, signature, output_fields, commit_hash, workflows = self._loader.resolve_pipeline(original, flags)
        if not issubclass(cls, ModularPipeline):
            require_transformer(cls)
        defaults = self._default_arguments
        for name in defaults.keys() - signature.parameters.keys():
            message = f"{cls.__name__} does not take {name}, so requests do not get {name}={defaults[name]!r}."
            warnings.warn(message, S2FastWarning, stacklevel=1)
        self._default_arguments = {name: value for name, value in defaults.items() if name in signature.parameters}
        return cls, add_keyword_parameters(signature, PER_CALL_OPTIONS), output_fields, commit_hash, workflows

    def _create_manifest(
        self, original: type[Manifest], raw: bytes, data: JsonObject, *args: object, **kwargs: object
    ) -> Manifest:
        if _set_parameter_defaults(data, self._default_arguments):  # it is no longer the published document
            raw, kwargs = json.dumps(data).encode(), kwargs | {"source": None}
        instance = original(raw, data, *args, **kwargs)
        instance.resolve = partial(self._resolve_request, instance.resolve)
        return instance

    def _load_pipeline(self, original: Callable[..., Pipeline], flags: argparse.Namespace) -> Pipeline:
        pipe = self._config.compile_pipeline(self._loader.load_pipeline(original, flags))
        for arguments in self._warmup_calls:
            warmup(pipe, **self._loader.convert_arguments(pipe, {**self._default_arguments, **arguments}))
        return pipe

    def _create_backend(self, original: type[DiffusersBackend], *args: object) -> DiffusersBackend:
        backend = original(*args)
        backend.generate = partial(self._generate_outputs, backend.generate, backend.pipeline)
        return backend

    def _create_app(self, original: Callable[..., FastAPI], *args: object, **kwargs: object) -> FastAPI:
        application = original(*args, **kwargs)
        application.add_middleware(MetricsMiddleware, metrics=self._metrics)
        return application

    def _resolve_request(self, original: Callable[[JsonObject], ResolvedRequest], body: JsonObject) -> ResolvedRequest:
        """Return the validated request. This runs before it is queued, so a client that does not wait gets the 400."""
        try:
            request = original(body)
            _validate_counts(body.get("parameters", {}))
            self._config.parse_request(request.kwargs)
        except GMSError:
            self._metrics.count_request("invalid")
            raise
        except RequestError as error:
            self._metrics.count_request("invalid")
            pointer = "/".join(filter(None, ("/parameters", error.field_name)))
            raise GMSError("invalid_request", str(error), pointer) from None
        request.kwargs = {**self._default_arguments, **request.kwargs}  # for those that the manifest does not declare
        return request

    def _generate_outputs(
        self, original: Callable[[GenerationJob], JsonObject], pipe: Pipeline, job: GenerationJob
    ) -> JsonObject:
        self._metrics.record_queue_time((datetime.now(UTC) - job.created_at).total_seconds())
        outcome: Outcome = "failed"
        request_arguments = job.request.kwargs
        try:
            job.request.kwargs = self._loader.convert_arguments(pipe, request_arguments)
            outputs = original(job)
            outcome = "canceled" if job.canceled else "failed" if job.cancel_requested else "completed"
        except ValueError as error:
            if not _is_argument_error(error):
                raise
            outcome = "invalid"
            raise GMSError("invalid_request", str(error), "/parameters") from None
        except GMSError as error:
            outcome = "invalid" if error.code == "invalid_request" else "failed"
            raise
        finally:
            job.request.kwargs = request_arguments  # the server stores the job for an hour, so it must hold no tensor
            self._metrics.count_request(outcome)
        if run := last_run(pipe):  # None if a modular pipeline was canceled
            log_run(run, job.id)
            self._metrics.record_run(run, is_complete=outcome == "completed")
        return outputs


def _bind_original[T](wrapper: Callable[..., T], module: object, original: object) -> Callable[..., T]:
    return partial(wrapper, original)


def _validate_counts(parameters: JsonObject) -> None:
    for name in COUNT_PARAMETERS:
        if isinstance(value := parameters.get(name), int | float) and value < 1:
            raise GMSError("invalid_request", f"{name} must be at least 1, not {value!r}.", f"/parameters/{name}")


def _is_argument_error(error: ValueError) -> bool:
    """Return whether s2fast or the pipeline's `check_inputs` has rejected an argument of the call."""
    function_names = (frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error, OptionError) or "check_inputs" in function_names


def _set_parameter_defaults(manifest_data: JsonObject, default_arguments: Mapping[str, object]) -> bool:
    """Replace the default of each parameter that sets one of `default_arguments`. Return whether there was one."""
    has_changed = False
    for task in manifest_data["tasks"].values():
        argument_names = {"steps": STEP_COUNT_ARGUMENT} | task.get(manifest.EXTENSION_KEY, {}).get("parameters", {})
        for name, schema in task.get("parameters", {}).items():
            if (argument_name := argument_names.get(name, name)) in default_arguments:
                schema["default"], has_changed = default_arguments[argument_name], True
    return has_changed
