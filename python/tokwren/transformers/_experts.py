"""Swapping a model's experts for tokwren's."""

from typing import Any, Literal, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.types import Device
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeExperts

import tokwren
import tokwren.distributed


class PublishedExperts(nn.Module):
    """Receives gpt-oss's MXFP4 tensors as they are in its checkpoint."""

    def __init__(self, dense: GptOssExperts) -> None:
        super().__init__()
        self.num_experts, self.alpha, self.limit = dense.num_experts, dense.alpha, dense.limit
        for name in ("gate_up_proj", "down_proj"):
            count, columns, rows = getattr(dense, name).shape
            for part, tail in (("blocks", [16]), ("scales", [])):
                empty = torch.empty(count, rows, columns // 32, *tail, dtype=torch.uint8, device="meta")
                self.register_parameter(f"{name}_{part}", nn.Parameter(empty, requires_grad=False))
        self.gate_up_proj_bias, self.down_proj_bias = dense.gate_up_proj_bias, dense.down_proj_bias


class SwappedExperts(nn.Module):
    """Stands where a model's own experts stood."""

    def __init__(self, experts: tokwren.Experts, first: int, group: dist.ProcessGroup | None) -> None:
        super().__init__()
        self.experts, self.first, self.group = experts, first, group

    def forward(self, hidden_states: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if self.training and hidden_states.requires_grad:
            raise ValueError("tokwren's experts give no gradient, which a model in training mode needs")
        arguments = hidden_states, self.experts, ids.int(), weights
        if self.group is None:
            return tokwren.moe(*arguments)
        return tokwren.distributed.moe(*arguments, first_expert=self.first, group=self.group)

    def state_dict(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("a model with tokwren's experts cannot be saved: its checkpoint would lack them")


def _convert(old: nn.Module, own: slice, quantize: Literal["mxfp4"] | None, device: Device) -> tokwren.Experts:
    def take(*names: str) -> list[Tensor]:
        # A slice would keep the other ranks' experts alive.
        whole = own == slice(0, old.num_experts)
        return [getattr(old, name).detach() if whole else getattr(old, name).detach()[own].clone() for name in names]

    if isinstance(old, GraniteMoeExperts):
        gate_up, down = take("gate_up_proj", "down_proj")
        return tokwren.Experts.from_dense(gate_up, down, activation=tokwren.SILU, quantize=quantize, device=device)
    activation = tokwren.SwiGLU(alpha=old.alpha, low=-old.limit, high=old.limit, offset=1.0, interleaved=True)
    biases = take("gate_up_proj_bias", "down_proj_bias")
    if isinstance(old, PublishedExperts):
        packed = take("gate_up_proj_blocks", "gate_up_proj_scales", "down_proj_blocks", "down_proj_scales")
        return tokwren.Experts.from_mxfp4(*packed, *biases, activation=activation, device=device)
    dense = [weights.mT for weights in take("gate_up_proj", "down_proj")]
    return tokwren.Experts.from_dense(*dense, *biases, activation=activation, quantize=quantize, device=device)


def swap_experts(
    model: nn.Module,
    *,
    quantize: Literal["mxfp4"] | None = None,
    device: Device = None,
    group: dist.ProcessGroup | None = None,
) -> nn.Module:
    """Replaces the experts of a gpt-oss or GraniteMoe model with tokwren's, in place, and returns the model.

    Args:
        quantize: "mxfp4" packs dense experts. That loses nothing of experts that transformers has dequantised.
        device: where the experts go for good; by default, where they are.
        group: shards each layer's experts over these ranks, which must then run the model on the same tokens.
    """
    kinds = GptOssExperts, GraniteMoeExperts, PublishedExperts
    names = [name for name, module in model.named_modules() if isinstance(module, kinds)]
    if not names:
        raise ValueError(
            f"{type(model).__name__} has no dense gpt-oss or GraniteMoe experts to swap; "
            "load an MXFP4 checkpoint with tokwren.transformers.from_pretrained"
        )
    for name in names:
        old = model.get_submodule(name)
        if isinstance(old, GraniteMoeExperts) and old.config.hidden_act not in ("silu", "swish"):
            raise ValueError(f"the experts' activation is {old.config.hidden_act!r}, and tokwren has only SiLU")
        if group is not None and (ranks := dist.get_world_size(group)) > old.num_experts:
            raise ValueError(f"{old.num_experts} experts are too few for {ranks} ranks")
        own = slice(0, old.num_experts) if group is None else tokwren.distributed.shard(old.num_experts, group)
        new = SwappedExperts(_convert(old, own, quantize, device), own.start, group)
        model.set_submodule(name, new.train(old.training))
    return model
