"""The settings files of a comparison: one for each column, and a copy of the chosen column's."""

import shlex
from pathlib import Path

from s2fast.cli.commands.compare.conclusion import Conclusion
from s2fast.cli.commands.compare.grid import Grid, Setting
from s2fast.cli.flags import format_flag
from s2fast.cli.job import Job
from s2fast.cli.loading.inputs import get_input_paths
from s2fast.settings import ARGUMENT_SCHEMA, SETTINGS_FILE_NAME, encode_settings

BEST_SETTINGS_FILE = "best-settings.json"  # `calibrate` writes SETTINGS_FILE_NAME to the same default directory


def encode_settings_files(job: Job, grid: Grid, conclusion: Conclusion) -> dict[Path, bytes]:
    """Return the content of each file, by its path in the output directory. A stock setting gets `s2_scale=0`."""
    exact_options = next(setting.options for setting in grid.settings if setting.options and not setting.exact)
    contents = {
        setting: encode_settings(
            job.make_settings(setting.options or exact_options.with_overrides(s2_scale=0), **setting.arguments)
        )
        for setting in grid.settings
    }
    files = {_get_settings_path(setting): content for setting, content in contents.items()}
    if conclusion.chosen_setting:
        files[Path(BEST_SETTINGS_FILE)] = contents[conclusion.chosen_setting]
    return files


def format_usage(job: Job, grid: Grid, conclusion: Conclusion) -> str:
    """Return the commands that use the chosen setting's file, or else the first S² setting's as an example."""
    if setting := conclusion.chosen_setting:
        path = job.flags.out / BEST_SETTINGS_FILE
        heading = f"{path} has “{setting.label}”{'' if setting.options else ', with S² disabled'}. To use it:"
    else:
        setting = next(setting for setting in grid.settings if setting.role == "s2")
        path = job.flags.out / _get_settings_path(setting)
        heading = f"No setting was chosen. Each has a {SETTINGS_FILE_NAME}; to use “{setting.label}”:"
    common_arguments = f"{shlex.quote(job.flags.model)} {format_flag('--settings', path)}"
    generate_flags = job.format_explicit_flags(excluded_names=ARGUMENT_SCHEMA)
    request_names = {"strength", "fps", *get_input_paths(job.flags)}  # `serve` has no flags for these
    serve_flags = job.format_explicit_flags(excluded_names={*ARGUMENT_SCHEMA, *request_names})
    lines = [
        " ".join(["s2fast generate", common_arguments, *generate_flags, "--prompt TEXT"]),
        " ".join(["s2fast serve", common_arguments, *serve_flags]),
        f"s2fast.compile(pipe, **s2fast.load_settings({str(path)!r}))",
    ]
    return "\n  ".join([heading, *lines])


def _get_settings_path(setting: Setting) -> Path:
    return Path(setting.directory_name, SETTINGS_FILE_NAME)
