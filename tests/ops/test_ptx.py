"""Properties of the compiled Triton kernels, which need no GPU.

Every kernel is compiled for sm_80, 89, 90, 100 and 120; those of `SLOW_OPS` only for sm_89 and 90. `make test` has
fewer targets. No pointer offset may come from a 32-bit product, no main loop may spill more registers than
`MAX_SPILL_COUNTS` allows, and no kernel may need more shared memory than its target has.
`python -m tests.ops.compile_for_gpus --all` prints those properties for every listed launch, target and dtype.
"""

import json
import os
import re
import subprocess
import sys

import pytest

from s2fast.ops import cuda
from tests.ops.compile_for_gpus import CAPABILITIES, SLOW_OPS
from tests.ops.kernel_ir import find_32_bit_offsets

# The other kernels load small tables with scalar instructions, or copy tiles asynchronously.
VECTORIZED_OPS = ("add_norm", "add_norm_into", "combine", "gelu", "norm_rope", "rotate", "swiglu")
MAX_SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}  # for each thread block
# On Hopper most are in the producer warp, which has 24 registers and runs several stages ahead of the tensor cores.
MAX_SPILL_COUNTS = {"block_sparse_attention": 8}


@pytest.mark.parametrize(
    ("flags", "targets", "slow_op_targets"),
    [
        pytest.param(["--quick"], (89, 90), (90,), id="quick"),
        pytest.param([], CAPABILITIES, (89, 90), id="every-target", marks=pytest.mark.exhaustive),
    ],
)
def test_every_kernel_compiles_with_64_bit_offsets_and_no_spills(flags, targets, slow_op_targets):
    command = [sys.executable, "-W", "error:TRITON_DEFAULT_FP_FUSION", "-m", "tests.ops.compile_for_gpus", *flags]
    report = json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}))
    expected = {(op, x) for op in cuda.__all__ for x in (slow_op_targets if op in SLOW_OPS else targets)}
    assert {(row["op"], row["target"]) for row in report} == expected
    for row in report:
        assert row["offsets_in_32_bits"] == [], row
        assert row["spill_count"] <= MAX_SPILL_COUNTS.get(row["op"], 0), row
        assert row["shared_bytes"] <= 1024 * MAX_SHARED_KIB[row["target"]], row
        assert row["fp_fusion"], row
        if row["op"] in VECTORIZED_OPS:
            assert {access[:2] for access in row["accesses"]} == {"ld", "st"}, row
            assert all(re.search(r"\.v[48]\.[bf]32|\.v[24]\.b64", access) for access in row["accesses"]), row


LOOP_IR = """
tt.func public @kernel(%x: !tt.ptr<f32>, %stride: i32, %count: i32) {{
  %c0 = arith.constant 0 : i32
  %c5 = arith.constant 5 : i32
  %wide = arith.extsi %stride : i32 to i64
  %product = {operation}
  %result:2 = scf.for %i = %c0 to %count step %c5 iter_args(%a = %c0, %b = %c0) -> (i32, i32)  : i32 {{
    scf.yield %a, %product : i32, i32
  }}
  %pointer = tt.addptr %x, %result#{result_index} : !tt.ptr<f32>, i32
}}
"""


@pytest.mark.parametrize(
    ("operation", "result_index", "expected_count"),
    [
        ("arith.muli %stride, %c5 : i32", 1, 1),
        ("arith.shli %stride, %c5 : i32", 1, 1),
        ("arith.trunci %wide : i64 to i32", 1, 1),
        ("arith.muli %stride, %c5 : i32", 0, 0),
        ("arith.muli %c5, %c5 : i32", 1, 0),
        ("arith.muli %wide, %wide : i64", 1, 0),
    ],
)
def test_only_32_bit_run_time_values_that_reach_a_pointer_are_reported(operation, result_index, expected_count):
    assert len(find_32_bit_offsets(LOOP_IR.format(operation=operation, result_index=result_index))) == expected_count
