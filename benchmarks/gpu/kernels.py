"""Times the memory-bound ops against a copy, and each attention kernel at the shapes of the bench families."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.gpu.benchmark import MicroBenchmark, Timer
from s2fast.errors import BackendError
from s2fast.layers.attention import select_attention_kernel
from s2fast.layers.kernel_selection import FLASH_3, FLASH_4
from s2fast.layers.sparse_attention import PRESET_DENSITY, PRESET_MIN_TOKEN_COUNT
from s2fast.ops.add_norm import ADD_NORM
from s2fast.ops.combine import COMBINE
from s2fast.ops.gated_conv import GATED_CONV
from s2fast.ops.gelu import GELU
from s2fast.ops.norm_rope import NORM_ROPE
from s2fast.ops.rotate import ROTATE
from s2fast.ops.sparse_attention import compute_sparse_attention
from s2fast.ops.swiglu import SWIGLU
from tests.gpu import IS_DRY_RUN

TOKEN_COUNT = 256 if IS_DRY_RUN else 65536  # on a GPU, each tensor is several times the size of the L2 cache
CHECKED_QUERY_COUNT = 256
ATTENTION_NAMES = ("sdpa", "cudnn", "triton", FLASH_3, FLASH_4, "auto")


class AttentionShape(NamedTuple):
    batch_size: int
    query_count: int
    key_count: int
    head_count: int
    head_dim: int
    variant: str = ""  # "masked" hides the last 100 keys; "fp16" replaces bf16


ATTENTION_SHAPES = {
    "sd3-medium": AttentionShape(2, 4429, 4429, 24, 64),
    "sd3-medium sub-network": AttentionShape(1, 4429, 4429, 24, 64),
    "sd3-medium-512": AttentionShape(2, 1357, 1357, 24, 64),
    "sd3.5-large": AttentionShape(2, 4429, 4429, 38, 64),
    "wan-1.3b": AttentionShape(1, 32760, 32760, 12, 128),
    "wan-1.3b cross": AttentionShape(1, 32760, 512, 12, 128),
    "wan-14b": AttentionShape(1, 32760, 32760, 40, 128),
    "wan-14b cross": AttentionShape(1, 32760, 512, 40, 128),
    "flux, flux2-klein-4b": AttentionShape(1, 4608, 4608, 24, 128),
    "flux2": AttentionShape(1, 4608, 4608, 48, 128),
    "qwen-image": AttentionShape(1, 4160, 4160, 24, 128),
    "z-image": AttentionShape(2, 4160, 4160, 30, 128),
    "dit-xl": AttentionShape(2, 256, 256, 16, 72),
    "pixart-sigma": AttentionShape(2, 4096, 4096, 16, 72),
    "pixart-sigma cross": AttentionShape(2, 4096, 300, 16, 72),
    "sana cross": AttentionShape(2, 1024, 300, 20, 112),
    "cogvideox-2b": AttentionShape(2, 17776, 17776, 30, 64),
    "flux 2048²": AttentionShape(1, 16896, 16896, 24, 128),
    "12,000 tokens": AttentionShape(1, 12000, 12000, 24, 128),
    "hunyuan-video": AttentionShape(1, 33016, 33016, 24, 128),
    "ltx-video": AttentionShape(2, 7392, 7392, 32, 64),
    "ltx-video cross": AttentionShape(2, 7392, 128, 32, 64),
    "ltx-2": AttentionShape(2, 6144, 6144, 32, 128),
    "ltx-2 cross": AttentionShape(2, 6144, 1024, 32, 128),
    "sd3-medium fp16": AttentionShape(2, 4429, 4429, 24, 64, "fp16"),
    "flux fp16": AttentionShape(1, 4608, 4608, 24, 128, "fp16"),
    "pixart-sigma fp16": AttentionShape(2, 4096, 4096, 16, 72, "fp16"),
    "z-image masked": AttentionShape(2, 4160, 4160, 30, 128, "masked"),
    "hunyuan-video masked": AttentionShape(1, 33016, 33016, 24, 128, "masked"),
    "ltx-2 cross masked": AttentionShape(2, 6144, 1024, 32, 128, "masked"),
}


def create_op_calls(make: Callable[..., Tensor]) -> dict[str, tuple[Callable[[], object], int]]:
    """Return a call of each memory-bound op, and the bytes that it reads and writes."""
    x, y, z = (make(1, TOKEN_COUNT, 1536) for _ in range(3))
    x_heads, y_heads = x.unflatten(2, (12, 128)), y.unflatten(2, (12, 128))
    angles = make(2, TOKEN_COUNT, 128).float()
    head_angles = angles[:, None, :, None].expand(2, *x_heads.shape)
    rope_bytes = 2 * x.nbytes + angles.nbytes
    image = x.view(1, -1, 32, 1536)
    return {
        "add_norm": (partial(ADD_NORM, x, y, make(1, 1, 3, 1536), None, None, None, 0, 1, 2, 1e-6), 4 * x.nbytes),
        "norm_rope": (partial(NORM_ROPE, y_heads, x_heads, make(1536), *angles, 1e-6), rope_bytes),
        "rotate": (partial(ROTATE, y_heads, x_heads, *head_angles, False), rope_bytes),
        "gelu": (partial(GELU, x), 2 * x.nbytes),
        "swiglu": (partial(SWIGLU, z, x, y), 3 * x.nbytes),
        "combine": (partial(COMBINE, x, y, [z], 5.0, 0.25), 4 * x.nbytes),
        "gated_conv": (partial(GATED_CONV, image, make(1536, 9), make(1536)), 3 * x.nbytes // 2),
    }


def compute_attention_error(actual: Tensor, q: Tensor, k: Tensor, v: Tensor) -> float:
    """Return the relative error against fp32 of the last queries in the last head. All tensors are (B, T, heads, d)."""
    actual, q, k, v = (x[-1, :, -1].float() for x in (actual, q, k, v))
    expected = (q[-CHECKED_QUERY_COUNT:] @ k.T * q.shape[1] ** -0.5).softmax(1) @ v
    return float((actual[-CHECKED_QUERY_COUNT:] - expected).norm() / expected.norm())


class KernelBenchmark(MicroBenchmark):
    @torch.no_grad()
    def time_kernels(self, timer: Timer) -> dict[str, Any]:
        bandwidth = self._time_ops(timer)
        attention = {label: self._time_attention(label, shape, timer) for label, shape in ATTENTION_SHAPES.items()}
        self.release_memory()
        return {"bandwidth": bandwidth, "attention": attention}

    def _time_ops(self, timer: Timer) -> dict[str, Any]:
        rows = {}
        for name, (call, byte_count) in create_op_calls(self.make_tensor).items():
            with self.record_error(name):
                source, destination = torch.empty(2, byte_count // 2, dtype=torch.uint8, device=self.device)
                copy_seconds, op_seconds = timer(partial(destination.copy_, source)), timer(call)
                rows[name] = {"gb_per_s": byte_count / op_seconds / 1e9, "copy_fraction": copy_seconds / op_seconds}
        return rows

    def _time_attention(self, label: str, shape: AttentionShape, timer: Timer) -> dict[str, Any]:
        if IS_DRY_RUN:
            shape = shape._replace(query_count=40, key_count=24, head_count=2)
        batch_size, query_count, key_count, head_count, head_dim, variant = shape
        q, k, v = (self.make_tensor(batch_size, n, head_count, head_dim) for n in (query_count, key_count, key_count))
        q, k, v = (x.half() if variant == "fp16" else x for x in (q, k, v))
        visible_count = key_count - min(100, key_count // 2) * (variant == "masked")
        mask = None
        if variant == "masked":
            mask = (torch.arange(key_count, device=q.device) < visible_count)[None, None, None]
        kernels, rejected = {}, self.result.setdefault("rejected_attention", {})
        for name in ATTENTION_NAMES:
            with self.record_error(f"{name} attention at {label}"):
                try:
                    function = select_attention_kernel(name, q.device, q.dtype, head_dim).function
                except BackendError as error:
                    rejected[f"{name} with head_dim={head_dim}"] = str(error)
                    continue
                kernel_seconds = timer(partial(function, q, k, v, mask))
                kernels[name] = {
                    "ms": 1e3 * kernel_seconds,
                    "tflop_per_s": 4 * q.numel() * key_count / kernel_seconds / 1e12,
                    "error": compute_attention_error(
                        function(q, k, v, mask), q, k[:, :visible_count], v[:, :visible_count]
                    ),
                }
        if query_count == key_count >= PRESET_MIN_TOKEN_COUNT:
            with self.record_error(f"sparse attention at {label}"):
                # Its rate counts the dense operations. Random inputs have no structure, so it has no error figure.
                kernel_seconds = timer(partial(compute_sparse_attention, q, k, v, mask, PRESET_DENSITY))
                rate = 4 * q.numel() * key_count / kernel_seconds / 1e12
                kernels[f"density {PRESET_DENSITY}"] = {"ms": 1e3 * kernel_seconds, "tflop_per_s": rate}
        return {"shape": {name: x for name, x in shape._asdict().items() if name != "variant"}, "kernels": kernels}
