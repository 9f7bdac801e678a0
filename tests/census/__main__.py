"""`make census`: checks every entry and rewrites docs/census.md.

With a regular expression as its argument, it checks the matching pipelines and only prints their results.
"""

import multiprocessing
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor

from tests.census.comparison import Status
from tests.census.entry import load_entries
from tests.census.page import format_row, write_page
from tests.census.runner import check_pipeline


def main(pattern=""):
    """Return whether any check failed."""
    names, results = [name for name in load_entries() if re.search(pattern, name)], {}
    with ProcessPoolExecutor(min(os.cpu_count(), 4), multiprocessing.get_context("spawn")) as workers:
        for name, result in zip(names, workers.map(check_pipeline, names), strict=True):
            results[name] = result
            max_error = max(x.error for x in result.modes.values())
            print(f"{format_row(name, result)} {max_error:.0e}", flush=True)
    if not pattern:
        print(", ".join(f"{count} {status}" for status, count in write_page(results).items()))
    return any(result.status == Status.FAILED for result in results.values())


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"
    sys.exit(main(*sys.argv[1:]))
