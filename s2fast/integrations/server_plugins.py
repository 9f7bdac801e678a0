"""What the plugins for vllm-omni and SGLang share: their configuration, and the checks of an HTTP request."""

import json
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, Depends, HTTPException, Request
from fastapi.routing import APIRoute

from s2fast.errors import OptionError, UnsupportedError
from s2fast.integrations.serving_requests import RequestError, ServerConfig
from s2fast.options import DEFAULTS
from s2fast.pipelines.subclass import PER_CALL_OPTIONS
from s2fast.utils.private_apis import get_missing_api_reason

# The fields of a request body in which either server takes further fields.
CONTAINER_NAMES = ("diffusers_kwargs", "extra_args", "extra_params", "extra_body", "extra_json")
MAX_CONTAINER_DEPTH = 2  # as in extra_body.extra_args
FORM_CONTENT_TYPES = ("multipart/form-data", "application/x-www-form-urlencoded")


def load_plugin_config(server_name: str, settings_path: str | None) -> ServerConfig:
    """Return the validated configuration. `server_name` is a key of `PRIVATE_APIS`."""
    config = ServerConfig.from_file(settings_path)
    if config.options.parallel:
        raise OptionError(
            f"parallel={config.options.parallel!r} needs the same call on every rank, but {server_name} assigns "
            "requests to its ranks. Remove parallel from the settings file."
        )
    if reason := get_missing_api_reason(server_name):
        raise UnsupportedError(f"s2fast cannot run in {server_name}: {reason}. Install a release in docs/servers.md.")
    return config


def get_warmup_options(config: ServerConfig, request_options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the per-call options of a server's warm-up request, which has too few steps for a list of values."""
    s2_scale = config.options.with_overrides(**request_options).max_s2_scale
    return {**request_options, "s2_scale": s2_scale, "step_budget": 1}


def add_request_validation(router: APIRouter, config: ServerConfig, containers: Mapping[str, tuple[str, ...]]) -> None:
    """Make routes answer 400 to an S² field that is invalid, or that the server would drop.

    Args:
        router: A router that is not yet included in the application.
        containers: For the path of each route, the dotted names of the objects whose fields reach the plugin.
    """
    for route in router.routes:
        if isinstance(route, APIRoute) and route.methods == {"POST"} and route.path in containers:
            route.dependencies.append(Depends(_create_validator(config, route.path, containers[route.path])))


def _create_validator(
    config: ServerConfig, route_path: str, valid_containers: tuple[str, ...]
) -> Callable[[Request], Awaitable[None]]:
    if valid_containers:
        remedy = f"Move it to {valid_containers[0]}."
    else:
        remedy = "This route passes no S² fields, so set it in the settings file."

    async def validate_request(request: Request) -> None:
        try:
            for container_path, fields in _find_containers(await _read_body(request)):
                if ".".join(container_path) in valid_containers:
                    parse_request_options(config, fields)
                elif names := [name for name in PER_CALL_OPTIONS if fields.get(name) is not None]:
                    raise RequestError(f"{route_path} would ignore {'.'.join((*container_path, names[0]))}. {remedy}")
        except RequestError as error:
            raise HTTPException(HTTPStatus.BAD_REQUEST, str(error)) from None

    return validate_request


def parse_request_options(config: ServerConfig, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the per-call options in `fields`. Raise `RequestError` also for an S² field that no call takes."""
    for name in fields:
        if name not in PER_CALL_OPTIONS and (name in DEFAULTS or name.startswith("s2_")):
            raise RequestError(
                f"A request can set {', '.join(PER_CALL_OPTIONS)}, but not {name}. Set other options in the settings "
                "file."
            )
    return config.parse_request(fields)


async def _read_body(request: Request) -> object:
    """Return the form or the JSON value, which `request` caches for the route. The route reports an invalid body."""
    if request.headers.get("content-type", "").lower().startswith(FORM_CONTENT_TYPES):
        return await request.form()
    with suppress(ValueError, RecursionError):
        return await request.json()
    return None


def _find_containers(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Mapping[str, Any]]]:
    """Yield the path and the fields of `value` and of each container in it. In a form, a container is JSON text."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, Mapping):
        yield path, value
        for name in CONTAINER_NAMES if len(path) < MAX_CONTAINER_DEPTH else ():
            yield from _find_containers(value.get(name), (*path, name))
