"""MXFP4 as checkpoints hold it: blocks `[..., columns / 32, 16]` and scales `[..., columns / 32]`, both uint8."""

import torch
from torch import Tensor

from . import _native
from ._kernels import shape_of

BLOCK = 32


def weights_shape(op: str, name: str, blocks: Tensor, scales: Tensor) -> tuple[int, ...]:
    """The shape of the weights that two tensors stand for, if they belong together."""
    have, shape = shape_of(op, f"{name}blocks", blocks, 2), shape_of(op, f"{name}scales", scales, 1)
    if have != (want := (*shape, BLOCK // 2)):
        raise ValueError(f"{op}: {name}blocks has shape {list(have)}, but {name}scales calls for {list(want)}")
    if (blocks.dtype, scales.dtype) != (torch.uint8, torch.uint8):
        raise TypeError(f"{op}: {name}blocks and {name}scales are {blocks.dtype} and {scales.dtype}, expected uint8")
    return (*shape[:-1], shape[-1] * BLOCK)


def flat_on_cpu(tensor: Tensor) -> Tensor:
    return tensor.cpu().contiguous().flatten()


def quantize_mxfp4(weights: Tensor) -> tuple[Tensor, Tensor]:
    """The blocks and scales of finite `weights`, whose last axis is a multiple of 32, by the OCP MX rule.

    The work is done on the CPU, and the results are on the device of `weights`.
    """
    *rows, columns = shape_of("quantize", "weights", weights, 1)
    scales = torch.empty(*rows, columns // BLOCK, dtype=torch.uint8, device="cpu")
    blocks = scales.new_empty(*scales.shape, BLOCK // 2)
    _native.quantize(weights.cpu().contiguous(), blocks, scales)
    return blocks.to(weights.device), scales.to(weights.device)


def dequantize_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """The float32 weights that `blocks` and `scales` stand for. The work is done on the CPU."""
    out = torch.empty(weights_shape("dequantize", "", blocks, scales), dtype=torch.float32, device="cpu")
    _native.dequantize(flat_on_cpu(blocks), flat_on_cpu(scales), out)
    return out.to(blocks.device)
