"""The JSON record that is stored beside each result, and the comparison of records by which a command resumes."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from s2fast.cli.media import Media, save_frames
from s2fast.options import Options
from s2fast.utils.atomic_io import encode_json, read_json, replace_files_atomically

type Record = dict[str, Any]  # docs/cli.md lists the keys

# What reading a record raises if the file is missing, or was not written by s2fast.
RECORD_READ_ERRORS = (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError)


def get_resume_settings(record: Record) -> dict[str, Any]:
    """Return the settings in `record` that determine its result, as normalized JSON values.

    An option that an earlier release did not record gets its default. `record["options"]` is None for the stock
    pipeline.
    """
    options = record["options"] and asdict(Options(**_read_options(record)))
    settings = {key: record.get(key) for key in ("pipeline", "seed", "dtype", "fps", "prompt")}
    settings["model"] = record.get("model_sha256") or record.get("fingerprint") or record["model"]
    settings["loras"] = [
        [lora["sha256"] or lora["source"], lora["weight"], lora["into"]] for lora in record.get("loras", ())
    ]
    settings["inputs"] = [[file["flag"], file["sha256"]] for file in record.get("inputs", ())]
    settings |= {"description": record["description"]} if "description" in record else {}
    return json.loads(json.dumps(settings | record["arguments"] | (options or {})), parse_float=_parse_number)


def get_resume_key(record: Record) -> str:
    """Return a string that is equal for two records if they describe the same result."""
    return json.dumps(get_resume_settings(record), sort_keys=True)


def backfill_model_hash(stored: Record, current: Record) -> Record:
    """Return a copy of `stored`, with the `model_sha256` of `current` if it lacks that key and has the same model.

    A record from before release 0.8.0 identifies its model by `fingerprint`, and one from before 0.5.0 by its path.
    """
    if "model_sha256" in stored:
        return dict(stored)
    if "fingerprint" in stored:
        is_same_model = stored["fingerprint"] and stored["fingerprint"] == current["fingerprint"]
    else:
        is_same_model = _normalize_path(stored["model"]) == _normalize_path(current["model"])
    return stored | {key: current[key] for key in ("model", "fingerprint", "model_sha256") if is_same_model}


def describe_differences(stored: Record, current: Record) -> str:
    """Return the comma-separated names of the resume settings that differ, or "" if none does."""
    before, after = get_resume_settings(backfill_model_hash(stored, current)), get_resume_settings(current)
    return ", ".join(name for name in before | after if before.get(name) != after.get(name))


def read_record(result_path: Path) -> Record | None:
    """Return the record beside `result_path`, or None if it is missing or invalid."""
    try:
        record = read_json(result_path.with_suffix(".json"))
        get_resume_settings(record)
    except RECORD_READ_ERRORS:
        return None
    return record


def save_result(media: Media, record: Record, path: Path, before_commit: Callable[[], object] = lambda: None) -> None:
    """Atomically write `media` to `path`, and `record` beside it. `before_commit` can raise to abort both writes."""
    with replace_files_atomically(path.parent) as staging_directory:
        staged_path = staging_directory / path.name
        save_frames(media.frames, staged_path, record["fps"], media.audio)
        staged_path.with_suffix(".json").write_bytes(encode_json(record))
        before_commit()


def _read_options(record: Record) -> dict[str, Any]:
    options = record["options"] | {"parallel": None}  # `parallel` does not affect a result
    is_on_gpu = str(record.get("device")).startswith("cuda")
    if "quantization" in options or not is_on_gpu or options.get("preset", "exact") == "exact":
        return options
    # Before release 0.7.0, the presets had neither sparse attention nor the current 8-bit layers on a GPU.
    return options | {"quantization": "none", "attention_density": 1}


def _normalize_path(path: str) -> str:
    """Return the same string for `model`, `./model/`, its absolute path and a symlink to it."""
    return os.path.normcase(os.path.realpath(path))


def _parse_number(text: str) -> float:
    """Parse "1.0" as 1, so that equal numbers serialize identically."""
    return int(value) if (value := float(text)).is_integer() else value
