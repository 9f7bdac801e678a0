"""Converts between a grid and the content of `comparison.json`. docs/cli.md lists the keys."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from s2fast.cli.commands.compare.grid import ENVIRONMENT_KEYS, Cell, Grid, Setting
from s2fast.cli.commands.compare.summary import Summary, SummaryRow

SETTING_DIRECTORY_PATTERN = re.compile(r"(cfg|s2|exact)(_[\w.+-]+)?")
RESULT_FILE_PATTERN = re.compile(r"\d{4,}(-seed\d+)?\.(png|mp4)")


def build_document(grid: Grid, summary: Summary) -> dict[str, Any]:
    requested_settings = [setting for setting in grid.settings if setting.role == "s2"]
    first_record = {key: value for key, value in requested_settings[0].cells[0].record.items() if key != "prompt"}
    conclusion = summary.conclusion
    return first_record | {
        "scorer": grid.scorer_name,
        "best": conclusion.best_setting and conclusion.best_setting.directory_name,
        "chosen": conclusion.chosen_setting and conclusion.chosen_setting.directory_name,
        "verdict": conclusion.format_text(),
        "settings": [_serialize_setting(row) for row in summary.rows],
        "results": [entry for setting in requested_settings for entry in _serialize_cfg_pairs(setting)],
    }


def iter_document_cells(document: dict[str, Any], directory: Path) -> Iterator[Cell]:
    """Yield the cells that `document` lists, with paths under `directory`.

    Raises:
        ValueError: If a name is not one that `compare` generates. The caller may delete the files at these paths.
    """
    for setting in document.get("settings") or _iter_legacy_settings(document):
        for result in setting["results"]:
            directory_name, file_name = setting["folder"], result["file"]
            if not SETTING_DIRECTORY_PATTERN.fullmatch(directory_name) or not RESULT_FILE_PATTERN.fullmatch(file_name):
                raise ValueError(f"{directory_name}/{file_name} is not the path of a result.")
            record = document | {key: setting[key] for key in ("arguments", "options")} | result
            path = directory / directory_name / file_name
            yield Cell(record, file_name, path, float(result["seconds"]), result["run"], result.get("score"))


def _iter_legacy_settings(document: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the `settings` of a document from before release 0.5.0, which has one S² setting and lacks that key."""
    for role, options in (("cfg", None), ("s2", document["options"])):
        results = [
            result | {"seconds": result[f"{role}_seconds"], "run": options and result["run"]}
            for result in document["results"]
        ]
        yield {"folder": role, "arguments": document["arguments"], "options": options, "results": results}


def _serialize_setting(row: SummaryRow) -> dict[str, Any]:
    setting, gain = row.setting, row.gain
    return {
        "folder": setting.directory_name,
        "flags": setting.flags,
        "arguments": setting.arguments,
        "options": setting.cells[0].record["options"],
        "cfg": setting.cfg and setting.cfg.directory_name,
        "exact": setting.exact and setting.exact.directory_name,
        "seconds": row.seconds,
        "psnr": row.psnr,
        "score": row.score,
        "gain": gain and {"mean": gain.mean, "interval": gain.compute_interval(), "count": gain.sample_count},
        "results": [
            _identify_cell(cell)
            | {"seconds": cell.seconds, "score": cell.score, "psnr": cell.psnr, "run": cell.run}
            | {key: cell.record[key] for key in ENVIRONMENT_KEYS}
            for cell in setting.cells
        ],
    }


def _serialize_cfg_pairs(setting: Setting) -> Iterator[dict[str, Any]]:
    assert setting.cfg is not None
    for cfg_cell, cell in zip(setting.cfg.cells, setting.cells, strict=True):
        times = {"cfg_seconds": cfg_cell.seconds, "s2_seconds": cell.seconds}
        yield _identify_cell(cell) | {"folder": setting.directory_name} | times | {"run": cell.run}


def _identify_cell(cell: Cell) -> dict[str, Any]:
    return {"prompt": cell.record["prompt"], "seed": cell.record["seed"], "file": cell.file_name}
