"""Times the fastest public Hopper kernels on the shapes of `moejax bench`.

Usage, on the GPU, after `fetch`: python bench.py [ceilings] [moe] [msa]
Prints one JSON object a line. Times are medians of CUDA-graph replays, in microseconds.
"""

import importlib.abc
import importlib.machinery
import itertools
import json
import statistics
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest.mock import MagicMock

import torch
import triton
import triton.language as tl

FP8 = torch.float8_e4m3fn
# name: (experts, top-k, hidden, expert width)
MOE_SHAPES = {
    "qwen3-30b": (128, 8, 2048, 768),
    "mistral-large-3-tp8": (128, 4, 7168, 512),
    "minimax-m3": (128, 4, 6144, 3072),
    "deepseek-v3": (256, 8, 7168, 2048),
}
RUN_US, MAX_CALLS = 20_000, 128
MOE_TOKENS = (1, 16, 64, 512, 8192)
HEADS, KV_HEADS, HEAD_DIM, BLOCK, TOP_BLOCKS = 64, 4, 128, 128, 16


class Hopper:
    """Answers vLLM's platform questions for compute capability 9.0."""

    is_cuda = is_arch_support_pdl = staticmethod(lambda: True)
    is_rocm = is_xpu = staticmethod(lambda: False)
    is_device_capability = is_device_capability_family = staticmethod(lambda c: c in (90, (9, 0)))
    fp8_dtype = staticmethod(lambda: FP8)


