"""Models in transformers, with our attention and experts and without."""

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import tokwren.transformers
from models import left_padded, logprobs, random_model, save

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def errors(actual, expected):
    """The median and 90th percentile of |Δ log-probability|."""
    figures = (actual - expected).abs().quantile(expected.new_tensor([0.5, 0.9])).tolist()
    print("median {:.5f}, 90th percentile {:.5f}".format(*figures))
    return figures


def with_our_attention(family, device="cpu"):
    model = random_model(family).to(device)
    model.set_attn_implementation("tokwren")
    return model


@pytest.mark.parametrize("family", ["gpt-oss", "granite"])
def test_log_probabilities_of_a_left_padded_batch(device, family, tmp_path):
    theirs, batch = save(family, tmp_path).to(device), left_padded(device)
    exact, rounded = (
        logprobs(tokwren.transformers.from_pretrained(tmp_path, dtype=dtype, device=device), batch)
        for dtype in (torch.float32, torch.bfloat16)
    )
    expected = logprobs(theirs, batch)
    assert errors(exact, expected)[1] <= 0.005
    assert errors(rounded, expected)[0] <= 1.5 * errors(logprobs(theirs.bfloat16(), batch), expected)[0]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["gpt-oss", "granite"])
def test_generate(device, family, cache, tmp_path):
    """The window fills on the way."""
    theirs, batch = save(family, tmp_path).to(device), left_padded(device, (30, 4, 17))
    ours = tokwren.transformers.from_pretrained(tmp_path, device=device)
    options = {"max_new_tokens": 14, "do_sample": False, "disable_compile": True, **batch}
    assert torch.equal(ours.generate(cache_implementation=cache, **options), theirs.generate(**options))


@pytest.mark.skipif(torch.__version__ < "2.16", reason="PyTorch 2.11 breaks the graph where a window's mask is built")
def test_a_model_compiles_whole():
    ours, batch = tokwren.transformers.swap_experts(with_our_attention("gpt-oss")), left_padded("cpu")
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(logprobs(compiled, batch), logprobs(ours, batch))


@pytest.mark.parametrize("quantize", [None, "mxfp4"])
def test_swapping_a_loaded_model(quantize, tmp_path):
    model, batch = save("gpt-oss", tmp_path), left_padded("cpu")
    expected, dense_bytes = logprobs(model, batch), 5 * 3 * 96 * 160 * 4
    tokwren.transformers.swap_experts(model, quantize=quantize)
    assert errors(logprobs(model, batch), expected)[1] <= 0.005
    assert (model.model.layers[0].mlp.experts.experts.nbytes < dense_bytes / 6) == bool(quantize)
    with pytest.raises(ValueError, match="cannot be saved"):
        model.save_pretrained(tmp_path / "again")


def test_soft_caps_and_right_padding(device):
    batch = {name: tensor.flip(1) for name, tensor in left_padded(device).items()}
    ours, theirs = with_our_attention("gemma", device), random_model("gemma").to(device)
    assert errors(logprobs(ours, batch), logprobs(theirs, batch))[1] <= 1e-4


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("padding between", {"attention_mask": torch.tensor([[0, 1, 0, 1]])}),
        ("a 4-D mask", {"attention_mask": torch.zeros(1, 1, 4, 4)}),
        ("neither causal", {"position_ids": torch.tensor([[0, 1, 0, 1]]), "use_cache": False}),
        ("neither causal", {"is_causal": False}),
    ],
)
def test_other_masks_are_refused(message, options):
    with pytest.raises(ValueError, match=message):
        with_our_attention("granite")(torch.tensor([[5, 6, 7, 8]]), **options)


def test_training_is_refused():
    for model in (with_our_attention("granite"), tokwren.transformers.swap_experts(random_model("granite"))):
        with pytest.raises(ValueError, match="gradient"):
            model.train()(torch.tensor([[5, 6]]))


def test_absent_experts_are_refused(tmp_path):
    with pytest.raises(ValueError, match="Gemma2ForCausalLM has no dense"):
        tokwren.transformers.swap_experts(random_model("gemma"))
    save("gpt-oss", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.mlp.experts.down_proj_scales"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="lacks model.layers.1.mlp.experts.down_proj_scales"):
        tokwren.transformers.from_pretrained(tmp_path)


PAST_THE_BOUND = pytest.mark.xfail(
    reason="rounding the logits to bf16 takes nearly the whole bound, with or without us"
)


@pytest.mark.granite
@pytest.mark.parametrize(
    ("dtype", "logits"),
    [("float32", "float32"), ("bfloat16", "float32"), pytest.param("bfloat16", "bfloat16", marks=PAST_THE_BOUND)],
)
def test_published_granite(device, dtype, logits):
    texts = [
        "Bread rises because yeast feeds on the sugars in flour and gives off gas, which the gluten traps. A baker who "
        "kneads too little gets a flat loaf, and one who waits too long finds that the dough has collapsed. Salt slows "
        "the yeast and firms the crumb, while steam in the oven keeps the crust soft until the loaf has finished "
        "growing. After that the heat browns it, and the kitchen smells of toast and caramel.",
        "The tide comes in twice a day because the moon pulls harder on the near side of the earth than on the far "
        "side. When the sun lines up with it, the water climbs higher still, and boats that lay on the mud float.",
    ]
    tokenizer = hf.AutoTokenizer.from_pretrained(GRANITE, padding_side="left")
    batch = tokenizer(texts, padding=True, return_tensors="pt").to(device)
    expected = logprobs(hf.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32).to(device), batch)
    ours = tokwren.transformers.from_pretrained(GRANITE, dtype=dtype, device=device)
    if logits != dtype:
        ours.lm_head.forward = lambda x: x.float() @ ours.lm_head.weight.float().T
    median, high = errors(logprobs(ours, batch), expected)
    assert median <= 0.03 and high <= 0.15
    prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)
    assert "Paris" in tokenizer.decode(ours.generate(**prompt, max_new_tokens=5, do_sample=False)[0])
