"""Lets torchao's per-row dynamic FP8 run on a CPU."""

from importlib import import_module
from importlib.util import find_spec

from s2fast.bench import fp8


def emulate_fp8_gemm(monkeypatch):
    """Replace the hardware checks and the scaled GEMM. torchao still quantizes the weights and the inputs."""

    def compute_scaled_matmul(a, a_scale, b, b_scale, output_dtype, bias=None, **_):
        product = (a.float() @ b.float()) * a_scale * b_scale
        return (product if bias is None else product + bias).to(output_dtype)

    monkeypatch.setattr(fp8, "has_fp8_gemm", lambda device: True)
    if find_spec("torchao"):
        monkeypatch.setattr("torchao.quantization.quant_api._check_hardware_support", lambda granularity: None)
        module = import_module("torchao.quantization.quantize_.workflows.float8.float8_tensor")
        monkeypatch.setattr(module, "addmm_float8_unwrapped_inference", compute_scaled_matmul)
