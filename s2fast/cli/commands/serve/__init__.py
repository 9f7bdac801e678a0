"""Serve a model over HTTP with S²-Guidance, through diffusers' server. Each request can set its own ω."""

import argparse
import json
from typing import Any

from s2fast.cli.flags import OPTION_FLAGS, PIPELINE_FLAGS, add_model_flags, add_option_flags, get_option_values
from s2fast.cli.job import add_loading_flags, add_pipeline_flags, resolve_pipeline_arguments, select_job_device
from s2fast.cli.loading.loras import get_adapter_names, validate_loras
from s2fast.cli.loading.model import resolve_model, translate_value_errors
from s2fast.cli.parsing import make_int_parser
from s2fast.cli.settings_flag import add_settings_flag, apply_settings_arguments
from s2fast.errors import OptionError
from s2fast.integrations.serving import require_server
from s2fast.integrations.serving_requests import ServerConfig
from s2fast.settings import STEP_COUNT_ARGUMENT

OPTION_NAMES = [name for name in OPTION_FLAGS if name != "parallel"]
ARGUMENT_NAMES = [name for name in PIPELINE_FLAGS if name != "strength"]
# The flags that are passed to `diffusers serve`, which validates them, with the keyword arguments of `add_argument`.
SERVER_FLAGS: dict[str, dict[str, Any]] = {
    "host": {"metavar": "ADDRESS", "help": "the address to listen on (default: 127.0.0.1)"},
    "port": {"type": make_int_parser(1, 65_535), "metavar": "N", "help": "the port to listen on (default: 8000)"},
    "public-url": {"metavar": "URL", "help": "the base URL of the output links, behind a reverse proxy"},
    "output-dir": {"metavar": "DIR", "help": "the directory that has each result until it expires"},
    "manifest": {"metavar": "FILE", "help": "a gms.json that declares the parameters of a request"},
    "data-parallel": {"metavar": "N", "help": "load a copy of the model on each of the first N GPUs"},
    "max-adapters": {"metavar": "N", "help": "the maximum number of LoRAs in a request"},
    "allowed-media-domains": {"action": "append", "metavar": "HOST", "help": "a host of input URLs; may be repeated"},
    "max-wait": {"metavar": "DURATION", "help": "the maximum time for which a request waits for its result"},
    "generation-timeout": {"metavar": "DURATION", "help": "interrupt a request after this time, such as 10m"},
    "idle-timeout": {"metavar": "DURATION", "help": "exit after this time without a request"},
    "log-level": {"metavar": "LEVEL", "help": "the log level of diffusers and uvicorn, such as warning"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_settings_flag(parser)
    add_loading_flags(parser)
    parser.add_argument("--warmup", metavar="PROMPT", help="warm up with this prompt before listening")
    group = parser.add_argument_group("flags of diffusers serve")
    for name, kwargs in SERVER_FLAGS.items():
        group.add_argument(f"--{name}", dest=name, **kwargs)
    add_pipeline_flags(parser, ARGUMENT_NAMES, title="defaults of a request")
    add_option_flags(parser, OPTION_NAMES, default_s2_seed="generator")
    parser.set_defaults(defers_warnings=False)  # a server logs each message when it occurs


def run_command(flags: argparse.Namespace) -> None:
    file_arguments = flags.settings.get_compile_arguments() if flags.settings else {}
    config = ServerConfig(**file_arguments | get_option_values(flags, OPTION_NAMES))
    if flags.device and vars(flags)["data-parallel"] not in (None, "1"):
        raise OptionError(f"--data-parallel selects the devices, but --device is {flags.device}. Omit the flag.")
    device = select_job_device(flags)
    require_server()
    from s2fast.cli.commands.serve.loader import CommandModelLoader
    from s2fast.integrations.serving_adapter import ServerAdapter

    model = resolve_model(flags.model, flags.base, input_names=None)
    validate_loras(model, flags.loras)
    apply_settings_arguments(flags, model.spec)
    arguments = resolve_pipeline_arguments(flags, model)
    if flags.settings:
        flags.settings.validate_step_count(arguments.get(STEP_COUNT_ARGUMENT), config.options)
    # The pipeline's own defaults are omitted, so that they do not replace those of a gms.json.
    default_arguments = {
        name: value
        for name, value in arguments.items()
        if vars(flags)[name] is not None or name in model.spec.default_arguments
    }
    warmup_calls = [] if flags.warmup is None else [{"prompt": flags.warmup}]
    adapter = ServerAdapter(config, default_arguments, warmup_calls, CommandModelLoader(model, flags, device))
    with translate_value_errors():  # of the warm-up
        adapter.run_server(_format_server_arguments(flags))


def _format_server_arguments(flags: argparse.Namespace) -> list[str]:
    arguments = [f"--model={flags.model}"]
    for name in SERVER_FLAGS:
        values = value if isinstance(value := vars(flags)[name], list) else [value]
        arguments += [f"--{name}={value}" for value in values if value is not None]
    # `CommandModelLoader` loads these. The server needs their names, to keep them active beside a request's LoRAs.
    for name, lora in zip(get_adapter_names(flags.loras), flags.loras, strict=True):
        arguments += ["--lora", json.dumps({"lora_id": lora.source, "adapter_name": name, "lora_scale": lora.weight})]
    return arguments
