"""The ops among PyTorch's own machinery: the dispatcher, the compiler, threads, streams and graphs."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import reference
import tokwren
from conftest import NEEDS_CUDA
from reference import Layer, assert_near, ints, normal

BF16 = torch.bfloat16
OPS = {"attention", "expert_product", "merge_attention", "moe", "sample", "softmax", "top_k", "write_cache"}


class Step:
    """Every op, each fed by the one before it. The context is long enough to be split, which uses the workspace."""

    def __init__(self, device):
        self.experts, self.device = Layer(device, hidden=256).experts, device
        self.cache = normal(2, 3, 2, 2048, 64, device=device, dtype=BF16)

    def inputs(self, batch=3):
        lengths = torch.randint(1500, 2049, [batch])
        slots, qkv = torch.arange(batch) * 2048 + lengths - 1, normal(batch, 8, 64, device=self.device, dtype=BF16)
        return qkv, self.cache[:, :batch].clone(), ints(lengths, self.device), ints(slots, self.device)

    def __call__(self, qkv, cache, lengths, slots):
        tokwren.write_cache(qkv[:, 4:6], qkv[:, 6:], cache[0], cache[1], slots)
        out, lse = tokwren.attention(qkv[:, :4], cache[0], cache[1], lengths=lengths, window=2000, return_lse=True)
        x = tokwren.merge_attention(out[None], lse[None])[0].flatten(1)
        weights, ids = tokwren.softmax_topk(x[:, :5], 2, renormalize=True)
        y = tokwren.expert_down(tokwren.expert_gate_up(x, self.experts, ids), self.experts, ids)
        x = tokwren.moe_from_logits(tokwren.moe(x, self.experts, ids, weights), self.experts, x[:, :5], 2)
        return tokwren.softmax(y, 1), x, tokwren.sample(x, seeds=lengths.long(), positions=lengths, top_p=0.9), cache


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def copies(tensors):
    return [tensor.clone() for tensor in tensors]


def test_opcheck(device):
    calls = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "tokwren":
                calls.append((op, args))
            return op(*args, **kwargs or {})

    step = Step(device)
    inputs = step.inputs()
    with Watch():
        step(*inputs)
    assert {op.name().removeprefix("tokwren::") for op, _ in calls} == OPS
    for op, args in calls:
        torch.library.opcheck(op, args)


def test_compiles_whole(device):
    step = Step(device)
    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for batch in (3, 2):
        inputs = step.inputs(batch)
        assert_same(compiled(*copies(inputs)), step(*inputs))


@NEEDS_CUDA
def test_compiles_to_cuda_graphs():
    step = Step("cuda")
    compiled = torch.compile(lambda qkv, cache, *rest: step(qkv, cache.clone(), *rest), mode="reduce-overhead")
    for _ in range(4):
        inputs = step.inputs()
        assert_same(compiled(*inputs), step(*copies(inputs)))


@pytest.mark.parametrize("own_streams", [False, pytest.param(True, marks=NEEDS_CUDA)])
def test_two_threads(device, own_streams):
    step = Step(device)
    inputs = [step.inputs() for _ in range(2)]
    expected = [step(*each)[1].cpu() for each in inputs]

    def repeat(index):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            return torch.stack([step(*inputs[index])[1] for _ in range(50)]).cpu()

    with ThreadPoolExecutor(2) as pool:
        for results, one in zip(pool.map(repeat, range(2)), expected, strict=True):
            assert_same(results, one.expand_as(results))


def test_an_op_releases_the_gil():
    """With switches by the clock put off, the other thread can run only while this one has let go."""
    q, k, ran, go = torch.zeros(64, 4, 64), torch.zeros(1, 1, 4096, 64), [], threading.Event()
    out, interval = tokwren.attention(q, k, k), sys.getswitchinterval()
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    sys.setswitchinterval(1000)
    try:
        other.start()
        go.set()
        # With an output given, no call of PyTorch's lets go.
        assert any(tokwren.attention(q, k, k, out=out) is out and ran for _ in range(1000))
    finally:
        sys.setswitchinterval(interval)


def test_a_forked_process_gets_threads_of_its_own():
    x = torch.randn(64, 4096)
    expected = tokwren.softmax(x).numpy().tobytes()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(tokwren.softmax(x).numpy().tobytes() != expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


@NEEDS_CUDA
def test_a_side_stream_orders_the_ops():
    step = Step("cuda")
    qkv, *rest = step.inputs()
    expected, late = step(qkv, *copies(rest)), torch.zeros_like(qkv)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
        step(qkv, *copies(rest))  # loads the kernels, which would outlast the delay
        torch.cuda._sleep(100_000_000)
        assert_same(step(late.copy_(qkv), *rest), expected)


@NEEDS_CUDA
def test_graphs_from_one_stream_replay_side_by_side():
    step, graphs, results = Step("cuda"), [torch.cuda.CUDAGraph() for _ in range(2)], []
    inputs = [step.inputs() for _ in graphs]
    for graph, each in zip(graphs, inputs, strict=True):
        with torch.cuda.graph(graph):  # with no warm-up, so that kernels load during the capture
            results.append([step(*each) for _ in range(10)])
    streams = [torch.cuda.Stream() for _ in graphs]
    for graph, stream in 20 * list(zip(graphs, streams, strict=True)):
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    for each, result in zip(inputs, results, strict=True):
        assert_same(result, 10 * [step(*copies(each))])


@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_8_bit_steps_follow_their_lengths_and_scales(device, stored):
    """On CUDA each batch size is one graph, and the graphs share their memory as in a serving engine."""
    room, table = 1024, ints(torch.randperm(17 * 64).view(17, 64), device)
    k, v = normal(2, 17 * 64, 2, 16, 64, device=device, dtype=stored)
    qkv, scales = normal(17, 12, 64, device=device, dtype=BF16), torch.ones(2, 2, device=device)
    lengths, slots = ints([1] * 17, device), ints([-1] * 17, device)

    def run(n):
        options = {"k_scale": scales[0], "v_scale": scales[1]}
        tokwren.write_cache(qkv[:n, 8:10], qkv[:n, 10:], k, v, slots[:n], **options)
        return tokwren.attention(qkv[:n, :8], k, v, lengths=lengths[:n], page_table=table[:n], **options)

    graphs, pool = {}, None
    for n in (17, 4, 1) if device == "cuda" else ():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool):
            graphs[n] = graph, run(n)
        pool = graph.pool()

    for n in (1, 17, 4, 1, 4, 17):
        qkv.normal_()
        scales.copy_(torch.randint(-2, 2, [2, 2]).exp2())
        last = lengths.random_(1, room + 1) - 1
        slots.copy_(table[range(17), last // 16] * 16 + last % 16)
        if graphs:
            graphs[n][0].replay()
        out = graphs[n][1] if graphs else run(n)
        for i in range(n):
            halves = torch.stack([half.float()[table[i]].transpose(0, 1).flatten(1, 2) for half in (k, v)])
            context = halves[:, :, : lengths[i]]
            new = (qkv[i, 8:].view(2, 2, 64) / scales[..., None]).to(stored)
            assert torch.equal(context[:, :, -1], new.float())
            expected, _ = reference.attention(qkv[i : i + 1, :8], *(context * scales[..., None, None]))
            assert_near(out[i : i + 1], expected, 2e-2)


@NEEDS_CUDA
def test_a_large_workspace_goes_back():
    experts, x = Layer("cuda", hidden=256).experts, normal(20000, 256, device="cuda", dtype=BF16)
    before = torch.cuda.memory_allocated()
    tokwren.moe_from_logits(x, experts, x[:, :5], 2)
    assert torch.cuda.memory_allocated() == before