class VllmShell(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for the parts of vLLM that the unpacked kernel files import."""

    def find_spec(self, name, path, target=None):
        if name.split(".")[0] == "vllm":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return MagicMock(
            __path__=[],
            __spec__=spec,
            tl=tl,
            triton=triton,
            current_platform=Hopper,
            VLLM_BATCH_INVARIANT=False,
            round_up=lambda x, m: -(-x // m) * m,
            enable_swap_ab=lambda m, n: m < 64 <= n,
            resolve_moe_use_td=lambda: False,
        )

    def exec_module(self, module):
        pass


def time_us(calls, replays=9):
    """Median time of one call; the calls rotate over different data so that L2 stays cold.

    A replay lasts as long as one of moejax's timed runs. In a shorter burst the card stays below
    its power limit, and a kernel that is bound by arithmetic runs faster.
    """
    for call in calls:
        call()
    copies = round(min(RUN_US / replayed_us(calls, 1), MAX_CALLS) / len(calls))
    return replayed_us(calls * max(copies, 1), replays)


def replayed_us(calls, replays):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    times = []
    for _ in range(replays):
        start, end = torch.cuda.Event(True), torch.cuda.Event(True)
        start.record(), graph.replay(), end.record(), end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(calls))
    return round(statistics.median(times), 1)


def report(**row):
    print(json.dumps(row | {"device": torch.cuda.get_device_name()}), flush=True)


def normal(*shape):
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def fp8(*shape):
    return (normal(*shape) * 100).clamp_(-448, 448).to(FP8)


def scales(*shape):
    return torch.rand(*shape, device="cuda") * 1e-3 + 1e-3


def ceilings():
    source = normal(2**31)
    target = torch.empty_like(source)
    a, b, one = fp8(8192, 8192), fp8(8192, 8192).T, torch.ones((), device="cuda")
    x = normal(8192, 8192)
    report(
        op="ceilings",
        copy_gb_s=round(2**33 / time_us([lambda: torch.neg(source, out=target)]) / 1e3),
        bf16_tflop_s=round(2 * 8192**3 / time_us([lambda: x @ x.T]) / 1e6),
        fp8_tflop_s=round(
            2
            * 8192**3
            / time_us([lambda: torch._scaled_mm(a, b, one, one, out_dtype=torch.bfloat16)])
            / 1e6
        ),
    )


def aligned_rows(ids, experts, tile):
    """Sorts (token, expert) pairs by expert, each expert padded to whole tiles."""
    flat = ids.flatten()
    counts = torch.bincount(flat, minlength=experts)
    tiles = (counts + tile - 1) // tile
    order = flat.argsort(stable=True)
    shift = (tiles.cumsum(0) - tiles) * tile - (counts.cumsum(0) - counts)
    rows = torch.full((int(tiles.sum()) * tile,), flat.numel(), dtype=torch.int32, device="cuda")
    rows[torch.arange(flat.numel(), device="cuda") + shift[flat[order]]] = order.int()
    return rows, torch.arange(experts, device="cuda").repeat_interleave(tiles).int()


def vllm_gemms(ids, weights, root):
    import fused_moe

    (tokens, top_k), (experts, hidden, width) = ids.shape, weights[1][0].shape
    tuned = list(root.glob(f"configs/E={experts},N={width},device_name=NVIDIA_H200,*128].json"))
    if tuned:
        table = {int(m): c for m, c in json.loads(tuned[0].read_text()).items() if m.isdigit()}
        config = table[min(table, key=lambda m: abs(m - tokens))]
    else:
        config = fused_moe.get_default_config(
            tokens, experts, width, hidden, top_k, "fp8_w8a8", [128, 128]
        )
    rows, tile_experts = aligned_rows(ids, experts, config["BLOCK_SIZE_M"])
    padded = torch.tensor([len(rows)], dtype=torch.int32, device="cuda")
    gates = scales(tokens, top_k)
    launches = [
        (
            fp8(m, w.shape[2]),
            w,
            normal(tokens, top_k, w.shape[1]),
            scales(m, w.shape[2] // 128),
            s,
            gates,
            rows,
            tile_experts,
            padded,
            fan_out == 1,
            fan_out,
            config,
            tl.bfloat16,
            True,
            False,
            False,
            False,
            False,
            [128, 128],
        )
        for (w, s), m, fan_out in zip(weights, (tokens, tokens * top_k), (top_k, 1), strict=True)
    ]
    return lambda: [fused_moe.invoke_fused_moe_triton_kernel(*args) for args in launches]


def deepgemm_gemms(ids, weights, root):
    import deep_gemm

    experts = len(weights[0][0])
    major = deep_gemm.get_mn_major_tma_aligned_tensor
    if len(ids) <= 512:
        counts = torch.bincount(ids.flatten(), minlength=experts).int()
        expected, room = -(-ids.numel() // experts), 128
        kernel = deep_gemm.m_grouped_fp8_gemm_nt_masked
        launches = [
            (
                (fp8(experts, room, w.shape[2]), major(scales(experts, room, w.shape[2] // 128))),
                (w, s),
                normal(experts, room, w.shape[1]),
                counts,
                expected,
            )
            for w, s in weights
        ]
    else:
        rows, tile_experts = aligned_rows(ids, experts, 128)
        kernel = deep_gemm.m_grouped_fp8_gemm_nt_contiguous
        launches = [
            (
                (fp8(len(rows), w.shape[2]), major(scales(len(rows), w.shape[2] // 128))),
                (w, s),
                normal(len(rows), w.shape[1]),
                tile_experts.repeat_interleave(128),
            )
            for w, s in weights
        ]
    return lambda: [kernel(*args) for args in launches]


def moe(root):
    """The two expert GEMMs alone: no routing, sorting, quantizing, activation or combining."""
    for name, (experts, top_k, hidden, width) in MOE_SHAPES.items():
        weights = [
            (torch.stack([fp8(n, k) for _ in range(experts)]), scales(experts, n // 128, k // 128))
            for n, k in ((2 * width, hidden), (hidden, width))
        ]
        for tokens in MOE_TOKENS:
            routings = [
                torch.rand(tokens, experts, device="cuda").topk(top_k).indices
                for _ in range(16 if tokens == 1 else 3)
            ]
            touched = statistics.mean(len(ids.unique()) for ids in routings)
            times = {
                peer.__name__ + "_us": time_us([peer(ids, weights, root) for ids in routings])
                for peer in (vllm_gemms, deepgemm_gemms)
            }
            report(
                op="moe",
                shape=name,
                tokens=tokens,
                **times,
                weight_mb=round(touched * 3 * hidden * width / 1e6),
                gflop=round(6 * tokens * top_k * hidden * width / 1e9, 1),
            )


def msa():
    """MiniMax-M3 attention in bf16: block selection, then attention over the chosen blocks."""
    import index_topk
    import sparse_attn

    def ints(*values):
        return torch.tensor(values, dtype=torch.int32, device="cuda")

    def paged(batch, length):
        pages = batch * length // BLOCK
        table = torch.randperm(pages, device="cuda").int().view(batch, -1)
        return normal(pages, BLOCK, HEAD_DIM), normal(pages, KV_HEADS, BLOCK, 2 * HEAD_DIM), table

    for length in (8192, 32768, 131072):
        index_keys, cache, table = paged(1, length)
        q, index_q = normal(length, HEADS, HEAD_DIM), normal(length, KV_HEADS, HEAD_DIM)
        out, bounds, lens, prefix = torch.empty_like(q), ints(0, length), ints(length), ints(0)

        def select():
            score = index_topk.minimax_m3_index_score(
                index_q, index_keys, table, bounds, lens, prefix, length, length, KV_HEADS
            )
            return index_topk.minimax_m3_index_topk(score, bounds, prefix, length, TOP_BLOCKS, 0, 1)

        chosen = select()
        k, v = normal(2, 1, KV_HEADS, length, HEAD_DIM)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
            dense = time_us(
                [
                    lambda: torch.nn.functional.scaled_dot_product_attention(
                        q.transpose(0, 1)[None], k, v, is_causal=True, enable_gqa=True
                    )
                ],
                3,
            )
        report(
            op="msa-prefill",
            length=length,
            vllm_select_us=time_us([select], 3),
            cudnn_dense_us=dense,
            vllm_attend_us=time_us(
                [
                    lambda: sparse_attn.minimax_m3_sparse_attn(
                        q,
                        cache,
                        chosen,
                        table,
                        bounds,
                        lens,
                        prefix,
                        length,
                        KV_HEADS,
                        HEAD_DIM**-0.5,
                        out,
                    )
                ],
                3,
            ),
        )

    for batch, length in itertools.product((1, 32), (32768, 131072)):
        lens, selects, attends = ints(*[length] * batch), [], []
        for _ in range(16 if batch == 1 else 2):
            index_keys, cache, table = paged(batch, length)
            q, index_q = normal(batch, HEADS, HEAD_DIM), normal(batch, KV_HEADS, HEAD_DIM)
            a = (index_q, index_keys, table, lens, length, TOP_BLOCKS, 0, 1, KV_HEADS, 1, 1)
            selects.append(lambda a=a: index_topk.minimax_m3_index_decode(*a))
            b = (
                q,
                cache,
                selects[-1](),
                table,
                lens,
                KV_HEADS,
                HEAD_DIM**-0.5,
                torch.empty_like(q),
                1,
            )
            attends.append(lambda b=b: sparse_attn.minimax_m3_sparse_attn_decode(*b))
        repeats = 64 // len(selects)  # Calls this short need many to a graph to hide its launch.
        report(
            op="msa-decode",
            batch=batch,
            length=length,
            vllm_select_us=time_us(selects * repeats),
            vllm_attend_us=time_us(attends * repeats),
        )


if __name__ == "__main__":
    packed = Path(__file__).with_name("peers.tar.xz")
    if not packed.exists():
        sys.exit(f"run {packed.with_name('fetch')} first")
    if unknown := set(sys.argv[1:]) - {"ceilings", "moe", "msa"}:
        sys.exit(f"the suites are ceilings, moe and msa; got {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as scratch:
        with tarfile.open(packed) as archive:
            archive.extractall(scratch, filter="data")
        root = Path(scratch, "peers")
        sys.path.insert(0, str(root))
        sys.meta_path.insert(0, VllmShell())
        torch.manual_seed(0)
        suites = {"ceilings": ceilings, "moe": lambda: moe(root), "msa": msa}
        for suite in sys.argv[1:] or suites:
            suites[suite]()
