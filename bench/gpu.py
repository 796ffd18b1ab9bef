"""Prints the GPU table of docs/performance.md, with limits and a baseline from the same run.

    python bench/gpu.py [--build build] [--only PATTERN] [--kernels]

Needs PyTorch with CUDA, and 16 GB in the temporary folder. Weights are random and prompts are
random token ids; the server runs with its default flags and is measured over HTTP.
"""

import argparse
import json
import math
import multiprocessing
import re
import socket
import statistics
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path

import torch
import torch_baseline
from safetensors.torch import save_file
from torch_baseline import Shape

LLAMA_8B = "llama-3.1-8b"
GPT_OSS = "gpt-oss-20b"
MODELS = {
    LLAMA_8B: ("llama", Shape(4096, 14336, 32, 8, 128, 32, 128256), 131072),
    "llama-3.2-1b": ("llama", Shape(2048, 8192, 32, 8, 64, 16, 128256), 131072),
    "qwen3-0.6b": ("qwen3", Shape(1024, 3072, 16, 8, 128, 28, 151936), 40960),
    GPT_OSS: ("gpt_oss", Shape(2880, 2880, 64, 8, 64, 24, 201088), 131072),
}
DENSE_MODELS = [model for model in MODELS if model != GPT_OSS]
EXPERTS, CHOSEN_EXPERTS, WINDOW = 32, 4, 128  # of gpt-oss, whose every other layer has the window
KERNEL_BATCHES = ["1,1,256", "16,1,2048", "64,1,2048", "1024,1,192", "64,128,0", "1,8192,0"]
QUANTIZED_LAYERS = {
    "4096,14336,6144": ["bf16", "fp8", "fp8_block", "int8", "awq", "nvfp4", "nf4", "q4_k"],
    "2880,2880,32,4": ["bf16", "mxfp4"],
    "2048,768,128,8": ["bf16", "fp8_block", "awq"],
}
QUANTIZED_TOKENS = "1,16,64,256,1024,8192"


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops: float


@dataclass(frozen=True)
class Precision:
    """Of the layers' matrices, or in gpt-oss of the experts alone."""

    label: str = ""
    flags: tuple[str, ...] = ()
    weight_bytes: float = 2
    speedup: float = 1  # of the tensor cores over bfloat16
    cache_bytes: int = 2


BF16 = Precision()
FP8 = Precision(" FP8", ("--quantization", "fp8"), 1, 2)
FP8_WITH_CACHE = Precision(
    " FP8 with FP8 cache", (*FP8.flags, "--kv-cache-dtype", "fp8_e4m3"), 1, 2, 1
)
INT4 = Precision(" INT4", ("--quantization", "awq"), (4 + 20 / 128) / 8)
MXFP4 = Precision(" MXFP4", (), (4 + 8 / 32) / 8)


