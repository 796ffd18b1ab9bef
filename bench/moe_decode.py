"""Measures one stream of a mixture of experts on the CPU, as a share of what memory can be read at.

    python bench/moe_decode.py [--build build] [--layers 4]

The shape is Qwen3-30B-A3B in bfloat16, with fewer layers and a vocabulary cut in proportion; each
layer takes 1.2 GB. The server and `bench_memory_read` take turns, with the same number of threads.
"""

import argparse
import statistics
import subprocess
from pathlib import Path

from dummy_server import serving

WIDTH, INNER, EXPERTS, CHOSEN = 2048, 768, 128, 8
HEADS, KV_HEADS, HEAD = 32, 4, 128
ALL_LAYERS, ALL_VOCABULARY = 48, 151936
INPUTS, OUTPUTS = 128, 64


def token_bytes(layers: int, vocabulary: int) -> int:
    """What one step has to read: the weights that its token takes, and the cache."""
    attention = 2 * (HEADS + KV_HEADS) * HEAD * WIDTH
    experts = (EXPERTS + CHOSEN * 3 * INNER) * WIDTH
    cache = 2 * KV_HEADS * HEAD * (INPUTS + OUTPUTS // 2)
    return 2 * (layers * (attention + experts + cache) + vocabulary * WIDTH)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure decoding with experts on the CPU.")
    parser.add_argument("--build", type=Path, default=Path("build"), help="holds the binaries")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    vocabulary = ALL_VOCABULARY * arguments.layers // ALL_LAYERS
    config = dict(
        model_type="qwen3_moe",
        hidden_size=WIDTH,
        intermediate_size=6144,
        moe_intermediate_size=INNER,
        num_experts=EXPERTS,
        num_experts_per_tok=CHOSEN,
        norm_topk_prob=True,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        head_dim=HEAD,
        num_hidden_layers=arguments.layers,
        vocab_size=vocabulary,
        max_position_embeddings=4096,
    )
    shares = []
    print("| Tokens/s | GB/s | Memory read, GB/s | Share |\n|--:|--:|--:|--:|")
    with serving(arguments.build / "sapwood", config, "--device=cpu") as server:
        for _ in range(arguments.rounds):
            ceiling = float(subprocess.check_output([arguments.build / "bench_memory_read"]))
            rate = 1000 / server.measure(INPUTS, OUTPUTS, 1, 1)["time_between_tokens_ms"]["mean"]
            read = rate * token_bytes(arguments.layers, vocabulary) / 1e9
            shares.append(read / ceiling)
            print(f"| {rate:.1f} | {read:.1f} | {ceiling:.1f} | {shares[-1]:.0%} |", flush=True)
    print(f"\nMedian share: {statistics.median(shares):.0%}")


if __name__ == "__main__":
    main()
