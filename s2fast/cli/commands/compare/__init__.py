"""Run a grid of S² settings and stock CFG, score the results, and write an HTML page. Repeating it resumes it."""

import argparse
from contextlib import suppress

from s2fast.cli.commands.compare.directory import PAGE_FILE, open_comparison_directory, read_stored_s2_seed
from s2fast.cli.commands.compare.grid import ARGUMENT_AXES, OPTION_AXES, OPTION_NAMES, build_grid
from s2fast.cli.commands.compare.metrics import Scorer, compute_metrics
from s2fast.cli.commands.compare.runner import generate_missing_cells
from s2fast.cli.commands.compare.settings_files import encode_settings_files, format_usage
from s2fast.cli.commands.compare.summary import summarize_grid
from s2fast.cli.flags import add_option_flags
from s2fast.cli.job import Job, add_job_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_flags(parser, multi_value_names=ARGUMENT_AXES)
    parser.add_argument(
        "--scorer",
        metavar="MODEL",
        help="a CLIP-style preference model that scores each result against its prompt: a Hub name such as "
        "yuvalkirstain/PickScore_v1, a directory, or demo for the bundled model's scorer",
    )
    add_option_flags(parser, OPTION_NAMES, multi_value_names=OPTION_AXES, default_s2_seed=None)


def run_command(flags: argparse.Namespace) -> None:
    job = Job.from_flags(flags)
    grid = build_grid(job, None if flags.overwrite else read_stored_s2_seed(flags.out))
    for setting in grid.settings:
        if setting.role == "s2" and setting.options:
            job.validate_settings(setting.options, **setting.arguments)
    with open_comparison_directory(flags.out, grid, flags.overwrite) as directory:
        scorer = Scorer(flags.scorer) if flags.scorer else None  # an invalid scorer must fail before any generation
        if complete_count := sum(cell.is_complete for cell in grid.cells):
            print(f"Keeping {complete_count} existing results.")
        try:
            generate_missing_cells(job, grid, directory.save_cell)
        except BaseException:
            with suppress(OSError):
                directory.write_unfinished_page()
            raise
        compute_metrics(grid, scorer, job.device)
        summary = summarize_grid(grid)
        directory.publish_comparison(summary, encode_settings_files(job, grid, summary.conclusion))
    print(
        summary.format_text(), f"Wrote {flags.out / PAGE_FILE}", format_usage(job, grid, summary.conclusion), sep="\n"
    )
