"""Runs the speed stage, and writes speed.json, speed.log and speed.md."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.gpu.cases import Case
from benchmarks.gpu.report import format_markdown, format_summary
from benchmarks.gpu.scheduler import Limits, Scheduler
from benchmarks.gpu.targets import find_misses
from s2fast.utils.atomic_io import write_json
from tests.gpu.summary import StageSummary


def run_speed_stage(cases: Sequence[Case], output_directory: Path, limits: Limits, is_dry_run: bool) -> StageSummary:
    """The stage passes if no case has an error and, except in a dry run, every target is met."""
    start, log_path = time.monotonic(), output_directory / "speed.log"
    log_path.write_bytes(b"")
    report: dict[str, Any] = {"stage": "speed", "rehearsal": is_dry_run, "machine": {}}

    def save_report(results: dict[str, Any]) -> None:
        for result in results.values():
            report["machine"] = result.pop("machine", report["machine"])
        misses = {case.name: list(map(str, find_misses(case, results[case.name]))) for case in cases}
        report.update(seconds=round(time.monotonic() - start), cases=results)
        report["misses"] = {name: descriptions for name, descriptions in misses.items() if descriptions}
        write_json(output_directory / "speed.json", report)
        (output_directory / "speed.md").write_text(format_markdown(cases, report), encoding="utf-8")

    with tempfile.TemporaryDirectory() as scratch_directory:
        Scheduler(cases, limits, Path(scratch_directory), log_path, save_report).run_cases()
    error_count = sum(bool(result["errors"]) for result in report["cases"].values())
    counts = f"{len(cases)} cases, {error_count} with errors, {len(report['misses'])} with missed targets"
    headline = f"speed: {counts} in {report['seconds']} s. A ratio is that method's time over s2fast's."
    passed = not error_count and (is_dry_run or not report["misses"])
    return StageSummary(passed, [headline, *format_summary(cases, report)])
