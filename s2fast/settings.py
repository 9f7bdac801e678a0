"""The settings file: `compile`'s options as JSON, with the model and the call arguments for which they were chosen."""

import json
import re
import sys
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from s2fast.description import Description
from s2fast.errors import OptionError, S2FastWarning
from s2fast.options import DEFAULTS, Options, Placement, convert_to_python
from s2fast.utils.atomic_io import encode_json, read_json, write_atomically

type CallArgument = int | float | str

FORMAT_VERSION = 1
FILE_TYPE = "s2fast settings"  # distinguishes the file from the other JSON files that have "format"
SETTINGS_FILE_NAME = "settings.json"  # in the output directory of a command
STEP_COUNT_ARGUMENT = "num_inference_steps"
CFG_SCALE_ARGUMENTS = ("guidance_scale", "guidance_scale_2", "true_cfg_scale")
DESCRIPTION_FIELDS = ("transformers", "blocks", "branches")  # `passthrough` is code, which a file never holds

# For each key of a section, its validator and the description of a valid value.
type Schema = Mapping[str, tuple[Callable[[Any], bool], str]]
_STRING = (lambda value: isinstance(value, str), "a string")
_POSITIVE_INTEGER = (lambda value: type(value) is int and value > 0, "an integer, 1 or more")
_FINITE_NUMBER = (lambda value: type(value) in (int, float) and abs(value) <= sys.float_info.max, "a finite number")
MODEL_SCHEMA: Schema = {"name": _STRING, "class_name": _STRING, "block_count": _POSITIVE_INTEGER}
ARGUMENT_SCHEMA: Schema = {
    STEP_COUNT_ARGUMENT: _POSITIVE_INTEGER,
    **dict.fromkeys(CFG_SCALE_ARGUMENTS, _FINITE_NUMBER),
    "negative_prompt": _STRING,  # `true_cfg_scale` has no effect without it
}


@dataclass(frozen=True)
class ModelInfo:
    """Identifies a model. A field that is None is unknown, and matches any value.

    Attributes:
        name: The Hub name or the path from which it was loaded.
        class_name: The diffusers class of its first transformer.
        block_count: The number of blocks in that transformer that masks index.
    """

    name: str | None = None
    class_name: str | None = None
    block_count: int | None = None

    def __str__(self) -> str:
        depth = f"{self.block_count} blocks" if self.block_count else None
        structure = ", ".join(filter(None, (self.class_name, depth)))
        return f"{self.name} ({structure})" if self.name and structure else self.name or structure

    def matches_structure(self, other: "ModelInfo") -> bool:
        pairs = (self.class_name, other.class_name), (self.block_count, other.block_count)
        return all(None in pair or pair[0] == pair[1] for pair in pairs)

    def matches_name(self, other: "ModelInfo") -> bool:
        return not self.name or not other.name or _get_base_name(self.name) == _get_base_name(other.name)


@dataclass(frozen=True)
class Settings:
    """The content of a settings file.

    Attributes:
        options: The keyword arguments of `compile` that the file sets, as JSON values.
        model: The model for which they were chosen.
        arguments: The call arguments in `ARGUMENT_SCHEMA` for which they were chosen. Commands and servers use them as
            defaults.
        description: The `description` of `compile`.
        path: The file's name in messages.
    """

    options: Mapping[str, Any]
    model: ModelInfo = ModelInfo()
    arguments: Mapping[str, CallArgument] = field(default_factory=dict)
    description: Description | None = None
    path: str = field(default="The settings file", compare=False)

    def get_compile_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments of `compile`. With `settings`, it validates the model and each call."""
        description = {"description": self.description} if self.description else {}
        return {**self.options, **description, "settings": self}

    def validate_model(self, model: ModelInfo, options: Options) -> None:
        """Warn if `model` is another model. Raise if it has another structure, and `options` depend on the file's."""
        if self.model.matches_structure(model) and self.model.matches_name(model):
            return
        mismatch = f"{self.path} was made for {self.model}, but the model is {model}"
        is_model_specific = {
            "protect": bool(options.protect),
            "pool": not isinstance(options.pool, int),
            "step_budget": isinstance(options.step_budget, Placement),
        }
        names = [name for name in is_model_specific if is_model_specific[name] and self._is_from_file(name, options)]
        if names and not self.model.matches_structure(model):
            raise OptionError(
                f"{mismatch}, to which its {' and '.join(names)} cannot apply. Use a settings file for this model, or "
                f"override {' and '.join(names)}."
            )
        warnings.warn(f"{mismatch}. Its options apply, but may not suit this model.", S2FastWarning, stacklevel=3)

    def validate_step_count(self, step_count: int | None, options: Options) -> None:
        """Warn if a call's `step_count` is not the file's. Raise if `options` have the file's values for each step."""
        expected_count = self.arguments.get(STEP_COUNT_ARGUMENT)
        if None in (step_count, expected_count) or step_count == expected_count:
            return
        mismatch = f"{self.path} was made for {expected_count} steps, but the call has {step_count}"
        is_per_step = {
            "s2_scale": options.step_scale_count > 0,
            "step_budget": not isinstance(options.step_budget, float),
        }
        for name in is_per_step:
            if is_per_step[name] and self._is_from_file(name, options):
                raise OptionError(
                    f"{mismatch}, to which its {name} cannot apply. Use {expected_count} steps, or override {name} "
                    "with one number."
                )
        warnings.warn(f"{mismatch}. Its options apply, but may not suit this step count.", S2FastWarning, stacklevel=2)

    def validate_default_scales(self, defaults: Mapping[str, object]) -> None:
        """Warn if a CFG scale in `defaults`, the arguments that a call leaves to the pipeline, is not the file's."""
        for name in CFG_SCALE_ARGUMENTS:
            if name in defaults and defaults[name] != (value := self.arguments.get(name, defaults[name])):
                warnings.warn(
                    f"{self.path} was made for {name}={value}, but the call uses the pipeline's default, "
                    f"{defaults[name]}. Pass {name} to the call.",
                    S2FastWarning,
                    stacklevel=2,
                )

    @cached_property
    def _parsed_options(self) -> Options:
        return Options(**self.options)

    def _is_from_file(self, name: str, options: Options) -> bool:
        return getattr(options, name) == getattr(self._parsed_options, name)


