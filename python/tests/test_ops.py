"""Every argument reaches its op. The kernels themselves are the conformance suite's business."""

import pytest
import torch

import reference
import tokwren
from reference import Layer, assert_near, ints, normal

BF16 = torch.bfloat16


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16])
def test_softmax_of_a_view(device, dim, dtype):
    x = normal(5, 9, 40, device=device, dtype=dtype)[1:, :, 3:].transpose(0, 1)
    torch.testing.assert_close(tokwren.softmax(x, dim), x.softmax(dim))


def test_padded_and_logarithmic_softmax(device):
    x = normal(2, 197, 3, device=device)
    torch.testing.assert_close(tokwren.softmax(x, 1, log=True), x.log_softmax(1))
    padded = torch.nn.functional.pad(x.softmax(1), (0, 0, 0, 27))
    torch.testing.assert_close(tokwren.softmax(x, 1, pad_to=224), padded)


def test_top_k_of_the_last_token(device):
    logits = normal(3, 2, 50257, device=device)[:, -1]
    top = (logits / 0.7).softmax(-1).topk(9)
    probabilities, ids = tokwren.softmax_topk(logits, 9, temperature=0.7)
    torch.testing.assert_close((probabilities, ids), (top.values, top.indices.int()))
    renormalized, _ = tokwren.softmax_topk(logits, 9, temperature=0.7, renormalize=True)
    torch.testing.assert_close(renormalized, top.values / top.values.sum(1, keepdim=True))


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize(
    ("name", "value", "shares"),
    [
        ("temperature", 1.0, [0.1, 0.4, 0.2, 0.3]),
        ("temperature", 0.0, [0, 1, 0, 0]),
        ("top_k", 3, [0, 4 / 9, 2 / 9, 3 / 9]),
        ("top_p", 0.6, [0, 4 / 7, 0, 3 / 7]),
        ("min_p", 0.6, [0, 4 / 7, 0, 3 / 7]),
    ],
)
def test_sampling(device, per_row, name, value, shares):
    rows = 4000
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3], device=device).log().expand(rows, -1)
    if per_row:
        value = torch.full([rows], value, dtype=torch.int32 if name == "top_k" else torch.float32, device=device)
    seeds = torch.arange(rows, device=device) - 9
    ids = tokwren.sample(logits, seeds=seeds, positions=ints([7] * rows, device), **{name: value})
    assert (ids.bincount(minlength=4) / rows).tolist() == pytest.approx(shares, rel=0.15)


