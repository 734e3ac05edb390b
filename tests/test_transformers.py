"""Agreement of log-probabilities with transformers in f32."""

import copy
import math
import os
import subprocess

import numpy as np
import pytest
import torch
import transformers as hf
from gguf import GGMLQuantizationType, quants
from safetensors.torch import load_file, save_file
from support import GRANITE, SMOL, randomize, tokwren
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

TEXT = """A river does not choose its course in the way that a traveller chooses a road. It begins as rain on high \
ground, gathers in gullies, and follows whatever slope it finds. Where the rock is soft the water cuts a wide valley, \
and where it is hard the stream narrows and falls. Over thousands of years the river carries sand and clay down to the \
plain, spreads them in every flood, and so builds the very fields that people later plough.

Towns grew where the water could be crossed. A ford needed only a shallow bed, but a bridge needed stone, money and \
someone to keep it in repair, so the owner charged a toll. Markets formed beside the toll house, then inns, a church \
and a mill. In the nineteenth century the railway followed the same valley, because trains, like rivers, prefer a \
gentle slope. Today the warehouses are flats, the mill is a museum, and on summer evenings children still throw sticks \
from one side of the bridge and run to the other to see whose comes out first."""


def logprobs(model, ids):
    with torch.no_grad():
        logits = model.eval()(torch.tensor([ids])).logits[0, :-1].float()
    return logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]].numpy()


def errors(expected, *arguments):
    """The median and 90th percentile of |Δ log-probability|, on the worse of the chunked and the stepwise path."""
    runs = [np.abs(tokwren("score", *arguments, *path)[0]["logprobs"] - expected) for path in ([], ["--stepwise"])]
    figures = np.percentile(runs, [50, 90], axis=1)
    print(f"median {figures[0].round(5)}, 90th percentile {figures[1].round(5)}")
    return figures.max(axis=1)


def through_mxfp4(weights):
    """The nearest MXFP4 values by the OCP rule, worked out apart from tokwren."""
    blocks = weights.reshape(-1, 32)
    scale = torch.exp2(torch.frexp(blocks.abs().amax(1, keepdim=True)).exponent - 3.0)
    size = (blocks / scale).abs()
    step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    return (((size / step).round() * step).clamp(max=6) * scale).copysign(blocks).reshape(weights.shape)


def quantize_experts(model):
    for parameter in model.parameters():
        if parameter.dim() == 3:
            parameter.data.copy_(through_mxfp4(parameter.data))


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        (SMOL, []),
        pytest.param(GRANITE, [], marks=pytest.mark.granite),
        pytest.param(GRANITE, ["--quantize", "mxfp4"], marks=pytest.mark.granite),
    ],
)
def test_published_weights(name, flags):
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if flags:
        quantize_experts(model)
    expected = logprobs(model, hf.AutoTokenizer.from_pretrained(name)(TEXT).input_ids)
    median, high = errors(expected, "--model", name, "--text", TEXT, *flags)
    assert median <= 0.03 and high <= 0.15


SIZES = {"vocab_size": 301, "hidden_size": 96, "num_hidden_layers": 3, "intermediate_size": 160, "pad_token_id": 0}
HEADS = {"num_attention_heads": 6, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e3, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# Over the published original context of 4,096, a rounded range would need thousands of tokens to show.
YARN = {"rope_type": "yarn", "rope_theta": 15e4, "factor": 32.0, "truncate": False}
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(
        **SIZES, **HEADS, attention_bias=True, mlp_bias=True,
        rope_parameters=LLAMA3 | {"original_max_position_embeddings": 128},
    ),
    "granite": lambda: hf.GraniteMoeConfig(
        **SIZES, **HEADS, **EXPERTS, tie_word_embeddings=True,
        embedding_multiplier=3.0, attention_multiplier=0.2, residual_multiplier=0.6, logits_scaling=0.7,
    ),
    "gpt-oss": lambda: hf.GptOssConfig(
        **SIZES, **HEADS, **EXPERTS, head_dim=40, sliding_window=37, max_position_embeddings=8192,
        rope_parameters=YARN | {"original_max_position_embeddings": 256},
    ),
    "gpt-oss-one-kv-head": lambda: hf.GptOssConfig(
        **SIZES | {"hidden_size": 160, "intermediate_size": 32}, num_attention_heads=7, num_key_value_heads=1,
        head_dim=24, sliding_window=16, num_local_experts=37, num_experts_per_tok=3,
    ),
    "gpt-oss-wide": lambda: hf.GptOssConfig(
        **SIZES | {"hidden_size": 544, "intermediate_size": 96, "num_hidden_layers": 2}, **HEADS,
        head_dim=64, sliding_window=128, num_local_experts=4, num_experts_per_tok=4,
    ),
}  # fmt: skip
IDS = np.random.default_rng(0).integers(3, 301, 330).tolist()


