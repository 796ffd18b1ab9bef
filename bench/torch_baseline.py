"""What PyTorch reaches on this GPU: the ceilings, and a dense model's step in a CUDA graph.

The baseline is a fair one: fused projections on cuBLAS, cuDNN or flash attention over a contiguous
cache, and no scheduler, sampling settings or HTTP.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel


@dataclass(frozen=True)
class Shape:
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    layers: int
    vocabulary: int

    def layer_matrices(self) -> dict[str, tuple[int, int]]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return {
            "self_attn.q_proj": (queries, self.hidden),
            "self_attn.k_proj": (keys, self.hidden),
            "self_attn.v_proj": (keys, self.hidden),
            "self_attn.o_proj": (self.hidden, queries),
            "mlp.gate_proj": (self.inner, self.hidden),
            "mlp.up_proj": (self.inner, self.hidden),
            "mlp.down_proj": (self.hidden, self.inner),
        }


def noise(*sizes: int) -> torch.Tensor:
    values = torch.randn(sizes, device="cuda", dtype=torch.bfloat16)
    return values.mul_(sizes[-1] ** -0.5)


def replay_seconds(run: Callable[[], object], replays: int) -> float:
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    graph.replay()  # type: ignore[no-untyped-call, unused-ignore]
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(replays):
        graph.replay()  # type: ignore[no-untyped-call, unused-ignore]
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / replays


def read_bytes_per_second() -> float:
    values = torch.randn(2**31, device="cuda")
    return values.nbytes / replay_seconds(values.sum, 20)


def peak_flops() -> float:
    size = 8192
    left, right = noise(size, size), noise(size, size)
    return 2 * size**3 / replay_seconds(lambda: left @ right.T, 20)


def step_seconds(shape: Shape, tokens: int, cached: int) -> float:
    """One sequence that feeds `tokens` after `cached` positions, with the faster attention."""
    head, queries = shape.head_size, shape.heads * shape.head_size
    layers = [
        (
            noise(queries + 2 * shape.kv_heads * head, shape.hidden),
            noise(shape.hidden, queries),
            noise(2 * shape.inner, shape.hidden),
            noise(shape.hidden, shape.inner),
            noise(1, 2 * shape.kv_heads, cached + tokens, head),
        )
        for _ in range(shape.layers)
    ]
    table, scale = noise(shape.vocabulary, shape.hidden), noise(shape.hidden) + 1
    cosines, sines = noise(tokens, 1, head), noise(tokens, 1, head)
    ids = torch.randint(shape.vocabulary, (tokens,), device="cuda")
    normed = partial(functional.rms_norm, normalized_shape=[shape.hidden], weight=scale)

    def step() -> torch.Tensor:
        stream = table[ids]
        for qkv, output, gate_up, down, cache in layers:
            heads = (normed(stream) @ qkv.T).view(tokens, -1, head)
            turned = heads[:, : shape.heads + shape.kv_heads]
            torch.addcmul(turned * cosines, turned.roll(head // 2, -1), sines, out=turned)
            heads = heads.transpose(0, 1)[None]
            cache[:, :, cached:] = heads[:, shape.heads :]
            keys, values = cache.chunk(2, 1)
            attended = functional.scaled_dot_product_attention(
                heads[:, : shape.heads], keys, values, is_causal=tokens > 1, enable_gqa=True
            )
            stream.addmm_(attended[0].transpose(0, 1).reshape(tokens, -1), output.T)
            gate, up = (normed(stream) @ gate_up.T).chunk(2, -1)
            stream.addmm_(functional.silu(gate) * up, down.T)
        return (normed(stream[-1:]) @ table.T).argmax()

    def with_attention(kernel: SDPBackend) -> float:
        with sdpa_kernel(kernel):
            return replay_seconds(step, 50 if tokens == 1 else 5)

    return min(map(with_attention, (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION)))
