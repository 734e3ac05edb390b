"""Write a GGUF file of random weights, at the shapes and in the formats of one of `tokwren bench`'s models.

pip install gguf numpy
python3 benches/llama_cpp_model.py granite granite.gguf        # 0.9 GB; gpt-oss-20b takes 13.8 GB
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass

import gguf
import numpy as np
from numpy.typing import NDArray

F32, BF16, MXFP4 = gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.BF16, gguf.GGMLQuantizationType.MXFP4
LAYERS, EXPERTS, KV_HEADS, HEAD_DIM = 24, 32, 8, 64

Tensor = tuple[str, tuple[int, ...], gguf.GGMLQuantizationType]


@dataclass(frozen=True)
class Model:
    architecture: str
    hidden: int
    intermediate: int
    top_k: int
    q_heads: int
    vocabulary: int

    @property
    def is_gpt_oss(self) -> bool:
        return self.architecture == "gpt-oss"

    def tensors(self) -> Iterator[Tensor]:
        hidden, inner, queries, keys = self.hidden, self.intermediate, self.q_heads * HEAD_DIM, KV_HEADS * HEAD_DIM
        products: list[Tensor] = [
            ("attn_q", (queries, hidden), BF16),
            ("attn_k", (keys, hidden), BF16),
            ("attn_v", (keys, hidden), BF16),
            ("attn_output", (hidden, queries), BF16),
            ("ffn_gate_inp", (EXPERTS, hidden), F32),
            ("ffn_gate_exps", (EXPERTS, inner, hidden), MXFP4),
            ("ffn_up_exps", (EXPERTS, inner, hidden), MXFP4),
            ("ffn_down_exps", (EXPERTS, hidden, inner), MXFP4),
        ]
        yield "token_embd.weight", (self.vocabulary, hidden), BF16
        for layer in range(LAYERS):
            for norm in ("attn_norm", "post_attention_norm" if self.is_gpt_oss else "ffn_norm"):
                yield f"blk.{layer}.{norm}.weight", (hidden,), F32
            for name, shape, kind in products:
                yield f"blk.{layer}.{name}.weight", shape, kind
                if self.is_gpt_oss:
                    yield f"blk.{layer}.{name}.bias", shape[:-1], F32
            if self.is_gpt_oss:
                yield f"blk.{layer}.attn_sinks.weight", (self.q_heads,), F32
        yield "output_norm.weight", (hidden,), F32
        if self.is_gpt_oss:
            yield "output.weight", (self.vocabulary, hidden), BF16


MODELS = {
    "granite": Model("granitemoe", hidden=1024, intermediate=512, top_k=8, q_heads=16, vocabulary=49_155),
    "gpt-oss-20b": Model("gpt-oss", hidden=2880, intermediate=2880, top_k=4, q_heads=64, vocabulary=201_088),
}


def random_bytes(rng: np.random.Generator, tensor: Tensor) -> NDArray[np.uint8]:
    name, shape, kind = tensor
    if kind == MXFP4:
        blocks = rng.integers(256, size=(int(np.prod(shape)) // 32, 17), dtype=np.uint8)
        blocks[:, 0] = 119  # the scale, 2⁻⁸
        return blocks
    values = np.ones(shape, np.float32) if "norm" in name else rng.standard_normal(shape, np.float32) / 50
    return (values if kind == F32 else (values.view(np.uint32) >> 16).astype(np.uint16)).view(np.uint8)


def write(model: Model, path: str) -> None:
    writer = gguf.GGUFWriter(path, model.architecture)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(model.vocabulary)
    writer.add_context_length(1 << 17)
    writer.add_block_count(LAYERS)
    writer.add_embedding_length(model.hidden)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_head_count(model.q_heads)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_DIM)
    writer.add_value_length(HEAD_DIM)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(model.top_k)
    writer.add_feed_forward_length(model.intermediate)
    writer.add_expert_feed_forward_length(model.intermediate)
    if model.is_gpt_oss:
        writer.add_sliding_window(128)
    else:
        writer.add_logit_scale(6.0)

    # The table of contents goes first, so that one tensor at a time is in memory.
    for name, shape, kind in model.tensors():
        byte_shape = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), int(np.prod(byte_shape)), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for tensor in model.tensors():
        writer.write_tensor_data(random_bytes(rng, tensor))
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("path")
    arguments = parser.parse_args()
    write(MODELS[arguments.model], arguments.path)
