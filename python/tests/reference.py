"""The ops in plain PyTorch and float64, and random inputs for them."""

import torch

import tokwren


def normal(*shape, device, dtype=torch.float32, spread=1.0):
    return (spread * torch.randn(shape)).to(device, dtype)


def ints(values, device):
    return torch.as_tensor(values).to(device, torch.int32)


def assert_near(actual, expected, tolerance):
    """Within `tolerance` of each value and of its row's root mean square."""
    actual, expected = actual.double().cpu(), expected.double().cpu()
    assert actual.shape == expected.shape
    bound = tolerance * (expected.abs() + expected.square().mean(-1, keepdim=True).sqrt())
    assert ((actual - expected).abs() <= bound).all(), f"off by up to {(actual - expected).abs().max()}"


def attention(q, k, v, *, start=0, scale=None, window=None, sinks=None, soft_cap=None, alibi_slopes=None):
    """The output and log-sum-exp of one sequence, with `k` and `v` as `[kv_heads, length, head_dim]`."""
    (queries, heads, dim), length = q.shape, k.shape[1]
    k, v = (half.double().repeat_interleave(heads // len(half), 0) for half in (k, v))
    scores = torch.einsum("qhd,hjd->qhj", q.double(), k) * (scale or dim**-0.5)
    keys = torch.arange(length, device=q.device)
    behind = (keys[length - queries :, None] - keys)[:, None]
    if soft_cap:
        scores = soft_cap * (scores / soft_cap).tanh()
    if alibi_slopes is not None:
        scores -= alibi_slopes[:, None] * behind
    scores.masked_fill_((behind < 0) | (behind >= (window or length)) | (keys < start), -torch.inf)
    lse = scores.logsumexp(2) if sinks is None else scores.logsumexp(2).logaddexp(sinks.double())
    return torch.einsum("qhj,hjd->qhd", (scores - lse[..., None]).exp(), v), lse


def dequantize(blocks, scales):
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64, device=blocks.device)
    codes = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).long()
    return (torch.cat([sizes, -sizes])[codes] * (scales.double() - 127).exp2()[..., None]).flatten(-2)


def random_mxfp4(*shape, device):
    *rows, columns = shape
    blocks = torch.randint(256, (*rows, columns // 32, 16), dtype=torch.uint8)
    return blocks.to(device), torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8).to(device)


class Layer:
    """Random MXFP4 experts, as published."""

    def __init__(self, device, activation=tokwren.GPT_OSS, count=5, hidden=96, intermediate=64):
        self.activation = activation
        shapes = (count, 2 * intermediate, hidden), (count, hidden, intermediate)
        gate_up, down = (random_mxfp4(*shape, device=device) for shape in shapes)
        self.biases = [normal(*shape[:2], device=device, dtype=torch.bfloat16) for shape in shapes]
        self.tensors, self.dense = [*gate_up, *down, *self.biases], [dequantize(*gate_up), dequantize(*down)]
        self.experts = tokwren.Experts.from_mxfp4(*self.tensors, activation=activation)

    def product(self, which, x, ids):
        return torch.einsum("tsnk,tsk->tsn", self.dense[which][ids], x.double()) + self.biases[which][ids]

    def gate_up(self, x, ids):
        z, f = self.product(0, x[:, None].expand(-1, ids.shape[1], -1), ids), self.activation
        gate, up = (z[..., ::2], z[..., 1::2]) if f.interleaved else z.chunk(2, -1)
        gate = gate.clamp(max=f.high)
        return gate * (f.alpha * gate).sigmoid() * (up.clamp(f.low, f.high) + f.offset)

    def moe(self, x, ids, weights):
        return (self.product(1, self.gate_up(x, ids), ids) * weights[..., None]).sum(1)
