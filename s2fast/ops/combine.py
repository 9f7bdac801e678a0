"""The S²-Guidance equation (Chen et al., 2026, Eq. 3 and 4)."""

from torch import Tensor

from s2fast.ops.op import Op, upcast_to_fp32


def combine(cond: Tensor, uncond: Tensor, subs: list[Tensor], cfg_scale: float, s2_scale: float) -> Tensor:
    """Return uncond + λ·(cond − uncond) − ω·(mean(subs) − cond), computed in fp32 or wider and rounded once.

    λ is `cfg_scale` and ω is `s2_scale`. All tensors have one shape and dtype, and any strides; the result is
    contiguous. One sub-network prediction gives S², and several give the paper's naive S². With CFG off, pass `cond`
    as `uncond`.
    """
    c, u = upcast_to_fp32(cond), upcast_to_fp32(uncond)
    mean = sum(map(upcast_to_fp32, subs)) / len(subs)
    return (u + cfg_scale * (c - u) - s2_scale * (mean - c)).to(cond.dtype).contiguous()


def compute_subnetwork_delta(cond: Tensor, subs: list[Tensor]) -> Tensor:
    """Return mean(subs) − cond in fp32 or wider, so that later steps can reuse it without a rounding error."""
    return sum(map(upcast_to_fp32, subs)) / len(subs) - upcast_to_fp32(cond)


COMBINE = Op(combine, lambda randn: (randn(2, 1056), randn(2, 1056), [randn(2, 1056)], 3.0, 2.0))
