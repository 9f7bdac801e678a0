"""What every server does with a request: its defaults, the validation of its S² fields, and the log of its run."""

import json
import logging
from collections.abc import Mapping
from os import PathLike
from typing import Any, Self

from s2fast.api import compile as compile_pipeline
from s2fast.errors import OptionError
from s2fast.options import Options
from s2fast.pipelines.subclass import PER_CALL_OPTIONS
from s2fast.run import Run
from s2fast.settings import CallArgument, Settings, read_settings

DEFAULT_S2_SEED = "generator"  # with one integer, every image would have the bias of one mask order
MAX_S2_SCALE = 100.0  # far above real use; a value that overflows would give a black image and no error
REQUEST_LOGGER = logging.getLogger("s2fast.requests")


class RequestError(OptionError):
    """A request's field is invalid, which is HTTP status 400. `field_name` is None for a combination of fields."""

    field_name: str | None = None


class ServerConfig:
    """A server's options. The constructor validates them, so that it can run before the model is loaded.

    Args:
        compile_arguments: The keyword arguments of `s2fast.compile`. `s2_seed` defaults to "generator".

    Attributes:
        default_arguments: The step count, CFG scales and negative prompt of the settings file, by pipeline parameter.
            The server must use each where a request does not set it.
    """

    def __init__(self, **compile_arguments: Any) -> None:
        self._compile_arguments: dict[str, Any] = {"s2_seed": DEFAULT_S2_SEED} | compile_arguments
        options = dict(self._compile_arguments)
        options.pop("description", None)
        settings = options.pop("settings", None)
        if not isinstance(settings, Settings | None):
            raise OptionError(f"settings must not be {settings!r}. Pass the items of s2fast.load_settings(path).")
        self.options = Options(**options)
        self.default_arguments: Mapping[str, CallArgument] = settings.arguments if settings else {}

    @classmethod
    def from_file(cls, path: str | PathLike[str] | None, **overrides: Any) -> Self:
        """Return the configuration in the settings file at `path`, if there is one, with `overrides`."""
        return cls(**({} if path is None else read_settings(path).get_compile_arguments()) | overrides)

    def compile_pipeline[P](self, pipe: P) -> P:
        return compile_pipeline(pipe, **self._compile_arguments)

    def parse_request(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Return the items of `fields` that are per-call options and not None, as arguments of the compiled pipeline.

        Only the pipeline call can compare them with the model and the schedule. An `OptionError` from that call is the
        request's fault too.

        Raises:
            RequestError: A value is invalid.
        """
        values = {name: fields[name] for name in PER_CALL_OPTIONS if fields.get(name) is not None}
        for name, overrides in (*((name, {name: value}) for name, value in values.items()), (None, values)):
            try:
                options = self.options.with_overrides(**overrides)
                if name == "s2_scale" and options.max_s2_scale > MAX_S2_SCALE:
                    raise OptionError(f"s2_scale must be at most {MAX_S2_SCALE:g} in a request, not {values[name]!r}.")
            except OptionError as cause:
                error = RequestError(str(cause))
                error.field_name = name
                raise error from None
        return values


def log_run(run: Run, request_id: str | None = None) -> None:
    """Log `run` as one line of JSON, at INFO level. `s2_seed` determines the masks, so they are omitted."""
    record = {name: value for name, value in run.to_dict().items() if name != "masks"}
    REQUEST_LOGGER.info("%s", json.dumps({"request_id": request_id} | record))


def enable_request_log() -> None:
    """Make `log_run` write to stderr, unless the application has set a level or a handler for it."""
    if not REQUEST_LOGGER.level and not logging.getLogger("s2fast").level:
        REQUEST_LOGGER.setLevel(logging.INFO)
    if not REQUEST_LOGGER.hasHandlers():
        REQUEST_LOGGER.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter("%(asctime)s %(name)s %(message)s"))
