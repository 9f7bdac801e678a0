"""Runs `diffusers serve` with a compiled pipeline."""

from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from s2fast.errors import UnsupportedError
from s2fast.integrations.serving_requests import ServerConfig
from s2fast.utils.private_apis import get_missing_api_reason


def serve(arguments: Sequence[str], warmup: Iterable[Mapping[str, Any]] = (), **options: Any) -> None:
    """Run `diffusers serve` until it stops. A request may set the options that a pipeline call takes.

    Args:
        arguments: The command-line arguments of `diffusers serve`.
        warmup: The arguments of a pipeline call for each size to warm up before the server listens.
        options: Those of `s2fast.compile`, but `s2_seed` defaults to "generator". With the items of
            `s2fast.load_settings`, the file's step count and CFG scale are the defaults of each request and warm-up.
    """
    config = ServerConfig(**options)  # raises for an invalid option before the model is loaded
    require_server()
    from s2fast.integrations.serving_adapter import ServerAdapter

    ServerAdapter(config, config.default_arguments, list(warmup)).run_server(arguments)


def require_server() -> None:
    """Raise `UnsupportedError` unless `serving_adapter` can be imported."""
    if not all(map(find_spec, ("diffusers.commands.serve", "fastapi", "uvicorn"))):
        raise UnsupportedError(
            "s2fast cannot serve without diffusers 0.44 or later, FastAPI and uvicorn: pip install 's2fast[serve]'"
        )
    if reason := get_missing_api_reason("serve"):
        raise UnsupportedError(f"s2fast cannot serve: {reason}. Upgrade s2fast, or downgrade diffusers.")
