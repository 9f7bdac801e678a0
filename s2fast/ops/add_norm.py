"""A gated residual, an adaptive norm, or the first fused with the second."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from s2fast.ops.norm_rope import compute_rms_norm
from s2fast.ops.op import InputFactory, Op, OpArgs, upcast_to_fp32

NO_ROW = -1  # as a row index: skip that part of the modulation


def add_norm(
    x: Tensor,
    update: Tensor | None,
    modulation: Tensor,
    table: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    gate: int,
    shift: int,
    scale: int,
    eps: float | None,
    rms: bool = False,
    update_weight: Tensor | None = None,
    update_eps: float = 0.0,
) -> list[Tensor]:
    """Return [total, normed], without `total` if `update` is None and without `normed` if `eps` is None.

        total = x + gate·update
        normed = Norm(total)·(1 + scale) + shift

    x, update and the results: (B, T, D). modulation: (B, 1 or T, rows, D). table: (rows, D), added to the modulation.
    gate, shift, scale: row indices into the modulation, or NO_ROW.
    weight, bias: (D,), the affine parameters of the norm, which is an RMS norm if `rms` and otherwise a layer norm.
    update_weight: (D,). If it is not None, `update` first passes through an RMS norm with it and `update_eps`.
    """

    def get_row(index: int) -> Tensor:
        return upcast_to_fp32(modulation[:, :, index]) + (0 if table is None else upcast_to_fp32(table[index]))

    value, results = upcast_to_fp32(x), []
    if update is not None:
        residual = (
            upcast_to_fp32(update)
            if update_weight is None
            else compute_rms_norm(upcast_to_fp32(update), update_eps) * update_weight
        )
        value = value + (residual if gate == NO_ROW else get_row(gate) * residual)
        results.append(value)
    if eps is not None:
        if rms:
            value = compute_rms_norm(value, eps) * (1 if weight is None else weight) + (0 if bias is None else bias)
        else:
            weight, bias = (None if parameter is None else parameter.to(value.dtype) for parameter in (weight, bias))
            value = functional.layer_norm(value, value.shape[-1:], weight, bias, eps)
        value = value if scale == NO_ROW else value * (1 + get_row(scale))
        results.append(value if shift == NO_ROW else value + get_row(shift))
    return [result.to(x.dtype).contiguous() for result in results]


def add_norm_into(
    out: Tensor,
    normed_out: Tensor | None,
    x: Tensor,
    update: Tensor | None,
    modulation: Tensor,
    table: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    gate: int,
    shift: int,
    scale: int,
    eps: float | None,
    rms: bool = False,
    update_weight: Tensor | None = None,
    update_eps: float = 0.0,
) -> None:
    """Write the first result of `add_norm` to `out`, and the second, if there are two, to `normed_out`.

    out, normed_out: (B, T, D), with a contiguous last dimension. They may be slices of a longer sequence.
    """
    results = add_norm(
        x, update, modulation, table, weight, bias, gate, shift, scale, eps, rms, update_weight, update_eps
    )
    out.copy_(results[0])
    if normed_out is not None:
        normed_out.copy_(results[1])


def bind_launcher(launch: Callable[..., None]) -> tuple[Callable[..., list[Tensor]], Callable[..., None]]:
    """Return the kernels of `add_norm` and `add_norm_into`.

    `launch` takes the outputs `total` and `normed`, each a tensor or None, and then `add_norm`'s arguments.
    """

    def run_allocating(
        x: Tensor,
        update: Tensor | None,
        modulation: Tensor,
        table: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        gate: int,
        shift: int,
        scale: int,
        eps: float | None,
        *rms_args: object,
    ) -> list[Tensor]:
        total = None if update is None else x.new_empty(x.shape)
        normed = None if eps is None else x.new_empty(x.shape)
        launch(total, normed, x, update, modulation, table, weight, bias, gate, shift, scale, eps, *rms_args)
        return [out for out in (total, normed) if out is not None]

    def run_into(out: Tensor, normed_out: Tensor | None, x: Tensor, update: Tensor | None, *args: object) -> None:
        launch(*((None, out) if update is None else (out, normed_out)), x, update, *args)

    return run_allocating, run_into


def _make_sample(randn: InputFactory) -> OpArgs:
    return randn(2, 5, 96), randn(2, 5, 96), randn(2, 1, 3, 96), randn(3, 96), randn(96), randn(96), 2, 0, 1, 1e-6


ADD_NORM = Op(add_norm, _make_sample)
ADD_NORM_INTO = Op(
    add_norm_into,
    lambda randn: (randn(2, 7, 96)[:, 2:], randn(2, 5, 96), *_make_sample(randn)),
    mutates=("out", "normed_out"),
)