def assert_agrees(model, folder, *flags):
    flags, expected = ["--model", folder, "--token-ids", ",".join(map(str, IDS)), *flags], logprobs(model, IDS)
    assert errors(expected, *flags, "--kv-dtype", "f32")[1] <= 0.005, "not exact"
    assert errors(expected, *flags)[0] <= 1.5 * np.median(np.abs(logprobs(model.bfloat16(), IDS) - expected))


@pytest.mark.parametrize("family", CONFIGS)
def test_random_sharded_checkpoint(family, tmp_path):
    model = randomize(CONFIGS[family]())
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    assert_agrees(model, tmp_path)


@pytest.mark.parametrize("fault", ["window-longer", "window-shorter", "sink-twice", "yarn-rounded"])
def test_a_small_fault_would_show(fault, tmp_path):
    """The fault is put into the reference, which is as far from a right engine as the other way round."""
    config = CONFIGS["gpt-oss"]()
    randomize(config).save_pretrained(tmp_path)
    config = copy.deepcopy(config)
    config.sliding_window += {"window-longer": 1, "window-shorter": -1}.get(fault, 0)
    config.rope_parameters["truncate"] = fault == "yarn-rounded"
    faulty = randomize(config)
    for layer in faulty.model.layers:
        layer.self_attn.sinks.data += math.log(2 if fault == "sink-twice" else 1)
    with pytest.raises(AssertionError, match="not exact"):
        assert_agrees(faulty, tmp_path)


def test_quantized_at_load(tmp_path):
    model = randomize(CONFIGS["granite"]())
    model.save_pretrained(tmp_path)
    quantize_experts(model)
    assert_agrees(model, tmp_path, "--quantize", "mxfp4")


def test_published_mxfp4_format(tmp_path):
    model = randomize(CONFIGS["gpt-oss"]())
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name, parameter in model.named_parameters():
        if parameter.dim() == 3:
            experts, columns, rows = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            parameter.data.copy_(convert_moe_packed_tensors(blocks, scales))
    save_file(tensors, tmp_path / "model.safetensors")
    assert_agrees(model, tmp_path)


def test_unpacking_matches_transformers_and_gguf():
    scales = torch.arange(253, dtype=torch.uint8).repeat_interleave(16).reshape(1, -1, 1)
    blocks = torch.arange(256, dtype=torch.uint8).repeat(253).reshape(1, -1, 1, 16)
    packed = blocks.numpy().tobytes() + scales.numpy().tobytes()
    ours = np.frombuffer(subprocess.check_output(os.environ["TOKWREN_DEQUANTIZE"], input=packed), np.float32)

    theirs = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT.flatten().numpy()
    assert ours.tobytes() == theirs.tobytes()
    # GGUF has a block's first 16 weights in the low nibbles, and it has no negative zero.
    codes = torch.stack([blocks & 15, blocks >> 4], -1).reshape(-1, 32)
    gguf = torch.cat([scales.reshape(-1, 1), codes[:, :16] | codes[:, 16:] << 4], 1).numpy()
    assert (ours + 0).tobytes() == quants.dequantize(gguf, GGMLQuantizationType.MXFP4).tobytes()
