"""Models that use transformers' experts interface, with `experts_implementation="tokwren"` and with `swap_experts`."""

from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.functional import gelu, rms_norm, silu
from transformers.integrations.moe import use_experts_implementation

import tokwren.transformers
from models import compiled_whole, left_padded, logprobs, random_model, save
from reference import assert_same
from tokwren.transformers import swap_experts

FAMILIES = pytest.mark.parametrize("family", ["qwen3-moe", "mixtral", "olmoe"])
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def with_our_experts(family, device="cpu", layers=2):
    model = random_model(family, layers).to(device)
    model.set_experts_implementation("tokwren")
    return model


@FAMILIES
def test_generate(device, family, tmp_path):
    theirs = save(family, tmp_path).to(device)
    batch = left_padded(device, lengths=(12, 4, 7))
    options = {"max_new_tokens": 8, "do_sample": False, **batch}
    expected = theirs.generate(**options)
    registered = hf.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="tokwren").to(device)
    swapped = tokwren.transformers.from_pretrained(tmp_path, device=device)
    for ours in (registered, swapped):
        assert torch.equal(ours.generate(**options), expected)
        torch.testing.assert_close(logprobs(ours, batch), logprobs(theirs, batch), **CLOSE)
        assert ours.num_parameters() == theirs.num_parameters()


@FAMILIES
def test_a_model_compiles_whole(device, family):
    ours = with_our_experts(family, device, layers=1)
    theirs = random_model(family, layers=1).to(device)
    batch = left_padded(device, lengths=(12, 4))
    torch.testing.assert_close(logprobs(compiled_whole(ours), batch), logprobs(theirs, batch), **CLOSE)


@pytest.mark.parametrize("family", ["mixtral", "gpt-oss"])
def test_weights_that_change_or_move_are_noticed(device, family):
    ours = with_our_experts(family, device)
    theirs = random_model(family).to(device)
    batch = left_padded(device)
    logprobs(ours, batch)

    # Neither of these raises a parameter's version.
    for model in (ours, theirs):
        experts = model.model.layers[0].mlp.experts
        experts.gate_up_proj.data.mul_(-1)
        experts.down_proj.data = experts.down_proj.data.flip(0)
    expected = logprobs(theirs, batch)
    torch.testing.assert_close(logprobs(ours, batch), expected, **CLOSE)

    their_error = (logprobs(theirs.bfloat16(), batch) - expected).abs().median()
    assert (logprobs(ours.bfloat16(), batch) - expected).abs().median() <= 1.5 * their_error


def test_transposed_weights_stay_the_models_own(tmp_path):
    model = with_our_experts("gpt-oss")
    weights = deepcopy(model.state_dict())
    ids = torch.tensor([[5, 6, 7]])
    with torch.inference_mode():
        model(ids)
    model.save_pretrained(tmp_path)
    assert_same(type(model).from_pretrained(tmp_path).state_dict(), weights)

    model.set_experts_implementation("eager")
    model(ids).logits.sum().backward()
    assert model.model.layers[0].mlp.experts.down_proj.grad.any()


def test_gradients_are_refused():
    model = with_our_experts("mixtral")
    ids = torch.tensor([[5, 6]])
    with pytest.raises(ValueError, match="gradient"):
        model.train()(ids)

    # Nothing but the experts' own weights leads to the product.
    model.eval().requires_grad_(False)
    model.model.layers[-1].mlp.experts.gate_up_proj.requires_grad_()
    with pytest.raises(RuntimeError, match="tokwren's expert_product has no gradient"):
        model(ids).logits.sum().backward()


def test_the_last_router_can_be_trained(device):
    """Its gradient needs the experts' results, but does not pass through them."""
    gradients = []
    for model in (with_our_experts("olmoe", device), random_model("olmoe").to(device)):
        router = model.requires_grad_(False).model.layers[-1].mlp.gate.weight.requires_grad_()
        model(torch.tensor([[5, 6, 7]], device=device)).logits.sum().backward()
        gradients.append(router.grad)
    torch.testing.assert_close(*gradients, **CLOSE)


COUNT = 4
HIDDEN = 24
INTERMEDIATE = 40
TOKENS = 7
SLOTS = 3


