"""One token's attention over an ordinary cache, under any mask. SDPA's kernels for a mask are made for prompts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_dsplugin.kernels.common import launcher


@triton.jit(do_not_specialize=["columns", "mask_row", "mask_head"])
def _attend_densely(
    query, key, value, mask, out, query_strides, key_strides, value_strides, mask_row, mask_head, mask_column,
    columns, scale, GROUP: tl.constexpr, D: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    row, head, d = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK_D)[None, :]
    q = tl.load(query + row * query_strides[0] + head * query_strides[1] + d * query_strides[3], d < D, 0.0)
    key += row * key_strides[0] + head // GROUP * key_strides[1] + d * key_strides[3]
    value += row * value_strides[0] + head // GROUP * value_strides[1] + d * value_strides[3]
    peak, total, result = tl.full((), -3e38, tl.float32), tl.zeros((), tl.float32), tl.zeros((BLOCK_D,), tl.float32)
    for start in range(0, columns, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        live = (n < columns)[:, None] & (d < D)
        k = tl.load(key + n[:, None] * key_strides[2], live, 0.0).to(tl.float32)
        v = tl.load(value + n[:, None] * value_strides[2], live, 0.0).to(tl.float32)
        scores = tl.where(n < columns, tl.sum(k * q.to(tl.float32), 1) * scale, -float("inf"))
        if mask is not None:
            marks = tl.load(mask + row * mask_row + head * mask_head + n * mask_column, n < columns, 0)
            if marks.dtype.is_floating():
                scores += marks.to(tl.float32)
            else:
                scores = tl.where(marks != 0, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores))
        fade, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak)
        peak, total, result = new_peak, total * fade + tl.sum(weights), result * fade + tl.sum(weights[:, None] * v, 0)
    tl.store(out + (row * tl.num_programs(1) + head) * D + d, result[None, :] / tl.maximum(total, 1e-30), d < D)


@launcher
def attend_densely(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """[rows, heads, 1, width] -> the same. The arguments mean what they do for SDPA."""
    (rows, heads, _, width), columns = query.shape, key.shape[2]
    out, block_d = query.new_empty(query.shape), triton.next_power_of_2(width)
    strides = (0, 0, 0)
    if mask is not None:
        mask = (mask.view(torch.uint8) if mask.dtype == torch.bool else mask).expand(rows, heads, 1, columns)
        strides = mask[:, :, 0].stride()  # type: ignore[assignment]
    _attend_densely[(rows, heads)](
        query, key, value, mask, out, query.stride(), key.stride(), value.stride(), *strides, columns, float(scale),
        heads // key.shape[1], width, 16384 // max(64, block_d), block_d, num_warps=8,
    )  # fmt: skip
    return out
