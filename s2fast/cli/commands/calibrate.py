"""Suggest the blocks to protect, a value of ω, and the steps and forecast weights of step budgets."""

import argparse

import s2fast
from s2fast.calibration.driver import INHERITED_OPTIONS, calibrate_pipeline
from s2fast.calibration.step_search import DEFAULT_STEP_FRACTIONS
from s2fast.cli.flags import format_flag
from s2fast.cli.job import Job, add_job_flags
from s2fast.cli.parsing import ExtendUniqueAction, parse_fraction
from s2fast.errors import OptionError
from s2fast.integrations.serving_requests import DEFAULT_S2_SEED
from s2fast.options import Options
from s2fast.settings import SETTINGS_FILE_NAME, encode_settings
from s2fast.utils.atomic_io import encode_json, prepare_directory, replace_files_atomically

RESULT_FILE, PLOT_FILE = "calibration.json", "calibration.png"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_flags(parser)
    parser.add_argument(
        "--step-budgets",
        action=ExtendUniqueAction,
        type=parse_fraction,
        nargs="*",
        default=DEFAULT_STEP_FRACTIONS,
        metavar="FRACTION",
        help="the fractions of the steps for which to search for steps and forecast weights; no value skips the search "
        f"(default: {' '.join(map(str, DEFAULT_STEP_FRACTIONS))})",
    )


def run_command(flags: argparse.Namespace) -> None:
    job, result_path = Job.from_flags(flags), flags.out / RESULT_FILE
    prepare_directory(flags.out)
    _reject_existing_output(flags)
    file_options = flags.settings.options if flags.settings else {}
    mask_options = {name: file_options[name] for name in INHERITED_OPTIONS if name in file_options}
    job.validate_settings(Options(**mask_options))
    pipe = job.load_pipeline()
    if flags.settings:
        s2fast.compile(pipe, **mask_options, description=job.description)
    records = [job.make_record(None, prompt, seed) for prompt in job.prompts for seed in flags.seed]
    with job.translate_pipeline_errors():
        calls = [job.build_call_arguments(pipe, record) for record in records]
        calibration = calibrate_pipeline(pipe, calls, flags.step_budgets)
    call_settings = {"prompts": job.prompts, "seeds": flags.seed, "arguments": job.arguments}
    suggested_options = Options(**mask_options).with_overrides(
        protect=calibration.protect, s2_scale=calibration.s2_scale, s2_seed=DEFAULT_S2_SEED
    )
    settings = job.make_settings(suggested_options)
    with replace_files_atomically(flags.out) as staging_directory:
        result = job.base_record | calibration.to_dict() | call_settings
        (staging_directory / RESULT_FILE).write_bytes(encode_json(result))
        (staging_directory / SETTINGS_FILE_NAME).write_bytes(encode_settings(settings))
        calibration.plot(staging_directory / PLOT_FILE)
        _reject_existing_output(flags)  # another process may have written it in the meantime
    print(f"Outliers: {', '.join(map(str, calibration.outliers)) or 'none'}")
    print(f"Suggested: --protect {' '.join(map(str, calibration.protect))} --s2-scale {calibration.s2_scale}")
    for fraction, budget in calibration.step_budgets.items():
        flag, psnr = format_flag("--step-budget", f"{result_path}:{fraction}"), (budget.fit or budget).psnr
        if budget.fit and any(budget.fit.correction_weights):  # they apply only to the calibrated mask order
            flag += " --s2-seed 0"
        print(f"{fraction:.0%} of the steps: {psnr} dB with {flag} ({budget.default_psnr} dB without calibration)")
    print(f"Wrote {result_path}, {flags.out / PLOT_FILE} and {flags.out / SETTINGS_FILE_NAME}")


def _reject_existing_output(flags: argparse.Namespace) -> None:
    for path in (flags.out / RESULT_FILE, flags.out / PLOT_FILE, flags.out / SETTINGS_FILE_NAME):
        if path.exists() and not flags.overwrite:
            raise OptionError(f"{path} exists. Pass --overwrite, or another --out.")