def layer(gate=None, norm=False, **flags):
    """Experts with the interface's flags and any gate, which transformers' `batched_mm` can run as a reference."""

    class Experts(nn.Module):
        num_experts = COUNT
        alpha = 1.3
        limit = 0.8

        def __init__(self, config):
            super().__init__()
            self.act_fn = silu
            if flags.get("has_gate", True):
                self.add_matrix("gate_up_proj", 2 * INTERMEDIATE, HIDDEN)
            else:
                self.add_matrix("up_proj", INTERMEDIATE, HIDDEN)
            self.add_matrix("down_proj", HIDDEN, INTERMEDIATE)

        def add_matrix(self, name, rows, columns):
            shape = (columns, rows) if flags.get("is_transposed") else (rows, columns)
            self.register_parameter(name, nn.Parameter(0.2 * torch.randn(COUNT, *shape)))
            if flags.get("has_bias"):
                self.register_parameter(f"{name}_bias", nn.Parameter(torch.randn(COUNT, rows)))

        def _apply_post_expert_norm(self, rows, ids):
            shifts = torch.arange(COUNT, device=rows.device)
            return rms_norm(rows, (HIDDEN,)) + shifts[ids, None]

    if gate is not None:
        Experts._apply_gate = gate
    if norm:
        flags["has_post_expert_norm"] = True
    return use_experts_implementation(Experts, **flags)(SimpleNamespace(_experts_implementation="tokwren")).eval()


def clamped(experts, rows):
    gate, up = rows.chunk(2, -1)
    return silu(gate.clamp(max=experts.limit)) * up.clamp(-experts.limit, experts.limit)


def clamped_afterwards(experts, rows):
    gate, up = rows.chunk(2, -1)
    return silu(gate).clamp(max=experts.limit) * up.clamp(-experts.limit, experts.limit)


def steep(experts, rows):
    gate, up = rows.chunk(2, -1)
    gate = gate.clamp(max=experts.limit)
    return gate * torch.sigmoid(experts.alpha * gate) * (1 + up.clamp(-experts.limit, experts.limit))


def in_turn(_, rows):
    return silu(rows[:, ::2]) * rows[:, 1::2]


def up_first(_, rows):
    return rows[:, : rows.shape[1] // 2] * silu(rows[:, rows.shape[1] // 2 :])


def with_gelu(_, rows):
    gate, up = rows.chunk(2, -1)
    return gelu(gate) * up


def routed(device):
    """Tokens, ids and weights. As under expert parallelism, the id `COUNT` marks another rank's expert."""
    ids = torch.arange(TOKENS * SLOTS, device=device).view(TOKENS, SLOTS) % (COUNT + 1)
    return torch.randn(TOKENS, HIDDEN, device=device), ids, torch.rand(TOKENS, SLOTS, device=device)


# Each with the reason for which `swap_experts` refuses it, if it does.
LAYERS = {
    "plain": ({}, None),
    "biases": ({"has_bias": True}, None),
    "transposed": ({"is_transposed": True}, None),
    "interleaved": ({"gate": in_turn, "is_concatenated": False, "has_bias": True}, None),
    "clamped": ({"gate": clamped}, None),
    "steep": ({"gate": steep, "is_transposed": True, "has_bias": True}, None),
    "clamped afterwards": ({"gate": clamped_afterwards}, "no tokwren.SwiGLU"),
    "up first": ({"gate": up_first}, "no tokwren.SwiGLU"),
    "gelu": ({"gate": with_gelu}, "no tokwren.SwiGLU"),
    "no gate": ({"has_gate": False, "is_transposed": True, "has_bias": True}, "no gate"),
    "norm": ({"norm": True}, "a norm follows each expert"),
}


@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_every_kind_of_layer_is_right_or_refused(device, name):
    options, refusal = LAYERS[name]
    experts = layer(**options).to(device)
    theirs = deepcopy(experts)
    theirs.config._experts_implementation = "batched_mm"
    theirs._is_expert_parallel = True
    arguments = routed(device)
    x, ids, weights = arguments
    expected = theirs(x, ids, weights * (ids < COUNT))
    torch.testing.assert_close(experts(*arguments), expected, **CLOSE)

    model = nn.Sequential(experts)
    if refusal is None:
        torch.testing.assert_close(swap_experts(model)[0](*arguments), expected, **CLOSE)
    else:
        with pytest.raises(ValueError, match=f'{refusal}; experts_implementation="tokwren"'):
            swap_experts(model)


@torch.no_grad()
def test_transposed_weights_compile_after_one_call(device):
    experts = layer(is_transposed=True).to(device)
    arguments = routed(device)
    with pytest.raises(RuntimeError, match="run the model once before it is compiled"):
        compiled_whole(experts)(*arguments)
    expected = experts(*arguments)
    torch.testing.assert_close(compiled_whole(experts)(*arguments), expected)
