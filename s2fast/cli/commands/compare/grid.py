"""The grid of a comparison: a column for each setting, and a row for each prompt and seed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from statistics import fmean, median
from typing import Any, Literal

from s2fast.cli.flags import (
    OPTION_FLAGS,
    PIPELINE_FLAGS,
    build_options,
    format_flag,
    format_option_flags,
    format_value,
    get_flag_name,
)
from s2fast.cli.job import Job
from s2fast.cli.records import Record
from s2fast.errors import OptionError
from s2fast.integrations.serving_requests import DEFAULT_S2_SEED
from s2fast.options import PRESETS, Options, Seed
from s2fast.settings import ARGUMENT_SCHEMA, SETTINGS_FILE_NAME, STEP_COUNT_ARGUMENT

type Role = Literal["cfg", "s2", "exact"]
type Axes = Mapping[str, list[Any]]  # the values of each axis, by name

CFG_AXES, STEPS_AXIS = ("guidance_scale", "true_cfg_scale"), STEP_COUNT_ARGUMENT
ARGUMENT_AXES = (STEPS_AXIS, *CFG_AXES)  # parameters of the pipeline
OPTION_AXES = ("s2_scale", "drop_ratio", "step_budget")  # fields of `Options`
OPTIONAL_AXES = (STEPS_AXIS, "drop_ratio")  # omitted from `Setting.axis_values` unless they have several values
OPTION_NAMES = [name for name in OPTION_FLAGS if name != "parallel"]
EXACT_OVERRIDES: dict[str, Any] = {"preset": "exact", "attention_density": None} | dict.fromkeys(PRESETS["exact"])
MAX_CELL_COUNT = 1_000_000
ENVIRONMENT_KEYS = ("device", "versions")  # the record keys that can differ between the cells of a resumed grid


@dataclass(eq=False)
class Cell:
    """The result of one setting for one prompt and seed.

    Attributes:
        record: The settings that produce it, with the keys of `generate`'s record.
        file_name: Its name in the directory of its setting.
        path: Its current location, or None until it is generated.
        run: `last_run` as a dict, or None for the stock pipeline.
        psnr: The PSNR to the same row of the exact setting, in dB.
    """

    record: Record
    file_name: str
    path: Path | None = None
    seconds: float = 0.0
    run: dict[str, Any] | None = None
    score: float | None = None
    psnr: float | None = None

    @property
    def is_complete(self) -> bool:
        return self.path is not None

    def reuse_result(self, stored: "Cell") -> None:
        """Take the file, measurements and environment of `stored`, which has the same resume settings."""
        self.path, self.seconds, self.run, self.score = stored.path, stored.seconds, stored.run, stored.score
        self.record = self.record | {key: stored.record.get(key) for key in ENVIRONMENT_KEYS}


@dataclass(eq=False)
class Setting:
    """One column of the grid.

    Attributes:
        role: "cfg" for the stock pipeline, "s2" for a requested setting, or "exact" for the reference of an
            approximate setting.
        axis_values: Its value on each axis, by name.
        options: None for the stock pipeline.
        label: Its name on the page and in the summary.
        flags: The flags that reproduce it with `generate`.
        cfg: The stock pipeline's setting with the same λ and step count.
        exact: The same setting without approximations. None if this setting is exact.
    """

    role: Role
    directory_name: str
    axis_values: dict[str, Any]
    options: Options | None
    label: str
    flags: str
    cells: list[Cell] = field(default_factory=list)
    cfg: "Setting | None" = None
    exact: "Setting | None" = None

    @property
    def arguments(self) -> dict[str, Any]:
        """The pipeline arguments, which are the same for all cells."""
        return self.cells[0].record["arguments"]

    @property
    def median_seconds(self) -> float:
        return median(cell.seconds for cell in self.cells)

    @property
    def mean_score(self) -> float:
        return fmean(cell.score or 0 for cell in self.cells)


@dataclass
class Grid:
    """All settings of a comparison. For each λ and step count, the stock pipeline's comes first.

    Attributes:
        base_record: The record keys that are the same for all new cells.
        scorer_name: The model that produced the cells' scores, or None if no cell has one.
        axis_symbols: The symbol of each axis in labels, such as "λ". An axis without an effect is absent.
    """

    base_record: Record
    settings: list[Setting]
    scorer_name: str | None = None
    axis_symbols: Mapping[str, str] = field(default_factory=dict)

    @property
    def cells(self) -> list[Cell]:
        return [cell for setting in self.settings for cell in setting.cells]


def build_grid(job: Job, stored_s2_seed: Seed | None = None) -> Grid:
    """Return the Cartesian product of the axes, plus the stock and exact settings with which it is compared.

    Without `--s2-seed`, the settings have `stored_s2_seed`, or "generator" if that is None.
    """
    flags, axes, settings = job.flags, _get_axes(job), list[Setting]()
    symbols = _get_axis_symbols(job)
    s2_seed = next(seed for seed in (flags.s2_seed, stored_s2_seed, DEFAULT_S2_SEED) if seed is not None)
    omitted_names = {name for name in OPTIONAL_AXES if len(axes.get(name, ())) == 1}

    def get_or_add_setting(role: Role, values: dict[str, Any], options: Options | None) -> Setting:
        arguments = {name: values[name] for name in ARGUMENT_AXES if name in values}
        for setting in settings:
            if setting.options == options and arguments.items() <= setting.arguments.items():
                return setting
        if (len(settings) + 1) * len(job.prompts) * len(flags.seed) > MAX_CELL_COUNT:
            raise OptionError(
                f"The grid exceeds the limit of {MAX_CELL_COUNT:,} results. Reduce the prompts, seeds or settings."
            )
        cells = _make_cells(job, options, arguments)
        values = {name: value for name, value in values.items() if value is not None and name not in omitted_names}
        label = _format_label(role, values, options, symbols)
        directory_name = _format_directory_name(role, values, axes)
        flag_text = _format_flags(job, arguments | values, options, directory_name)
        settings.append(Setting(role, directory_name, values, options, label, flag_text, cells))
        return settings[-1]

    for arguments in _list_combinations({name: axes[name] for name in ARGUMENT_AXES if name in axes}):
        cfg = get_or_add_setting("cfg", arguments, None)
        # All requested settings are added first, so that an exact one keeps the role "s2".
        requested_settings = []
        for values in _list_combinations({name: axes[name] for name in OPTION_AXES}):
            options = build_options(flags, OPTION_NAMES, s2_seed=s2_seed, **values)
            requested_settings.append((values, get_or_add_setting("s2", arguments | values, options)))
        for values, requested in requested_settings:
            assert requested.options is not None
            options = Options(**requested.options.explicit_values | EXACT_OVERRIDES)
            exact = get_or_add_setting("exact", arguments | values | {"step_budget": None}, options)
            requested.cfg = exact.cfg = cfg
            requested.exact = None if exact is requested else exact
    return Grid(job.base_record, settings, axis_symbols=symbols)


def get_axis_flag(name: str) -> str:
    return PIPELINE_FLAGS[name].flag if name in ARGUMENT_AXES else get_flag_name(name)


def _get_axes(job: Job) -> Axes:
    axes = {name: vars(job.flags)[name] for name in OPTION_AXES}
    for name in ARGUMENT_AXES:
        if job.arguments.get(name) is not None:  # the flag's first value, or else the pipeline's default
            axes[name] = [job.arguments[name], *vars(job.flags)[name][1:]]
    if len(axes.get("true_cfg_scale", [])) > 1 and job.lacks_negative_prompt:
        raise OptionError(
            "Without a negative prompt, all values of --true-cfg-scale give the same result. "
            'Pass --negative-prompt " ".'
        )
    per_step_values = [(name, value) for name in OPTION_AXES for value in axes[name] if isinstance(value, list | dict)]
    if per_step_values and len(step_counts := axes.get(STEPS_AXIS, [])) > 1:
        name, value = per_step_values[0]
        raise OptionError(
            f"{format_flag(get_axis_flag(name), value)} applies to one step count, but --steps has {len(step_counts)}. "
            "Pass one value for --steps."
        )
    return axes


def _get_axis_symbols(job: Job) -> dict[str, str]:
    """Return the symbol of each axis that has an effect. It is "λ" only if the pipeline runs CFG.

    FLUX's `guidance_scale` is an input of the model and causes no unconditional pass, so its symbol is "guidance".
    """
    symbols = {"guidance_scale": "guidance", STEPS_AXIS: "steps"}
    if job.arguments.get("true_cfg_scale") is not None:
        symbols |= {} if job.lacks_negative_prompt else {"true_cfg_scale": "λ"}
    elif job.model.spec.parameters.keys() & {"negative_prompt", "negative_prompt_embeds", "class_labels"}:
        symbols["guidance_scale"] = "λ"
    return symbols | {"s2_scale": "ω", "drop_ratio": "drop ratio", "step_budget": "budget"}


def _list_combinations(axes: Axes) -> list[dict[str, Any]]:
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def _make_cells(job: Job, options: Options | None, arguments: Mapping[str, float]) -> list[Cell]:
    cells = []
    for number, prompt in enumerate(job.prompts, 1):
        for seed in job.flags.seed:
            stem = f"{number:04}-seed{seed}" if len(job.flags.seed) > 1 else f"{number:04}"
            cells.append(Cell(job.make_record(options, prompt, seed, **arguments), stem + job.file_suffix))
    return cells


def _format_directory_name(role: Role, axis_values: Mapping[str, Any], axes: Axes) -> str:
    """Return `role`, followed by each axis that has several values, as in "s2_s2-scale-0.5".

    A list or a calibrated budget is too long for a name, so its number on the axis is used, as in "list2".
    """
    segments: list[str] = [role]
    for name, value in axis_values.items():
        if len(axes[name]) > 1:
            prefix = "list" if isinstance(value, list) else "calibrated" if isinstance(value, dict) else None
            text = f"{prefix}{axes[name].index(value) + 1}" if prefix else format_value(value)
            segments.append(f"{get_axis_flag(name).removeprefix('--')}-{text}")
    return "_".join(segments)


def _format_label(
    role: Role, axis_values: Mapping[str, Any], options: Options | None, symbols: Mapping[str, str]
) -> str:
    """Return a label such as "S², λ 7, ω 1". It has "CFG" only if the pipeline runs CFG."""
    if options is None:
        method = "CFG" if any(symbols.get(name) == "λ" for name in axis_values) else "Stock"
    else:
        method = "Exact S²" if role == "exact" else f"S² {options.preset}".removesuffix(" exact")
    details = [
        f"{symbols[name]} {format_value(value)}" if name in symbols else "CFG off"
        for name, value in axis_values.items()
    ]
    return ", ".join([method, *details])


def _format_flags(job: Job, axis_values: Mapping[str, Any], options: Options | None, directory_name: str) -> str:
    if job.flags.settings:  # a settings file can hold values that no flag expresses, such as `pool`
        settings_flag = format_flag("--settings", job.flags.out / directory_name / SETTINGS_FILE_NAME)
        return " ".join([settings_flag, *job.format_explicit_flags(excluded_names=ARGUMENT_SCHEMA)])
    axis_flags = [format_flag(get_axis_flag(name), value) for name, value in axis_values.items()]
    option_flags = ["--s2-scale 0"]
    if options:  # `--s2-seed` is always explicit, since its default depends on the output directory
        option_flags = format_option_flags(options, excluded_names={*axis_values, "s2_seed"})
        option_flags.append(format_flag("--s2-seed", options.s2_seed))
    return " ".join([*axis_flags, *option_flags, *job.format_explicit_flags(excluded_names=ARGUMENT_AXES)])
