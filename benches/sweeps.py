"""Print benchmark cases beyond the built-in ones, for `tokwren bench --cases`: options, other shapes and sweeps."""

import json
from itertools import product
from typing import Any

Case = dict[str, Any]

GPT_OSS: Case = {"q_heads": 64, "kv_heads": 8, "head_dim": 64}
LLAMA: Case = {"q_heads": 32, "kv_heads": 8, "head_dim": 128}


def attention() -> list[Case]:
    llama_options: dict[str, Case] = {
        "paged": {},
        **{layout: {"layout": layout} for layout in ("contiguous", "token-major", "key-packed")},
        **{dtype: {"kv_dtype": dtype} for dtype in ("e4m3", "e5m2")},
        "four-queries": {"queries": 4},
        "f32": {"dtype": "float32"},
    }
    gpt_oss_options: dict[str, Case] = {
        "paged": {},
        "sinks": {"sinks": True},
        "e4m3": {"kv_dtype": "e4m3"},
        "soft-cap": {"soft_cap": 50},
        "alibi": {"alibi": True},
        "invariant": {"batch_invariant": True},
    }
    cases = [{"name": f"llama-{name}", "batch": 64, "context": 4096, **LLAMA, **o} for name, o in llama_options.items()]
    cases += [
        {"name": f"gptoss-{n}", "batch": 128, "context": 1024, **GPT_OSS, **o} for n, o in gpt_oss_options.items()
    ]
    cases += [
        {"name": "gptoss-b1-16k-invariant", "batch": 1, "context": 16384, "batch_invariant": True, **GPT_OSS},
        {"name": "chunk", "prompt": 2048, **GPT_OSS},
        {"name": "decoders", "batch": 63, "context": 2048, **GPT_OSS},
        {"name": "chunk-and-decoders", "batch": 63, "context": 2048, "prompt": 2048, **GPT_OSS},
    ]
    heads = [(1, 8, 128), (4, 8, 128), (8, 8, 64), (16, 2, 128)]
    for batch, context, (ratio, kv_heads, dim) in product((1, 3, 20, 72, 256), (64, 700, 8192, 131072), heads):
        if 4 * batch * context * kv_heads * dim <= 10e9:
            shape = {"q_heads": ratio * kv_heads, "kv_heads": kv_heads, "head_dim": dim}
            cases.append({"name": f"sweep-b{batch}-{context}-r{ratio}", "batch": batch, "context": context, **shape})
    return cases


def moe() -> list[Case]:
    def case(name: str, tokens: int, shape: tuple[int, int, int, int]) -> Case:
        sizes = dict(zip(("experts", "top_k", "hidden", "intermediate"), shape, strict=True))
        return {"name": f"{name}-t{tokens}", "tokens": tokens, **sizes, "skewed": name == "skewed"}

    gpt_oss, others = (32, 4, 2880, 2880), {"granite": (32, 8, 1024, 512), "qwen": (128, 8, 2048, 768)}
    return [
        *(case("sweep", tokens, gpt_oss) for tokens in (2, 8, 9, 32, 33, 96, 97, 128, 448, 512, 1024, 4096)),
        *(case("skewed", tokens, gpt_oss) for tokens in (4, 16, 64, 256, 2048)),
        *(case(name, tokens, shape) for name, shape in others.items() for tokens in (1, 16, 256)),
    ]


def softmax() -> list[Case]:
    lengths = (2, 3, 7, 33, 197, 1024, 4099, 50257, 262144, 1048576)
    cases = []
    for (dtype, size), inner, length in product((("float32", 4), ("float16", 2)), (1, 3, 64, 4096), lengths):
        moved = 2 * size * length * inner
        if moved <= 2e9:
            shape = [-(-200_000_000 // moved), length, inner]
            cases.append({"name": f"{dtype}-{length}x{inner}", "dtype": dtype, "shape": shape})
    return cases


def softmax_topk() -> list[Case]:
    return [
        {"name": f"{order}-r{rows}", "dtype": "float32", "rows": rows, "columns": columns, "k": k}
        | ({} if order == "random" else {"order": order})
        for rows, columns, k in ((1, 201088, 256), (16, 128256, 64), (1024, 50257, 128))
        for order in ("random", "ascending", "descending", "equal")
    ]


if __name__ == "__main__":
    print(json.dumps({family.__name__: family() for family in (attention, moe, softmax, softmax_topk)}))
