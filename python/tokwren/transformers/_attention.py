"""The attention function, and the mask function that tells it which keys are visible."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, prepare_padding_mask, sliding_window_causal_mask_function

import tokwren


@dataclass(frozen=True)
class Visible:
    """What stands in for a mask: the options of `tokwren.attention` that have its effect."""

    starts: Tensor | None
    lengths: Tensor
    query_positions: Tensor
    window: int | None
    # `generate` may build the mask early, and the model then tests that it is not a 2-D one.
    ndim = 4


def _refuse(what: str) -> ValueError:
    return ValueError(f'attn_implementation="tokwren" cannot express {what}; use "sdpa" or "eager"')


def _same(a: Any, b: Any) -> bool:
    """Whether two mask functions were built alike. Evaluating them instead would take a dense mask, and a wait."""
    if isinstance(b, tuple):
        return isinstance(a, tuple) and len(a) == len(b) and all(map(_same, a, b))
    if not callable(b):
        return type(a) is type(b) and a == b
    if getattr(a, "__code__", None) is not b.__code__:
        return False
    cells = zip(a.__closure__ or (), b.__closure__ or (), strict=True)
    return all(_same(x.cell_contents, y.cell_contents) for x, y in cells)


def _stretch(kept: Tensor) -> tuple[Tensor, Tensor]:
    """Where each row's one run of true values starts and ends."""
    counts = kept.cumsum(1)
    starts = (counts == 0).sum(1, dtype=torch.int32)
    ends = starts + counts[:, -1].int()
    unbroken = ((counts < counts[:, -1:]).sum(1) < ends).all()
    problem = "padding between a sequence's tokens"
    if torch.compiler.is_compiling():
        torch._assert_async(unbroken, f"tokwren cannot express {problem}")
    elif not unbroken:
        raise _refuse(problem)
    return starts, ends


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | Visible | None = None,
    local_size: int | None = None,
    device: torch.device | str = "cpu",
    **_: object,
) -> Visible:
    if isinstance(attention_mask, Visible):
        return attention_mask
    expected = causal_mask_function if local_size is None else sliding_window_causal_mask_function(local_size)
    if not _same(mask_function, expected):
        raise _refuse("this mask, which is neither causal nor a causal window (packed sequences are neither)")
    positions = (torch.arange(q_length, device=device) + (q_offset - kv_offset)).int()
    # A static cache has slots past the last query.
    starts, lengths = None, (positions[-1] + 1).expand(batch_size)
    if attention_mask is not None:
        padding = prepare_padding_mask(attention_mask, kv_length, kv_offset)
        starts, ends = _stretch(padding[:, kv_offset : kv_offset + kv_length].expand(batch_size, -1))
        lengths = lengths.minimum(ends)
    return Visible(starts, lengths, positions.repeat(batch_size), local_size)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, Visible):
        raise _refuse("a 4-D mask, or attention whose mask the model does not build through transformers")
    if dropout or position_bias is not None:
        raise _refuse("dropout" if dropout else "a position bias")
    if module.training and query.requires_grad:
        raise _refuse("a gradient, which a model in training mode needs")
    batch, heads, queries, dim = query.shape
    out = tokwren.attention(
        query.transpose(1, 2).reshape(batch * queries, heads, dim),
        key,
        value,
        starts=attention_mask.starts,
        lengths=attention_mask.lengths,
        query_positions=attention_mask.query_positions,
        window=attention_mask.window,
        scale=scaling,
        soft_cap=softcap,
        sinks=s_aux,
    )
    return out.view(batch, queries, heads, dim), None
