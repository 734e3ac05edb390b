"""vLLM's log-probabilities with the plugin and without, with graphs on and off, on a batch of mixed lengths.

    python3 -m benches.vllm_agreement                                        # a small random gpt-oss
    python3 -m benches.vllm_agreement HuggingFaceTB/SmolLM2-135M-Instruct

Each engine scores the prompts and its own answers, and transformers then scores the same tokens in float32. The
plugin's median distance from that may be 1.5 times that of transformers' own bfloat16. Otherwise the exit status is 1.
"""

import argparse
import itertools
import json
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from benches.vllm_engines import memory_options, plugin_options, with_engine
from safetensors.torch import load_file, save_file
from torch import Tensor

import tokwren

PROMPT_LENGTHS = [2, 17, 64, 150, 411]
NEW_TOKENS = 48
# Shorter than the longest prompt, which is then read in chunks beside the others' decoding.
STEP_TOKENS = 256
BOUND = 1.5
CACHE_GIB = 0.25
# On an H100, the Triton kernels that vLLM 0.24 prefers give NaN for the small model.
OWN_OPTIONS = {"moe_backend": "marlin"}
SMALL_GPT_OSS = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 320,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "num_local_experts": 8,
    "num_experts_per_tok": 4,
    "sliding_window": 37,
}


@dataclass
class Answer:
    """`logprobs` has one for each token but the first."""

    tokens: list[int]
    prompt_length: int
    logprobs: list[float]


def write_small_gpt_oss(folder: Path) -> Any:
    """Writes a checkpoint in the published form, and returns transformers' float32 model with the same weights."""
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(hf.GptOssConfig(**SMALL_GPT_OSS), attn_implementation="eager")
    published = {}
    for name, parameter in model.named_parameters():
        # A spread of 0.1 shows a wrong window, as the usual 0.02 does not.
        spread = 1.0 if "sinks" in name else 0.1
        mean = 1.0 if "norm" in name else 0.0
        parameter.data.copy_(torch.normal(mean, spread, parameter.shape).bfloat16())
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            published[name] = tokwren.quantize_mxfp4(parameter.data.mT)
            parameter.data.copy_(tokwren.dequantize_mxfp4(*published[name]).mT)
    model.save_pretrained(folder)

    tensors = {name: tensor.bfloat16() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name, (blocks, scales) in published.items():
        del tensors[name]
        tensors[f"{name}_blocks"] = blocks
        tensors[f"{name}_scales"] = scales
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config |= {"dtype": "bfloat16", "quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    return model.eval()


def random_prompts(vocabulary: int) -> list[list[int]]:
    generator = random.Random(0)
    return [generator.choices(range(vocabulary), k=length) for length in PROMPT_LENGTHS]


def answer(llm: Any, prompts: list[list[int]]) -> list[Answer]:
    from vllm import SamplingParams

    sampling = SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0, prompt_logprobs=0, detokenize=False)
    answers = []
    for output in llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False):
        tokens = [*output.prompt_token_ids, *output.outputs[0].token_ids]
        choices = [*output.prompt_logprobs[1:], *output.outputs[0].logprobs]
        logprobs = [choice[token].logprob for token, choice in zip(tokens[1:], choices, strict=True)]
        answers.append(Answer(tokens, len(output.prompt_token_ids), logprobs))
    return answers


@torch.no_grad()
def score(model: Any, tokens: list[int]) -> Tensor:
    """The log-probability of each token but the first."""
    ids = torch.tensor([tokens], device=model.device)
    of_all_tokens = model(ids).logits[0, :-1].float().log_softmax(-1)
    return of_all_tokens.gather(1, ids[0, 1:, None]).flatten().cpu()


def distances(answers: list[Answer], exact: Any, rounded: Any) -> dict[str, tuple[float, float]]:
    """For prompts and for decoded tokens, the median distance from `exact` of the engine and of `rounded`."""
    truth = torch.cat([score(exact, one.tokens) for one in answers])
    of_rounded = (torch.cat([score(rounded, one.tokens) for one in answers]) - truth).abs()
    of_engine = (torch.cat([torch.tensor(one.logprobs) for one in answers]) - truth).abs()
    in_prompt = torch.cat([torch.arange(1, len(one.tokens)) < one.prompt_length for one in answers])
    parts = {"prompt": in_prompt, "decode": ~in_prompt}
    return {name: (of_engine[part].median().item(), of_rounded[part].median().item()) for name, part in parts.items()}


def compare(model: str, exact: Any) -> bool:
    """Prints a table, and says whether the plugin is within the bound."""
    rounded = deepcopy(exact)
    # The rotary tables are buffers, and stay in float32 as they do when transformers loads a model.
    for parameter in rounded.parameters():
        parameter.data = parameter.data.bfloat16()
    work = partial(answer, prompts=random_prompts(exact.config.vocab_size))
    shared = {"dtype": "bfloat16", "max_model_len": 512, "max_num_seqs": 8, "max_num_batched_tokens": STEP_TOKENS}
    shared |= memory_options(CACHE_GIB)

    # Starting takes most of an engine's time, so they run side by side.
    engines = {}
    with ThreadPoolExecutor() as pool:
        for plugin, graphs in itertools.product([False, True], repeat=2):
            options = shared | (plugin_options(model) if plugin else OWN_OPTIONS)
            engines[plugin, graphs] = pool.submit(with_engine, work, model, enforce_eager=not graphs, **options)

    rows = ["| Plugin | Graphs | Tokens | vLLM | transformers' bf16 | Ratio |", "|---|---|---|--:|--:|--:|"]
    agrees = True
    for (plugin, graphs), engine in engines.items():
        for part, (ours, theirs) in distances(engine.result(), exact, rounded).items():
            rows.append(f"| {plugin} | {graphs} | {part} | {ours:.4f} | {theirs:.4f} | {ours / theirs:.2f}× |")
            if plugin and not ours <= BOUND * theirs:
                agrees = False
    print("\n".join(rows))
    return agrees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", help="a folder or a name on the hub, of a model that is not quantised")
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder:
        if model is None:
            model = folder
            exact = write_small_gpt_oss(Path(folder))
        else:
            exact = hf.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
        if not compare(model, exact):
            sys.exit(f"the plugin is more than {BOUND} times as far from float32 as transformers' bfloat16 is")


if __name__ == "__main__":
    main()
