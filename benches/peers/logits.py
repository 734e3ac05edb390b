"""Softmax over the middle of three axes, and softmax with a sorted top-k. Logits are 3 times a standard normal."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tokwren

from .harness import OURS, Call, Problem, has_vllm_ops, normal


def _makers(x: Tensor, ours: Callable[[Tensor], Any], **others: Callable[[Tensor], Any]) -> dict[str, Any]:
    torch.compiler.reset()
    functions = {OURS: ours, **others, "torch.compile": torch.compile(others["PyTorch"], dynamic=False)}

    def make(function: Callable[[Tensor], Any], _: int) -> Call:
        return partial(function, x.clone())

    return {name: partial(make, function) for name, function in functions.items()}


def softmax(dtype: str, shape: list[int]) -> Problem:
    x = 3 * normal(*shape, dtype=getattr(torch, dtype)).squeeze(2)
    makers = _makers(x, partial(tokwren.softmax, dim=1), PyTorch=lambda x: x.softmax(1))
    return Problem(2 * x.nbytes, makers, comparable=lambda result: result.flatten(1))


def softmax_topk(dtype: str, rows: int, columns: int, k: int) -> Problem:
    x = 3 * normal(rows, columns, dtype=getattr(torch, dtype))

    def router(x: Tensor) -> list[Tensor]:
        out = [x.new_empty(rows, k, dtype=dtype) for dtype in (torch.float32, torch.int32, torch.int32)]
        torch.ops._moe_C.topk_softmax(*out, x, False, None)
        return out

    def comparable(result: list[Tensor]) -> Tensor:
        """The ids' logits stand for them, since the peers break ties in their own ways."""
        return torch.stack([result[0], x.gather(1, result[1].long()).float()])

    others: dict[str, Callable[[Tensor], Any]] = {"PyTorch": lambda x: x.softmax(1, dtype=torch.float32).topk(k)}
    if columns <= 256 and has_vllm_ops("_moe_C*.so"):
        others["vLLM's router"] = router
    return Problem(x.nbytes + 8 * rows * k, _makers(x, partial(tokwren.softmax_topk, k=k), **others), comparable)
