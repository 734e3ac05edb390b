"""Decode attention in bf16, in shuffled pages of 16 in each library's own order. PyTorch has a contiguous cache."""

from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import tokwren

from .harness import CUDA, DEVICE, OURS, Call, Problem, has_vllm_ops, ints, normal

PAGE = 16


def attention(batch: int, context: int, q_heads: int, kv_heads: int, head_dim: int, ragged: bool = False) -> Problem:
    keys = [context // (i + 1 if ragged else 1) for i in range(batch)]
    counts = [-(-length // PAGE) for length in keys]
    pages = torch.randperm(sum(counts), dtype=torch.int32, device=DEVICE)
    table, lengths = torch.nn.utils.rnn.pad_sequence(pages.split(counts), batch_first=True), ints(keys)
    q, (k, v) = normal(batch, q_heads, head_dim), normal(2, len(pages), kv_heads, PAGE, head_dim)

    def ours(_: int) -> Call:
        return partial(tokwren.attention, q.clone(), k.clone(), v.clone(), lengths=lengths, page_table=table)

    def pytorch(backend: SDPBackend, _: int) -> Call:
        own_k, own_v = (half[table].transpose(1, 2).flatten(2, 3)[:, :, :context].contiguous() for half in (k, v))
        queries = q.clone().unsqueeze(2)

        def call() -> Tensor:
            with sdpa_kernel(backend):
                return scaled_dot_product_attention(queries, own_k, own_v, enable_gqa=True).squeeze(2)

        return call

    @cache
    def flash_3_plan() -> tuple[Tensor, Tensor]:
        offsets, absent = ints(range(batch + 1)), [None] * 4
        return offsets, torch.ops._vllm_fa3_C.get_scheduler_metadata(
            batch, 1, context, q_heads, kv_heads, head_dim, head_dim, q.dtype, lengths, offsets, *absent,
            PAGE, 0, True, -1, -1, False, 0, None, 0,
        )  # fmt: skip

    def flash_3(_: int) -> Call:
        tensors, (offsets, plan) = [q.clone(), *(half.transpose(1, 2).contiguous() for half in (k, v))], flash_3_plan()
        return lambda: torch.ops._vllm_fa3_C.fwd(
            *tensors, *[None] * 4, offsets, None, None, None, lengths, 1, context, table, *[None] * 8,
            head_dim**-0.5, True, -1, -1, 0.0, True, plan, 0, None, 0, None, 1, 0, None,
        )[0]  # fmt: skip

    problem = Problem(4 * head_dim * (sum(keys) * kv_heads + batch * q_heads), {OURS: ours})
    if not ragged:
        problem.makers["PyTorch flash"] = partial(pytorch, SDPBackend.FLASH_ATTENTION)
    if not ragged and CUDA:
        problem.makers["cuDNN"] = partial(pytorch, SDPBackend.CUDNN_ATTENTION)
    if has_vllm_ops("vllm_flash_attn/_vllm_fa3_C*.so"):
        problem.makers["FlashAttention-3"] = flash_3
    return problem
