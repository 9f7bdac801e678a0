"""The `s2fast` command. diffusers is imported only when a subcommand runs, so that `--help` is fast."""

import argparse
import io
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from s2fast import S2FastError, __version__
from s2fast.cli.commands import bench, calibrate, compare, demo, doctor, export, generate, serve
from s2fast.cli.console import defer_third_party_warnings, is_out_of_memory, summarize_error
from s2fast.cli.parsing import CompactHelpFormatter, StoreOnceAction
from s2fast.cli.settings_flag import apply_settings_options
from s2fast.cli.signals import handle_termination_signals


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit code: 0 on success, 1 after an error, and 130 after Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an unencodable character must not abort a long run
    flags = build_parser().parse_args(argv)
    with defer_third_party_warnings() if flags.defers_warnings else nullcontext(), handle_termination_signals():
        try:
            apply_settings_options(flags)
            flags.run_command(flags)
        except (S2FastError, OSError) as error:
            return _report_error(str(error))
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            return _report_error(
                "Out of memory. Reduce --height, --width or --frames, or pass --offload on a GPU. "
                f"({summarize_error(error)})"
            )
        except KeyboardInterrupt:
            return 130
    return 0


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="s2fast", description="Fast, exact S²-Guidance for diffusers pipelines.")
    parser.add_argument("--version", action="version", version=__version__, help="show the version and exit")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (demo, generate, compare, calibrate, serve, bench, export, doctor):
        name = module.__name__.rpartition(".")[2]
        subparser = subparsers.add_parser(
            name, help=module.__doc__, description=module.__doc__, formatter_class=CompactHelpFormatter
        )
        subparser.register("action", None, StoreOnceAction)
        subparser.set_defaults(explicit_names=frozenset(), settings=None, defers_warnings=True)
        module.add_arguments(subparser)
        subparser.set_defaults(run_command=module.run_command)
    return parser


def _report_error(message: str) -> int:
    sys.stdout.flush()
    print(f"s2fast: error: {message}", file=sys.stderr)
    return 1
