"""The pytest plugin of the tests stage. It orders the tests, isolates CUDA errors and keeps tests.json current.

The order is: real-width models; kernels, attention and graph capture; fused blocks, 8-bit layers and exactness; the
census in bf16; all other tests; the census in fp32. A new worker replaces one that crashes or loses its CUDA context,
so only the test that caused it fails. From pytest 9 on, the same holds for a test that exceeds `stage.TEST_TIMEOUT`.
"""

import gc
import json
import os
import re
from collections.abc import Generator
from pathlib import Path

import pytest
import torch

from s2fast.bench.machine import describe_machine
from s2fast.utils.atomic_io import write_json
from tests.gpu import GPU, IS_DRY_RUN

# Tests run in the order of the first pattern that their node id matches. A timeout loses the last ones.
PRIORITY_PATTERNS = (
    r"test_real_width",
    r"tests/(gpu/test_(?!census)|ops/)|test_[^:]*(attention|cudnn|capture|graphs|lora|quantiz)",
    r"test_(rules|blocks|broadcasts|eight_bits|families|exactness|changes)",
    r"test_census.*bfloat16",
    r"^(?!.*test_census)",
    r"",
)
MISSING_PACKAGE_PATTERN = r"ModuleNotFoundError: No module named '\w+'"  # a missing submodule has a dot
MAX_CACHED_BYTES = 1 << 30
CONTEXT_LOST = pytest.StashKey[bool]()

type HookWrapper[Result] = Generator[None, Result, Result]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--stage-report", type=Path)


def pytest_configure(config: pytest.Config) -> None:
    if not IS_DRY_RUN and not torch.cuda.is_available():
        raise pytest.UsageError("PyTorch finds no CUDA device. REHEARSE=1 runs the stages on the CPU.")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(ReportWriter(config.option.stage_report))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> HookWrapper[pytest.CollectReport]:
    """Skip a test module that imports a missing third-party package. A GPU machine may lack the `dev` extra."""
    report = yield
    if report.failed and (match := re.search(MISSING_PACKAGE_PATTERN, report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, match[0])
    return report


def get_priority(node_id: str) -> int:
    return next(index for index, pattern in enumerate(PRIORITY_PATTERNS) if re.search(pattern, node_id))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items.sort(key=lambda item: get_priority(item.nodeid))


def get_cuda_error() -> str | None:
    """Return the sticky error of this process's CUDA context, such as an illegal access, which fails all later work."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        return str(error)
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> HookWrapper[pytest.TestReport]:
    report = yield
    if report.when != "setup" and not item.stash.get(CONTEXT_LOST, False) and (error := get_cuda_error()):
        item.stash[CONTEXT_LOST] = True
        if not report.failed:
            report.outcome, report.longrepr = "failed", f"RuntimeError: The CUDA context is lost: {error}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> HookWrapper[object]:
    result = yield
    if item.stash.get(CONTEXT_LOST, False):
        os._exit(1)  # the test's reports have been sent, and xdist gives the remaining tests to a new worker
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > MAX_CACHED_BYTES:
        gc.collect()
        torch.cuda.empty_cache()  # all workers allocate from the same GPU
    return result


def get_message(report: pytest.CollectReport | pytest.TestReport) -> str:
    """Return the reason for a skip, or the traceback of a failure."""
    return report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext


class ReportWriter:
    """Rewrites the report after each test. A test is "not run" until it starts, and "interrupted" until it ends."""

    def __init__(self, path: Path) -> None:
        self.path, self.report = path, json.loads(path.read_bytes())
        self.tests = self.report["tests"]
        self.report["machine"] = describe_machine(torch.device(GPU))

    def save_report(self) -> None:
        write_json(self.path, self.report)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        for node_id in ids:
            self.tests.setdefault(node_id, {"outcome": "not run"})
        self.save_report()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.tests[report.nodeid] = {"outcome": report.outcome, "message": get_message(report)}
            self.save_report()

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.tests[nodeid] = {"outcome": "interrupted"}
        self.save_report()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        test = self.tests[report.nodeid]
        test["seconds"] = round(test.get("seconds", 0) + report.duration, 2)
        # The first failure is the cause. xdist reports another when the worker exits.
        if test["outcome"] != "failed" and (report.when == "call" or not report.passed):
            test["outcome"] = report.outcome
            if report.user_properties:
                test["figures"] = dict(report.user_properties)
            if not report.passed:
                test["message"] = get_message(report)
            self.save_report()
