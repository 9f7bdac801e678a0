"""Generates and times the missing cells of a grid."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from itertools import groupby
from typing import Any

from tqdm import tqdm

import s2fast
from s2fast.bench.timing import time_call
from s2fast.cli.commands.compare.grid import CFG_AXES, Cell, Grid, Setting
from s2fast.cli.console import print_warning
from s2fast.cli.job import Job
from s2fast.cli.media import Media
from s2fast.pipelines.arguments import get_stock_class
from s2fast.pipelines.components import Pipeline

CALL_OPTION_NAMES = ("s2_scale", "step_budget")  # the axes that a call can override without recompiling


def generate_missing_cells(job: Job, grid: Grid, save_cell: Callable[[Cell, Media], None]) -> None:
    """Generate the incomplete cells row by row, so that drift in the machine's speed affects all settings equally."""
    tasks = [
        (row, setting) for setting in grid.settings for row, cell in enumerate(setting.cells) if not cell.is_complete
    ]
    if not tasks:
        return
    pipe = job.load_pipeline()
    # Settings are grouped by their compile options, because recompiling discards the CUDA graphs. The stock pipeline
    # runs with the first group.
    compile_options = {setting: _get_compile_options(setting) for setting in grid.settings if setting.options}
    group_options = list(compile_options.values())
    group_indices = {setting: group_options.index(options) for setting, options in compile_options.items()}
    tasks.sort(key=lambda task: (group_indices.get(task[1], 0), task[0]))
    first_results: dict[Setting, bytes] = {}  # the digest of each setting's first row
    with tqdm(total=len(tasks), unit="result", disable=None) as progress_bar:
        for _, group in groupby(tasks, key=lambda task: group_indices.get(task[1], 0)):
            group_tasks = list(group)
            _compile_and_warm_up(job, pipe, list(dict.fromkeys(setting for _, setting in group_tasks)))
            for row, setting in group_tasks:
                media = _generate_cell(job, pipe, grid, setting, row)
                if row == 0:
                    first_results[setting] = hashlib.sha256(media.frames.tobytes()).digest()
                    _warn_about_duplicate(setting, first_results)
                save_cell(setting.cells[row], media)
                progress_bar.update()


def _warn_about_duplicate(setting: Setting, digests: Mapping[Setting, bytes]) -> None:
    """Warn if `setting` has the result of one that differs only in a pipeline argument or in the drop ratio."""
    duplicates = [other for other, digest in digests.items() if other is not setting and digest == digests[setting]]
    if (options := setting.options) is None:
        cause = "this model ignores the difference"
        duplicates = [other for other in duplicates if other.options is None]
    else:
        cause = "they drop the same blocks"
        duplicates = [
            other
            for other in duplicates
            if other.cfg is setting.cfg
            and other.options
            and other.options.with_overrides(drop_ratio=options.drop_ratio) == options
        ]
    if duplicates:
        print_warning(f"“{duplicates[0].label}” and “{setting.label}” give the same result: {cause}.")


def _generate_cell(job: Job, pipe: Pipeline, grid: Grid, setting: Setting, row: int) -> Media:
    """Return the result of `setting.cells[row]`, and set its `seconds` and `run`."""
    cell, call_options = setting.cells[row], _get_call_options(setting)
    # With `--s2-seed random`, a row reuses its first seed, so that its results differ only by their settings.
    row_seeds = [run["s2_seed"] for other in grid.settings if (run := other.cells[row].run)]
    if row_seeds and setting.options and setting.options.s2_seed == "random":
        call_options["s2_seed"] = row_seeds[0]
    with _activate_setting(pipe, setting):
        media, cell.seconds = time_call(partial(job.generate_media, pipe, cell.record, **call_options))
    last_run = s2fast.last_run(pipe) if setting.options else None
    cell.run = asdict(last_run) if last_run else None
    return media


def _compile_and_warm_up(job: Job, pipe: Pipeline, settings: list[Setting]) -> None:
    """Compile `pipe`, and warm it up for each λ, with and without a correction, so that no first call is timed."""
    s2_settings = [setting for setting in settings if setting.options]
    if s2_settings:
        s2fast.compile(pipe, **_get_compile_options(s2_settings[0]), description=job.description)
    warmup_settings = {
        (*map(setting.axis_values.get, CFG_AXES), bool(setting.options.max_s2_scale)): setting
        for setting in s2_settings
        if setting.options
    }
    for setting in warmup_settings.values():
        with job.translate_pipeline_errors():
            s2fast.warmup(pipe, **job.build_call_arguments(pipe, setting.cells[0].record), **_get_call_options(setting))


@contextmanager
def _activate_setting(pipe: Pipeline, setting: Setting) -> Iterator[None]:
    """Give `pipe` its stock class if `setting` has no options, and prefix errors with the label of `setting`.

    A second pipeline would conflict with the offloading hooks, and `s2fast.restore` would discard the CUDA graphs.
    """
    original_class = type(pipe)
    pipe.__class__ = original_class if setting.options else get_stock_class(pipe)
    try:
        yield
    except s2fast.S2FastError as error:
        raise type(error)(f"With “{setting.label}”: {error}") from error
    finally:
        pipe.__class__ = original_class


def _get_call_options(setting: Setting) -> dict[str, Any]:
    return {name: getattr(setting.options, name) for name in CALL_OPTION_NAMES} if setting.options else {}


def _get_compile_options(setting: Setting) -> dict[str, Any]:
    assert setting.options is not None
    return {name: value for name, value in asdict(setting.options).items() if name not in CALL_OPTION_NAMES}
