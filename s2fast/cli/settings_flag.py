"""`--settings FILE`, whose values replace the defaults of the other flags."""

import argparse
from collections.abc import Mapping
from pathlib import Path

from s2fast.cli.flags import PIPELINE_FLAGS
from s2fast.cli.loading.pipeline_spec import PipelineSpec
from s2fast.cli.parsing import StoredBudget
from s2fast.errors import OptionError
from s2fast.settings import read_settings


def add_settings_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--settings",
        dest="settings_path",
        type=Path,
        metavar="FILE",
        help="a settings file from compare, calibrate or s2fast.save_settings; other flags override its values",
    )


def apply_settings_options(flags: argparse.Namespace) -> None:
    """Set `flags.settings` to the content of the file, and each omitted option flag to the file's value."""
    if (path := vars(flags).get("settings_path")) is None:
        return
    flags.settings = read_settings(path)
    values = dict(flags.settings.options)
    if isinstance(values.get("step_budget"), dict):
        values["step_budget"] = StoredBudget(values["step_budget"])
        values["step_budget"].reference = str(path)
    _set_omitted_flags(flags, values)


def apply_settings_arguments(flags: argparse.Namespace, spec: PipelineSpec) -> None:
    """Set each omitted flag in `PIPELINE_FLAGS` to the file's value, if the pipeline takes that argument."""
    for name, value in flags.settings.arguments.items() if flags.settings else ():
        if spec.takes_argument(name):
            try:
                _set_omitted_flags(flags, {name: PIPELINE_FLAGS[name].parse_value(str(value))})
            except argparse.ArgumentTypeError as error:
                raise OptionError(f"{flags.settings.path}: arguments.{name} {error}.") from None


def _set_omitted_flags(flags: argparse.Namespace, values: Mapping[str, object]) -> None:
    for name, value in values.items():
        if name in vars(flags) and name not in flags.explicit_names:
            is_multi_value = isinstance(vars(flags)[name], list)  # only such a flag has a list as its default
            setattr(flags, name, [value] if is_multi_value else value)
