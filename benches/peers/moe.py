"""gpt-oss's expert layer, from f32 router logits to the summed bf16 output, with uniformly random routing."""

import sys
from collections.abc import Callable
from copy import deepcopy
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

import tokwren

from .harness import DEVICE, OURS, Problem, has_vllm_ops, normal, vllm_path

Layer = Callable[[Tensor], Tensor]


class Published(NamedTuple):
    blocks: Tensor
    scales: Tensor
    bias: Tensor

    @classmethod
    def random(cls, experts: int, rows: int, columns: int) -> "Published":
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8, device=DEVICE)
        return cls(blocks, torch.randint_like(blocks[..., 0], 118, 123).contiguous(), normal(experts, rows))


@lru_cache(maxsize=1)
def _weights(experts: int, hidden: int, intermediate: int) -> tuple[Published, Published, tokwren.Experts]:
    up, down = Published.random(experts, 2 * intermediate, hidden), Published.random(experts, hidden, intermediate)
    return up, down, tokwren.Experts.from_mxfp4(up.blocks, up.scales, down.blocks, down.scales, up.bias, down.bias)


def marlin_layout(matrix: Published, rows: int, columns: int) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, bias and scales, padded to a size and put in the order of Marlin's mma fragments."""
    experts, have_rows, have_blocks = matrix.scales.shape
    more = 0, columns // 32 - have_blocks, 0, rows - have_rows
    # A row is (group, tile, half, lane), and a column is (step, half, lane, nibble).
    codes = pad(matrix.blocks, (0, 0, *more)).view(experts, rows // 64, 4, 2, 8, columns // 16, 2, 4)
    first, second = codes.unbind(6)
    codes = torch.stack([first & 15 | second << 4, first >> 4 | second & 240], -1).permute(0, 5, 1, 4, 6, 2, 7, 3)
    scales = pad(matrix.scales, more).view(experts, rows // 64, 2, 2, 2, 8, -1).permute(0, 6, 1, 5, 2, 4, 3)
    bias = pad(matrix.bias, more[2:]).view(experts, -1, 4, 4, 2).transpose(2, 3)
    return (
        codes.reshape(experts, columns // 16, -1).view(torch.int32),
        bias.reshape(experts, rows),
        scales.reshape(experts, -1, rows).view(torch.float8_e8m0fnu),
    )


@torch.compile(dynamic=False)
def _swiglu(x: Tensor) -> Tensor:
    gate, up = x[:, ::2].clamp(max=7), x[:, 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def _marlin(x: Tensor, top_k: int, up: Published, down: Published) -> Layer:
    """With the padding and block size that vLLM chooses."""
    from vllm.scalar_type import scalar_types

    (tokens, hidden), experts, ops = x.shape, len(up.bias), torch.ops._moe_C
    wide, inner = -(-hidden // 256) * 256, -(-down.scales.shape[2] // 4) * 128
    first, second = marlin_layout(up, 2 * inner, wide), marlin_layout(down, wide, inner)
    x, locks, slots = pad(x, (0, wide - hidden)), x.new_zeros(4096, dtype=torch.int32), tokens * top_k
    block = next((size for size in (8, 16, 32, 48) if slots / experts / size < 0.9), 64)
    room, new = slots + min(slots, experts) * (block - 1), locks.new_empty

    def layer(logits: Tensor) -> Tensor:
        gates, ids = logits.new_empty(tokens, top_k), new(tokens, top_k)
        groups = new(room), new(-(-room // block)), new(1)
        ops.topk_softmax(gates, ids, new(tokens, top_k), logits, True, None)
        ops.moe_align_block_size(ids, experts, block, *groups, None)

        def product(a: Tensor, matrix: tuple[Tensor, ...], fan_out: int, weigh: bool) -> Tensor:
            return ops.moe_wna16_marlin_gemm(
                a, None, *matrix, *[None] * 5, locks, *groups, gates, block, fan_out, weigh,
                scalar_types.float4_e2m1f.id, len(a), matrix[1].shape[1], a.shape[1], True, False, True, False,
                -1, -1, -1,
            )  # fmt: skip

        outputs = product(_swiglu(product(x, first, top_k, False)), second, 1, True)
        return outputs.view(tokens, top_k, wide).sum(1)[:, :hidden]

    return layer


def _triton(x: Tensor, top_k: int, up: Published, down: Published) -> Layer:
    """OpenAI's kernels, set up as vLLM does on Hopper."""
    from triton_kernels import matmul_ogs as mm
    from triton_kernels import routing, swiglu, tensor
    from triton_kernels.tensor_details import layout

    mm.update_opt_flags_constraints({"split_k": 1})
    value_layout, value_options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    scale_layout, scale_options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8)

    def product(matrix: Published) -> Callable[..., Any]:
        values = tensor.wrap_torch_tensor(matrix.blocks.flatten(2).clone().mT, dtype=tensor.FP4)
        scales = tensor.wrap_torch_tensor(matrix.scales.clone().mT)
        values, bias = tensor.convert_layout(values, value_layout, **value_options), matrix.bias.float()
        precision = mm.PrecisionConfig(weight_scale=tensor.convert_layout(scales, scale_layout, **scale_options))
        return lambda a, route, **options: mm.matmul_ogs(a, values, bias, route, precision_config=precision, **options)

    first, second = product(up), product(down)
    activation = mm.FusedActivation(mm.FnSpecs("swiglu", swiglu.swiglu_fn, ("alpha", "limit")), (1.702, 7.0), 2)

    def layer(logits: Tensor) -> Tensor:
        route, gather, scatter = routing.routing(logits, top_k)
        activated = first(x, route, gather_indx=gather, fused_activation=activation)
        return second(activated, route, scatter_indx=scatter, gammas=route.gate_scal)

    return layer


@cache
def _has_triton_kernels() -> bool:
    if path := vllm_path("third_party/triton_kernels"):
        sys.path.append(str(path.parent))  # they import themselves by their own name
    return path is not None


def moe(tokens: int, experts: int, top_k: int, hidden: int, intermediate: int) -> Problem:
    (up, down, packed), x = _weights(experts, hidden, intermediate), normal(tokens, hidden)
    touched, each = experts * (1 - (1 - top_k / experts) ** tokens), 3 * hidden * intermediate
    problem = Problem(int(touched * each * 17 / 32), {}, flops=2 * each * tokens * top_k, least_calls=16)
    logits = normal(problem.calls(), tokens, experts, dtype=torch.float32)

    def add(name: str, build: Callable[[], Layer]) -> None:
        """Few copies of the weights serve all the calls, whose routing differs."""
        copy = cache(lambda _: build())
        problem.makers[name] = lambda index: partial(copy(index % problem.copies()), logits[index].clone())

    add(OURS, lambda: partial(tokwren.moe_from_logits, x, deepcopy(packed), top_k=top_k))
    if has_vllm_ops("_moe_C*.so"):
        add("Marlin", partial(_marlin, x, top_k, up, down))
    if _has_triton_kernels():
        add("Triton", partial(_triton, x, top_k, up, down))
    return problem