def test_ragged_attention_over_written_pages(device):
    lengths, queries, starts = [40, 7, 21], [1, 7, 3], [5, 0, 0]
    table = ints(torch.randperm(9).view(3, 3), device)
    k, v = torch.full((9, 2, 16, 2, 64), torch.nan, device=device).transpose(2, 3).unbind(1)
    contexts = [normal(2, length, 2, 64, device=device) for length in lengths]
    for pages, context in zip(table, contexts, strict=True):
        places = torch.arange(context.shape[1], device=device)
        tokwren.write_cache(*context, k, v, ints(pages[places // 16] * 16 + places % 16, device))
    q = normal(11, 10, 64, device=device)[:, :6]
    heads = {"sinks": normal(6, device=device), "alibi_slopes": normal(6, device=device, spread=0.1)}
    options = {"scale": 0.2, "window": 37, "soft_cap": 3.0, **heads}
    out, lse = tokwren.attention(
        q, k, v, lengths=ints(lengths, device), page_table=table, query_offsets=ints([0, 1, 8, 11], device),
        starts=ints(starts, device), max_queries=7, return_lse=True, **options,
    )  # fmt: skip
    each = zip(q.split(queries), contexts, starts, strict=True)
    expected = [reference.attention(q, *kv.transpose(1, 2), start=start, **options) for q, kv, start in each]
    assert_near(out, torch.cat([out for out, _ in expected]), 2e-4)
    assert_near(lse, torch.cat([lse for _, lse in expected]), 1e-4)


def test_key_packed_cache_into_a_given_output(device):
    q, (k, v) = normal(1, 4, 64, device=device, dtype=BF16), normal(2, 1, 2, 32, 64, device=device, dtype=BF16)
    packed, out = k.unflatten(3, (8, 8)).transpose(2, 3).contiguous(), torch.empty(1, 4, 64, device=device)
    assert tokwren.attention(q, packed, v, out=out, batch_invariant=True) is out
    assert_near(out, reference.attention(q, k[0], v[0])[0], 2e-2)


def test_a_context_in_parts_merges_to_the_whole(device):
    q, (k, v) = normal(2, 4, 64, device=device), normal(2, 1, 2, 50, 64, device=device)
    parts = [
        tokwren.attention(
            q, k[:, :, a:b], v[:, :, a:b], query_positions=ints([48 - a, 49 - a], device), return_lse=True
        )
        for a, b in [(0, 20), (20, 20), (20, 49), (49, 50)]
    ]
    merged = tokwren.merge_attention(*map(torch.stack, zip(*parts, strict=True)))
    for actual, expected in zip(merged, reference.attention(q, k[0], v[0]), strict=True):
        assert_near(actual, expected, 2e-4)


@pytest.mark.parametrize("activation", [tokwren.GPT_OSS, tokwren.SILU])
@pytest.mark.parametrize("source", ["published", "dense", "quantized"])
def test_experts(device, activation, source):
    layer, x, logits = Layer(device, activation), normal(7, 96, device=device), normal(7, 5, device=device)
    experts = layer.experts
    if source != "published":
        dense, quantize = [w.to(BF16) for w in layer.dense], "mxfp4" if source == "quantized" else None
        experts = tokwren.Experts.from_dense(*dense, *layer.biases, activation=activation, quantize=quantize)
    assert (experts.count, experts.hidden, experts.intermediate, experts.device.type) == (5, 96, 64, device)
    weights, ids = tokwren.softmax_topk(logits, 2, renormalize=True)
    assert_near(tokwren.moe(x, experts, ids, weights), layer.moe(x, ids, weights), 2e-3)
    assert_near(tokwren.moe_from_logits(x, experts, logits, 2), layer.moe(x, ids, weights), 2e-3)
    h = tokwren.expert_gate_up(x, experts, ids)
    assert_near(h, layer.gate_up(x, ids), 2e-3)
    assert_near(tokwren.expert_down(h, experts, ids), layer.product(1, h, ids), 2e-3)


def test_large_scales_survive_packing(device):
    layer, ids = Layer(device), ints([[3]], device)
    layer.tensors[3] += 20
    layer.dense[1] *= 2**20
    h, experts = normal(1, 1, 64, device=device), tokwren.Experts.from_mxfp4(*layer.tensors)
    assert_near(tokwren.expert_down(h, experts, ids), layer.product(1, h, ids), 2e-3)


def test_quantising_mxfp4_values_changes_none(device):
    blocks, scales = reference.random_mxfp4(3, 4, 64, device=device)
    weights = tokwren.dequantize_mxfp4(blocks, scales)
    assert torch.equal(weights, reference.dequantize(blocks, scales).float())
    assert torch.equal(tokwren.dequantize_mxfp4(*tokwren.quantize_mxfp4(weights.to(BF16))), weights)


def test_empty_inputs(device):
    empty, cache = torch.empty(0, 96, device=device), normal(1, 2, 4, 8, device=device)
    assert tokwren.softmax(empty).shape == (0, 96)
    assert tokwren.softmax_topk(empty, 3)[1].shape == (0, 3)
    assert tokwren.attention(empty.view(0, 12, 8), cache, cache).shape == (0, 12, 8)
    assert tokwren.moe(empty, Layer(device).experts, empty[:, :2].int(), empty[:, :2]).shape == (0, 96)
