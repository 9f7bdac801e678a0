"""Every family against `torch.compile`, on a small and a large input."""

import pytest
import torch

from benchmarks.builders import create_benchmark


def make_image_size(side):
    return {"height": side, "width": side}


def make_video_size(height, width, frames):
    return {"height": height, "width": width, "frames": frames}


SIZES = {
    "sd3-medium": (make_image_size(256), make_image_size(1024)),
    "flux": (make_image_size(256), make_image_size(768)),
    "flux2-klein-4b": (make_image_size(256), make_image_size(768)),
    "z-image": (make_image_size(256), make_image_size(640)),
    "qwen-image": (make_image_size(256), make_image_size(768)),
    "pixart-sigma": (make_image_size(256), make_image_size(1024)),
    "sana": (make_image_size(512), make_image_size(2048)),
    "wan-1.3b": (make_video_size(256, 256, 1), make_video_size(480, 832, 9)),
    "cogvideox-2b": (make_video_size(256, 256, 1), make_video_size(480, 720, 9)),
    "hunyuan-video": (make_video_size(256, 256, 1), make_video_size(480, 720, 5)),
    "ltx-video": (make_video_size(256, 384, 17), make_video_size(512, 704, 81)),
    "ltx-2": (make_video_size(256, 384, 17), make_video_size(512, 768, 25)),
}
CASES = [
    pytest.param(name, size, label == "small", id=f"{name}-{label}")
    for name, sizes in SIZES.items()
    for label, size in zip(("small", "large"), sizes, strict=True)
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@pytest.mark.parametrize(("name", "size", "is_small"), [*CASES, pytest.param("dit-xl", {}, True, id="dit-xl-small")])
def test_s2fast_is_10_percent_faster_than_torch_compile(
    compare_with_baseline, assert_target, name, size, is_small, dtype
):
    """Dropping the second of four blocks has the relative cost of the default options at full depth."""
    speed_benchmark = create_benchmark(name, "cpu", dtype, 1, 4, size, pool=[(1,)], protect=())
    assert_target(compare_with_baseline(speed_benchmark, "compiled-s2", repeat_count=5 if is_small else 2) >= 1.1)
