"""Lists diffusers' pipelines, and writes their results to docs/census.md."""

import re
from collections import Counter
from pathlib import Path

import diffusers

from tests.census.comparison import Status
from tests.census.low_precision import DTYPES
from tests.census.runner import PipelineResult

PAGE_PATH = Path(__file__).parents[2] / "docs/census.md"
PACKAGE_DIRECTORY = Path(diffusers.__file__).parent
EXCLUDED_DIRECTORIES = re.compile("deprecated|audio|music|ace_step|proteina")
START_MARKER, END_MARKER = "<!-- make census -->\n", "<!-- end -->\n"


def list_pipelines():
    """Return the names of the image and video pipelines whose constructor takes a transformer.

    It parses the source, because some pipelines cannot be imported without optional packages.
    """
    root, names = PACKAGE_DIRECTORY / "pipelines", []
    for path in sorted(root.rglob("pipeline_*.py")):
        if not EXCLUDED_DIRECTORIES.search(path.parent.relative_to(root).as_posix()):
            for source in re.split(r"^class ", path.read_text(encoding="utf-8"), flags=re.MULTILINE)[1:]:
                name, constructor = re.match(r"\w+", source)[0], re.search(r"def __init__\((.*?)\):", source, re.DOTALL)
                if "Pipeline" in name and constructor and re.search(r"\btransformer\b\s*[:,=]", constructor[1]):
                    names.append(name)
    return names


def list_modular_pipelines():
    """Return the names of the image and video modular pipelines whose denoising blocks use a transformer."""
    names = []
    for path in sorted((PACKAGE_DIRECTORY / "modular_pipelines").glob("*/modular_pipeline.py")):
        # A directory without denoising blocks has only aliases.
        sources = [x.read_text(encoding="utf-8") for x in path.parent.glob("*denoise.py")]
        if not EXCLUDED_DIRECTORIES.search(path.parent.name) and any('"transformer"' in x for x in sources):
            names += re.findall(r"^class (\w+ModularPipeline)\(", path.read_text(encoding="utf-8"), re.MULTILINE)
    return names


def format_dtype(result):
    """Return the table cell for one pipeline's result in a 16-bit dtype."""
    if result.status == Status.PASSED:
        return "Passed"
    return f"**{result.status.capitalize()}.** {result.detail}"


def format_modes(mode_results):
    """Return the table cell for one pipeline's results, which are keyed by mode name."""
    if not mode_results:
        return f"**{Status.NOT_BUILT.capitalize()}.** It has no entry in `tests/census/families`."
    passed_modes = [mode for mode, result in mode_results.items() if result.status == Status.PASSED]
    sentences = [f"Passed: {'; '.join(passed_modes)}."] if passed_modes else []
    for mode, result in mode_results.items():
        if result.status != Status.PASSED:
            sentences.append(f"**{result.status.capitalize()}: {mode}.** {result.detail}")
    return " ".join(sentences)


def format_row(name, result):
    """Return the table row of the pipeline `name`, whose `PipelineResult` is `result`."""
    blocks = "Fused" if any(x.is_fused for x in result.modes.values()) else "Stock"
    dtype_cells = [format_dtype(result.dtypes[key]) if result.dtypes else "" for key in DTYPES]
    cells = [f"`{name}`", format_modes(result.modes), *dtype_cells, blocks if result.modes else ""]
    return f"| {' | '.join(cell.replace('|', '&#124;') for cell in cells)} |"


def write_page(results):
    """Rewrite the page's table from a `PipelineResult` by name, and return the number of pipelines with each status."""
    results = {name: results.get(name, PipelineResult()) for name in list_pipelines() + list_modular_pipelines()}
    rows = [f"| Pipeline | Modes in fp32 | {' | '.join(DTYPES)} | Blocks |", "| --- " * (len(DTYPES) + 3) + "|"]
    rows += [format_row(name, result) for name, result in results.items()]
    pipeline_counts = Counter(result.status for result in results.values())
    mode_counts = Counter(x.status for result in results.values() for x in result.modes.values())
    dtype_counts = Counter(
        key for result in results.values() for key, x in result.dtypes.items() if x.status == Status.PASSED
    )
    statuses = [status for status in Status if status != Status.STOCK_FAILED]
    summary = (
        f"diffusers {diffusers.__version__} has {pipeline_counts.total()} such pipelines: "
        f"{', '.join(f'{pipeline_counts[status]} {status}' for status in statuses)}. "
        f"In fp32, {mode_counts[Status.PASSED]} of all {mode_counts.total()} modes passed. "
        f"Of the pipelines, {' and '.join(f'{dtype_counts[key]} passed in {key}' for key in DTYPES)}."
    )
    introduction, remainder = PAGE_PATH.read_text(encoding="utf-8").split(START_MARKER)
    generated = "\n".join([summary, "", *rows]) + "\n"
    PAGE_PATH.write_text(
        introduction + START_MARKER + generated + END_MARKER + remainder.split(END_MARKER)[1], encoding="utf-8"
    )
    return pipeline_counts
