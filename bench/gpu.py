"""Prints the GPU table of docs/performance.md, with limits and a baseline from the same run.

    python bench/gpu.py [--build build] [--only WORD] [--kernels]

Needs PyTorch with CUDA, and 16 GB in the temporary folder. Weights are random and prompts are
random token ids; the server runs with its default flags and is measured over HTTP.
"""

import argparse
import json
import math
import socket
import statistics
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path

import torch
import torch_baseline
from safetensors.torch import save_file
from torch_baseline import Shape

LLAMA_8B = "llama-3.1-8b"
MODELS = {
    LLAMA_8B: ("llama", Shape(4096, 14336, 32, 8, 128, 32, 128256), 131072),
    "llama-3.2-1b": ("llama", Shape(2048, 8192, 32, 8, 64, 16, 128256), 131072),
    "qwen3-0.6b": ("qwen3", Shape(1024, 3072, 16, 8, 128, 28, 151936), 40960),
}
KERNEL_BATCHES = ["1,1,256", "64,1,2048", "1024,1,192", "64,128,0", "1,8192,0"]


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops: float


@dataclass(frozen=True)
class Workload:
    model: str
    name: str
    inputs: int
    outputs: int
    prompts: int
    concurrency: int

    @property
    def is_prefill(self) -> bool:
        return self.outputs == 1

    def tokens_per_second(self, request_seconds: float) -> float:
        return (self.inputs if self.is_prefill else self.outputs) / request_seconds

    def limit(self, ceilings: Ceilings) -> float:
        """With products and cache reads taking turns, each at its ceiling."""
        shape = MODELS[self.model][1]
        body = shape.layers * sum(math.prod(sizes) for sizes in shape.layer_matrices().values())
        head = shape.vocabulary * shape.hidden
        width = shape.layers * shape.head_size
        steps = self.outputs - 1
        flops = 2 * body * (self.inputs + steps) + 2 * head * self.outputs
        flops += 2 * width * shape.heads * self.inputs**2
        weight_bytes = 2 * (body + head) * self.outputs / self.concurrency
        cache_bytes = 4 * width * shape.kv_heads * steps * (self.inputs + self.outputs / 2)
        products = max(flops / ceilings.flops, weight_bytes / ceilings.bytes_per_second)
        return self.tokens_per_second(products + cache_bytes / ceilings.bytes_per_second)

    def baseline(self) -> float | None:
        if self.concurrency > 1:
            return None
        shape = MODELS[self.model][1]
        if self.is_prefill:
            return self.inputs / torch_baseline.step_seconds(shape, self.inputs, 0)
        return 1 / torch_baseline.step_seconds(shape, 1, self.inputs + self.outputs // 2)


WORKLOADS = [
    Workload(LLAMA_8B, "one stream, 128/256", 128, 256, 2, 1),
    Workload("llama-3.2-1b", "one stream, 128/256", 128, 256, 5, 1),
    Workload("qwen3-0.6b", "one stream, 128/256", 128, 256, 5, 1),
    Workload(LLAMA_8B, "prefill of 8,192", 8192, 1, 10, 1),
    Workload(LLAMA_8B, "saturated, 128/128", 128, 128, 2048, 1024),
    Workload(LLAMA_8B, "saturated, 1000/1000", 1000, 1000, 512, 512),
]


def write_config(folder: Path, model: str) -> None:
    family, shape, context = MODELS[model]
    config = dict(
        model_type=family,
        hidden_size=shape.hidden,
        intermediate_size=shape.inner,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_size,
        num_hidden_layers=shape.layers,
        vocab_size=shape.vocabulary,
        max_position_embeddings=context,
        rope_theta=5e5,
        tie_word_embeddings=model != LLAMA_8B,
    )
    (folder / "config.json").write_text(json.dumps(config))


def write_weights(folder: Path, shape: Shape) -> None:
    """One shard for each layer, and one for the rest."""
    layer = {
        name: torch_baseline.noise(*size).cpu() for name, size in shape.layer_matrices().items()
    }
    for name in ("input_layernorm", "post_attention_layernorm"):
        layer[name] = torch.ones(shape.hidden)
    shards = [
        {f"model.layers.{index}.{name}.weight": values for name, values in layer.items()}
        for index in range(shape.layers)
    ]
    shards.append({"model.norm.weight": torch.ones(shape.hidden)})
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        shards[-1][name] = torch_baseline.noise(shape.vocabulary, shape.hidden).cpu()
    files = {}
    for number, shard in enumerate(shards):
        save_file(shard, folder / f"{number}.safetensors")
        files.update(dict.fromkeys(shard, f"{number}.safetensors"))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


@contextmanager
def serving(binary: Path, folder: Path, *flags: str) -> Iterator[str]:
    """Yields the server's URL as soon as it has produced a token."""
    torch.cuda.empty_cache()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [str(binary), "serve", str(folder), "--port", str(port), "--skip-tokenizer-init"]
    body = dict(input_ids=list(range(128)), sampling_params=dict(max_new_tokens=1))
    request = urllib.request.Request(
        f"{url}/generate", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen([*command, "--log-level", "warning", *flags]) as server:
        try:
            while True:
                try:
                    opener.open(request).close()
                    break
                except (urllib.error.URLError, ConnectionError):
                    if server.poll() is not None:
                        raise SystemExit("the server did not start") from None
                    time.sleep(0.005)
            yield url
        finally:
            server.terminate()


def measure(binary: Path, workload: Workload) -> float:
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), workload.model)
        with serving(binary, Path(folder), "--load-format", "dummy") as url:
            flags = dict(
                url=url,
                input_len=workload.inputs,
                output_len=workload.outputs,
                num_prompts=workload.prompts,
                max_concurrency=workload.concurrency,
            )
            words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
            report = json.loads(subprocess.check_output([str(binary), "bench", "--json", *words]))
    return workload.tokens_per_second(report["duration_s"] / workload.prompts)