def create_settings(
    options: Options, model: ModelInfo, arguments: Mapping[str, object], description: Description | None = None
) -> Settings:
    """Return the settings that reproduce `options`. Of `arguments`, only those in `ARGUMENT_SCHEMA` are stored.

    A default, or a value that came from the preset, is omitted, so that the reader of the file can change the preset.
    `s2_scale` and `s2_seed` are always stored, since commands and servers have their own defaults.
    """
    values = {
        name: asdict(value) if isinstance(value, Placement) else value
        for name, value in options.explicit_values.items()
        if name in ("s2_scale", "s2_seed") or value != DEFAULTS[name]
    }
    section = {name: convert_to_python(arguments.get(name)) for name in ARGUMENT_SCHEMA}
    stored_arguments = _parse_section(section, ARGUMENT_SCHEMA, "")
    return Settings(json.loads(json.dumps(values)), model, stored_arguments, description)


def encode_settings(settings: Settings) -> bytes:
    """Return the content of the file."""
    names = {name: value for name in DESCRIPTION_FIELDS if (value := getattr(settings.description, name, None))}
    sections: dict[str, object] = {"model": asdict(settings.model), "arguments": dict(settings.arguments)}
    sections |= {"options": dict(settings.options)} | ({"description": names} if names else {})
    return encode_json({"type": FILE_TYPE, "format": FORMAT_VERSION} | sections)


def write_settings(settings: Settings, path: str | PathLike[str]) -> None:
    """Create or replace the file at `path` atomically."""
    with write_atomically(Path(path), overwrite=True) as staged_path:
        staged_path.write_bytes(encode_settings(settings))


def read_settings(path: str | PathLike[str]) -> Settings:
    """Return the validated content of the file at `path`.

    Raises:
        OptionError: The content is invalid. The message names the file and the key.
        OSError: The file cannot be read.
    """
    try:
        data = read_json(Path(path))
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{path} is not a UTF-8 JSON file: {error}") from None
    try:
        return _parse_settings(data, str(path))
    except OptionError as error:
        raise OptionError(f"{path}: {error}") from None


def _parse_settings(data: object, path: str) -> Settings:
    if not isinstance(data, dict) or data.get("type") != FILE_TYPE:
        raise OptionError(
            f'type is not "{FILE_TYPE}". Use the {SETTINGS_FILE_NAME} of s2fast compare or calibrate, or a file from '
            "s2fast.save_settings."
        )
    if type(version := data.get("format")) is not int or version < 1:
        raise OptionError(f"format must be {FORMAT_VERSION}, not {version!r}.")
    if version > FORMAT_VERSION:
        raise OptionError(f"format is {version}, but this release reads format {FORMAT_VERSION}. Upgrade s2fast.")
    _validate_keys(data, ("type", "format", "model", "arguments", "options", "description"), "the file")
    model = ModelInfo(**_parse_section(data.get("model", {}), MODEL_SCHEMA, "model"))
    arguments = _parse_section(data.get("arguments", {}), ARGUMENT_SCHEMA, "arguments")
    _validate_keys(options := data.get("options", {}), DEFAULTS, "options")
    for name, value in options.items():  # `Options` would read these as empty lists
        if value in ("", {}):
            raise OptionError(f"options.{name} must not be {json.dumps(value)}.")
    Options(**options)
    _validate_keys(names := data.get("description", {}), DESCRIPTION_FIELDS, "description")
    return Settings(options, model, arguments, Description(**names) if names else None, path)


def _parse_section(section: Any, schema: Schema, section_name: str) -> dict[str, Any]:
    """Return the validated items of `section` that are not None."""
    _validate_keys(section, schema, section_name)
    for key, value in section.items():
        is_valid, expected = schema[key]
        if value is not None and not is_valid(value):
            raise OptionError(f"{section_name}.{key} must be {expected}, not {value!r}.".removeprefix("."))
    return {key: value for key, value in section.items() if value is not None}


def _validate_keys(section: object, valid_keys: Collection[str], section_name: str) -> None:
    if not isinstance(section, dict):
        raise OptionError(f"{section_name} must be a JSON object, not {section!r}.")
    for key in section:
        if key not in valid_keys:
            raise OptionError(f"{section_name} has the unknown key {key!r}. The keys are {', '.join(valid_keys)}.")


def _get_base_name(model_name: str) -> str:
    """Return the same string for a Hub name, its directory in the Hub cache, and a local copy of the same name."""
    path = model_name.replace("\\", "/").rstrip("/")
    cache_match = re.search(r"models--(?:[^/]*--)?([^/]+)/snapshots/[^/]+$", path)
    return (cache_match[1] if cache_match else path.rpartition("/")[2]).removesuffix(".safetensors").casefold()
