"""The launch cache must pass the driver the same kernel and arguments as Triton's dispatch."""

import gc
import json
import os
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

triton = pytest.importorskip("triton")


def test_a_cached_launch_has_the_kernel_and_arguments_of_tritons_dispatch():
    command = [sys.executable, "-m", "tests.ops.record_launches"]
    report = json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}))
    assert report["launch_count"] > 600
    assert report["mismatches"] == []


@given(st.integers(0, 2**40), st.integers(1, 2**20))
def test_host_arithmetic_equals_tritons(value, divisor):
    from s2fast.ops.cuda.tiles import ceil_divide, round_up_to_power_of_2

    assert ceil_divide(value, divisor) == triton.cdiv(value, divisor)
    assert round_up_to_power_of_2(value) == triton.next_power_of_2(value)


def test_a_numpy_scalar_has_a_key_and_an_unknown_type_matches_none():
    from s2fast.ops.cuda.launch import compute_argument_key

    assert compute_argument_key([np.float64(2)]) == compute_argument_key([np.float64(2)]) != compute_argument_key([2.0])
    assert compute_argument_key([[1]]) != compute_argument_key([[1]])


def test_a_descriptor_equals_tritons_and_its_key_keeps_no_tensor_alive():
    from triton.tools.tensor_descriptor import TensorDescriptor

    from s2fast.ops.cuda.launch import compute_argument_key, make_descriptor

    x = torch.empty(2, 5, 3, 32)[:, 1:]
    descriptor = make_descriptor(TensorDescriptor, x, (1, 1, 4, 32), (0, 2, 1, 3))
    expected = vars(TensorDescriptor.from_tensor(x.transpose(1, 2), [1, 1, 4, 32]))
    assert descriptor.base is x
    assert all(getattr(descriptor, name) == value for name, value in expected.items() if name != "base")
    with pytest.raises(ValueError, match="multiple of 16"):
        make_descriptor(TensorDescriptor, x[..., 1:], (1, 1, 4, 32))

    key, reference = compute_argument_key([x, (x, descriptor)]), weakref.ref(x)
    del x, descriptor, expected
    gc.collect()
    assert key and reference() is None