def measure_launch(binary: Path) -> float:
    """The median of three launches, from files that are in the page cache."""
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), LLAMA_8B)
        write_weights(Path(folder), MODELS[LLAMA_8B][1])
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            with serving(binary, Path(folder)):
                seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def print_kernels(build: Path, ceilings: Ceilings) -> None:
    torch.cuda.empty_cache()
    for model, (_, shape, _) in MODELS.items():
        print(f"\n{model}", flush=True)
        words = [ceilings.bytes_per_second / 1e9, ceilings.flops / 1e12]
        batches = KERNEL_BATCHES if model == LLAMA_8B else KERNEL_BATCHES[:1]
        sizes = ",".join(map(str, astuple(shape)))
        subprocess.check_call([str(build / "bench_gpu_kernels"), *map(str, words), sizes, *batches])


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure Sapwood on this GPU.")
    parser.add_argument("--build", type=Path, default=Path("build"), help="holds the binaries")
    parser.add_argument("--only", default="", help="run the rows whose names contain this")
    parser.add_argument("--kernels", action="store_true", help="also time each kernel of a step")
    arguments = parser.parse_args()
    binary = arguments.build / "sapwood"

    ceilings = Ceilings(torch_baseline.read_bytes_per_second(), torch_baseline.peak_flops())
    print(
        f"{torch.cuda.get_device_name()}: reads {ceilings.bytes_per_second / 1e9:,.0f} GB/s, "
        f"multiplies at {ceilings.flops / 1e12:,.0f} TFLOP/s\n\n"
        "| Workload | Tokens/s | Limit | Share | PyTorch | Ratio |\n|---|--:|--:|--:|--:|--:|"
    )
    for workload in WORKLOADS:
        if arguments.only in (title := f"{workload.model}, {workload.name}"):
            rate, limit = measure(binary, workload), workload.limit(ceilings)
            baseline = workload.baseline()
            against = f"{baseline:,.0f} | {rate / baseline:.2f}×" if baseline else " | "
            print(
                f"| {title} | {rate:,.0f} | {limit:,.0f} | {rate / limit:.0%} | {against} |",
                flush=True,
            )
    if arguments.only in (title := f"{LLAMA_8B}, launch to first token"):
        print(f"\n{title}: {measure_launch(binary):.2f} s", flush=True)
    if arguments.kernels:
        print_kernels(arguments.build, ceilings)


if __name__ == "__main__":
    main()
