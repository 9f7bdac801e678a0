"""The host time that detecting a changed model adds to a step of a 24-block SD3. It does not depend on the width."""

import time
from statistics import median

import pytest

from s2fast.pipelines.interceptor import PipelineInterceptor
from s2fast.pipelines.transformer_resolver import TransformerResolver
from s2fast.runtime.cuda_graphs.policy import CUDAGraphPolicy
from s2fast.runtime.discovery.plan_validation import PlanValidator
from s2fast.runtime.optimization import TransformerOptimizer
from tests.support import cuda_simulator
from tests.support.tiny import make_case

STEP_COUNT, REPEAT_COUNT, MAX_MILLISECONDS = 8, 9, 1.0
# The methods that a step calls again after user code has run.
TIMED_METHODS = (
    (PipelineInterceptor, "call_unpatched"),
    (TransformerResolver, "get_handle"),
    (PlanValidator, "validate_plan"),
    (CUDAGraphPolicy, "can_use_graphs"),
    (TransformerOptimizer, "optimize_transformer"),
)


@pytest.mark.parametrize("has_graphs", [False, True], ids=["eager", "graphs"])
@pytest.mark.parametrize("user_code", ["callback", "subclass"])
def test_detecting_changes_takes_under_a_millisecond(
    request, monkeypatch, record_metric, assert_target, device, user_code, has_graphs
):
    """The metric is this thread's CPU time in `TIMED_METHODS`, minus that of a call without user code."""
    if has_graphs and device == "cpu":
        request.getfixturevalue("simulated_cuda")
    stock, customized = (make_case("sd3", device, depth=24, steps=STEP_COUNT) for _ in range(2))
    if user_code == "callback":
        customized.arguments["callback_on_step_end"] = lambda *_: {}
    else:
        customized.pipe.__class__ = type("Subclass", (type(customized.pipe),), {})
    for case in (stock, customized):
        case.compile(cuda_graphs=has_graphs, pool=[(5, 9)])()
        case()
        assert (case.run.backend, case.run.cuda_graphs) == ("fused", has_graphs)
    monkeypatch.setattr(cuda_simulator.Graph, "replay", lambda _: None)  # a real replay does no work on the host

    durations = []

    def add_timer(method):
        def call_timed(*args, **kwargs):
            start = time.thread_time()
            result = method(*args, **kwargs)
            durations.append(time.thread_time() - start)
            return result

        return call_timed

    def measure_milliseconds(case):
        durations.clear()
        case()
        return 1000 * sum(durations) / STEP_COUNT

    for owner, name in TIMED_METHODS:
        monkeypatch.setattr(owner, name, add_timer(getattr(owner, name)))
    overhead = median(measure_milliseconds(customized) - measure_milliseconds(stock) for _ in range(REPEAT_COUNT))
    assert_target(record_metric("ms for each step", overhead) < MAX_MILLISECONDS)
