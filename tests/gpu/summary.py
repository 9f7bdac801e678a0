"""The summary that `make gpu-check` prints last."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

MAX_SUMMARY_LENGTH = 11_000  # characters; remote runners often return only the end of the output
MAX_ERROR_LENGTH = 200


@dataclass(frozen=True)
class StageSummary:
    """The first of `lines` has the stage's totals."""

    passed: bool
    lines: Sequence[str]


def get_last_error_line(message: str) -> str:
    """Return the last line of a traceback that names an exception or an assertion, or else its last line."""
    lines = [line.removeprefix("E ").strip() for line in message.splitlines() if line.strip()] or [""]
    matches = [line for line in lines if re.match(r"[\w.]*(Error|Exception|Warning|Failed)\b.*:|assert ", line)]
    return (matches or lines)[-1][:MAX_ERROR_LENGTH]


def format_summaries(summaries: Sequence[StageSummary]) -> str:
    """Return all lines, with each stage truncated to an equal part of `MAX_SUMMARY_LENGTH`."""
    max_length = MAX_SUMMARY_LENGTH // len(summaries)
    texts = ["\n".join(summary.lines) for summary in summaries]
    return "\n".join(text if len(text) <= max_length else f"{text[:max_length]}\n(truncated)" for text in texts)