@dataclass(frozen=True)
class Workload:
    model: str
    name: str
    inputs: int
    outputs: int
    prompts: int
    concurrency: int
    precision: Precision = BF16

    @property
    def title(self) -> str:
        return f"{self.model}{self.precision.label}, {self.name}"

    @property
    def is_prefill(self) -> bool:
        return self.outputs == 1

    def tokens_per_second(self, request_seconds: float) -> float:
        return (self.inputs if self.is_prefill else self.outputs) / request_seconds

    def limit(self, ceilings: Ceilings) -> float:
        """With products and cache reads taking turns, each at its ceiling."""
        shape, precision = MODELS[self.model][1], self.precision
        layers = {
            name: shape.layers * math.prod(sizes) for name, sizes in shape.layer_matrices().items()
        }
        # Weights that stay in bfloat16; of the others, those that a token meets and a step reads.
        plain = 0
        met: float = sum(layers.values())
        read = met
        span = self.inputs + self.outputs / 2
        if self.model == GPT_OSS:
            plain = sum(count for name, count in layers.items() if "attn" in name)
            in_use = EXPERTS * (1 - (1 - CHOSEN_EXPERTS / EXPERTS) ** self.concurrency)
            met, read = (met - plain) * CHOSEN_EXPERTS, (met - plain) * in_use
            span = (span + WINDOW) / 2
        head = shape.vocabulary * shape.hidden
        width = shape.layers * shape.head_size
        steps = self.outputs - 1
        flops = 2 * (plain + met / precision.speedup) * (self.inputs + steps)
        flops += 2 * head * self.outputs + 2 * width * shape.heads * self.inputs**2
        step_bytes = 2 * (plain + head) + precision.weight_bytes * read
        weight_bytes = step_bytes * self.outputs / self.concurrency
        cache_bytes = 2 * precision.cache_bytes * width * shape.kv_heads * steps * span
        products = max(flops / ceilings.flops, weight_bytes / ceilings.bytes_per_second)
        return self.tokens_per_second(products + cache_bytes / ceilings.bytes_per_second)

    def baseline(self) -> float | None:
        if self.concurrency > 1 or self.precision != BF16:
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
    Workload(LLAMA_8B, "one stream, 128/256", 128, 256, 2, 1, FP8),
    Workload(LLAMA_8B, "one stream, 128/256", 128, 256, 2, 1, INT4),
    Workload(GPT_OSS, "one stream, 128/256", 128, 256, 2, 1, MXFP4),
    Workload(LLAMA_8B, "saturated, 128/128", 128, 128, 2048, 1024, FP8_WITH_CACHE),
    Workload(LLAMA_8B, "saturated, 1000/1000", 1000, 1000, 512, 512, FP8_WITH_CACHE),
    Workload(GPT_OSS, "saturated, 1000/1000", 1000, 1000, 256, 256, MXFP4),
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
        tie_word_embeddings=model not in (LLAMA_8B, GPT_OSS),
    )
    if model == GPT_OSS:
        config.update(
            num_local_experts=EXPERTS,
            num_experts_per_tok=CHOSEN_EXPERTS,
            swiglu_limit=7.0,
            sliding_window=WINDOW,
            layer_types=["sliding_attention", "full_attention"] * (shape.layers // 2),
            attention_bias=True,
            quantization_config=dict(
                quant_method="mxfp4", modules_to_not_convert=["*.self_attn", "*.router", "lm_head"]
            ),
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
        options = ("--load-format", "dummy", *workload.precision.flags)
        with serving(binary, Path(folder), *options) as url:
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
    words = [str(ceilings.bytes_per_second / 1e9), str(ceilings.flops / 1e12)]
    for model in DENSE_MODELS:
        print(f"\n{model}", flush=True)
        batches = KERNEL_BATCHES if model == LLAMA_8B else KERNEL_BATCHES[:1]
        sizes = ",".join(map(str, astuple(MODELS[model][1])))
        subprocess.check_call([str(build / "bench_gpu_kernels"), *words, sizes, *batches])
    for layer, formats in QUANTIZED_LAYERS.items():
        print(f"\n{layer}", flush=True)
        for name in formats:
            program = str(build / "bench_gpu_quantized")
            subprocess.check_call([program, *words, name, layer, QUANTIZED_TOKENS])


def measure_peers(workloads: list[Workload]) -> tuple[str, Ceilings, list[float | None]]:
    """The GPU's name, its ceilings and each baseline."""
    ceilings = Ceilings(torch_baseline.read_bytes_per_second(), torch_baseline.peak_flops())
    return torch.cuda.get_device_name(), ceilings, [workload.baseline() for workload in workloads]


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure Sapwood on this GPU.")
    parser.add_argument("--build", type=Path, default=Path("build"), help="holds the binaries")
    parser.add_argument("--only", default="", help="run the rows whose names match this")
    parser.add_argument("--kernels", action="store_true", help="also time each kernel of a step")
    arguments = parser.parse_args()
    binary = arguments.build.resolve() / "sapwood"

    workloads = [workload for workload in WORKLOADS if re.search(arguments.only, workload.title)]
    # PyTorch keeps memory until its process ends, and the server's cache would lack that.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        gpu, ceilings, baselines = pool.submit(measure_peers, workloads).result()
    print(
        f"{gpu}: reads {ceilings.bytes_per_second / 1e9:,.0f} GB/s, "
        f"multiplies at {ceilings.flops / 1e12:,.0f} TFLOP/s\n\n"
        "| Workload | Tokens/s | Limit | Share | PyTorch | Ratio |\n|---|--:|--:|--:|--:|--:|"
    )
    for workload, baseline in zip(workloads, baselines, strict=True):
        rate, limit = measure(binary, workload), workload.limit(ceilings)
        against = f"{baseline:,.0f} | {rate / baseline:.2f}×" if baseline else " | "
        print(
            f"| {workload.title} | {rate:,.0f} | {limit:,.0f} | {rate / limit:.0%} | {against} |",
            flush=True,
        )
    if re.search(arguments.only, title := f"{LLAMA_8B}, launch to first token"):
        print(f"\n{title}: {measure_launch(binary):.2f} s", flush=True)
    if arguments.kernels:
        print_kernels(binary.parent, ceilings)


if __name__ == "__main__":
    main()
