"""vLLM's engine with the plugin and without, each in a process of its own."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")

# One process on loopback, which reports nothing and needs no nvcc.
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


def memory_options(cache_gib: float) -> dict[str, Any]:
    """A cache of a fixed size, so that engines can share a GPU. vLLM then uses the share only to check what is free."""
    return {"kv_cache_memory_bytes": int(cache_gib * 2**30), "gpu_memory_utilization": 0.02}


def plugin_options(model: str) -> dict[str, Any]:
    """All of the plugin that fits the model."""
    from transformers import AutoConfig

    options = {"attention_backend": "CUSTOM"}
    if AutoConfig.from_pretrained(model).model_type == "gpt_oss":
        options["quantization"] = "tokwren"
    return options


def with_engine(work: Callable[[Any], Result], model: str, **options: Any) -> Result:
    """Calls `work` with a new `vllm.LLM`. It and its result must pickle."""
    os.environ.update(ENVIRONMENT)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_start_and_call, work, model, options).result()


def _start_and_call(work: Callable[[Any], Result], model: str, options: dict[str, Any]) -> Result:
    from vllm import LLM

    return work(LLM(model, skip_tokenizer_init=True, **options))
