"""Compares the tokenizer with Hugging Face's on 1 MB of mixed text: one thread, CPU time.

    python bench/tokenizer.py [--build build] [FOLDER_OR_HUB_ID ...]

With no tokenizer named, it takes SmolLM2's, and trains two on other text of the same kinds: one
like Qwen's with 150,000 tokens, and one like Llama 2's. They are kept in the build folder.
"""

import argparse
import itertools
import json
import os
import random
import subprocess
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import huggingface_hub
import tokenizers

TEXT_BYTES = 1_000_000
TRAINING_BYTES = 12_000_000
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The letters, the longest word and the separator of each made-up language.
LANGUAGES = [
    ([chr(code) for code in range(0x4E00, 0x5A00)], 3, ""),
    ([chr(code) for code in range(0x430, 0x450)], 10, " "),
    ([chr(code) for code in range(0x627, 0x63B)], 7, " "),
    ([*"eainrstlouéèüñçå"], 10, " "),
]


def made_up_paragraphs(rng: random.Random, count: int) -> list[str]:
    """Words follow Zipf's law, as those of real languages do."""
    spelling = random.Random(0)
    weights = list(itertools.accumulate(1 / rank for rank in range(1, 50_001)))
    paragraphs = []
    for letters, longest, separator in LANGUAGES:
        words = [
            "".join(spelling.choices(letters, k=spelling.randint(1, longest))) for _ in weights
        ]
        for _ in range(count // len(LANGUAGES)):
            clauses = [rng.choices(words, cum_weights=weights, k=8) for _ in range(20)]
            ending = f" {rng.randrange(10**6)} {chr(rng.randrange(0x1F600, 0x1F650))}\n\n"
            paragraphs.append(", ".join(map(separator.join, clauses)) + ending)
    return paragraphs


def mixed_text(size_bytes: int, half: int) -> list[str]:
    """Python's manual, its library's code and made-up languages. The halves share no paragraph."""
    rng = random.Random(half)
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[half::2]
    code = "".join(path.read_text(encoding="utf-8") for path in files)
    prose = "".join(sorted(set(topics.values()))[half::2])
    paragraphs = made_up_paragraphs(rng, size_bytes // 1500)
    rng.shuffle(paragraphs)
    kinds = [
        [text[start : start + 1500] for start in range(0, len(text), 1500)]
        for text in (prose, code)
    ]
    mixed = [part for parts in itertools.zip_longest(*kinds, paragraphs) for part in parts if part]
    sizes = itertools.accumulate(len(part.encode()) for part in mixed)
    return [part for part, size in zip(mixed, sizes, strict=True) if size <= size_bytes]


def train(folder: Path, is_byte_level: bool) -> Path:
    if (folder / "tokenizer.json").exists():
        return folder
    library: Any = tokenizers
    pre, decoders = library.pre_tokenizers, library.decoders
    tokenizer = library.Tokenizer(library.models.BPE(byte_fallback=not is_byte_level))
    if is_byte_level:
        words = pre.Split(library.Regex(QWEN_WORDS), "isolated")
        tokenizer.normalizer = library.normalizers.NFC()
        tokenizer.pre_tokenizer = pre.Sequence([words, pre.ByteLevel(False, use_regex=False)])
        tokenizer.decoder = decoders.ByteLevel()
        options = dict(vocab_size=150_000, initial_alphabet=pre.ByteLevel.alphabet())
    else:
        tokenizer.pre_tokenizer = pre.Metaspace()
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
        options = dict(vocab_size=32_000, special_tokens=[f"<0x{n:02X}>" for n in range(256)])
    trainer = library.trainers.BpeTrainer(show_progress=False, **options)
    tokenizer.train_from_iterator(mixed_text(TRAINING_BYTES, half=1), trainer)
    source = json.loads(tokenizer.to_str())
    if not is_byte_level:
        source["added_tokens"] = []
        source["pre_tokenizer"]["split"] = False  # as in Llama 2, the whole text is one word
    folder.mkdir(parents=True, exist_ok=True)
    library.Tokenizer.from_str(json.dumps(source)).save(str(folder / "tokenizer.json"))
    return folder


def locate(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    return Path(huggingface_hub.hf_hub_download(name, "tokenizer.json")).parent


def time_hugging_face(folder: Path, text: str) -> dict[str, Any]:
    """Encodes by the library's fastest call, which leaves out offsets."""
    report: dict[str, Any] = {}

    def timed(name: str, work: Callable[[], Any]) -> Any:
        start = time.process_time()
        result = work()
        report[name] = time.process_time() - start
        return result

    tokenizer = timed("load", lambda: tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json"))
    for name in ("encode", "encode again"):
        report["ids"] = timed(name, lambda: tokenizer.encode_batch_fast([text]))[0].ids
    timed("decode", lambda: tokenizer.decode(report["ids"]))
    return report


def compare(name: str, folder: Path, text_path: Path, build: Path, rounds: int) -> None:
    command = [build / "bench_tokenize", folder, text_path]
    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(json.loads(subprocess.check_output(command)))
        theirs.append(time_hugging_face(folder, text_path.read_text(encoding="utf-8")))
    if ours[0]["ids"] != theirs[0]["ids"]:
        raise SystemExit(f"{name}: the ids differ")
    for task in ("load", "encode", "encode again", "decode"):
        our_ms, their_ms = (1000 * min(run[task] for run in runs) for runs in (ours, theirs))
        print(f"| {name} | {task} | {our_ms:.1f} | {their_ms:.1f} | {their_ms / our_ms:.1f}× |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizers", nargs="*", metavar="FOLDER_OR_HUB_ID")
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--rounds", type=int, default=5, help="the best one counts")
    options = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

    kept = options.build / "bench-tokenizer"
    kept.mkdir(exist_ok=True)
    text_path = kept / "mixed.txt"
    text_path.write_text("".join(mixed_text(TEXT_BYTES, half=0)), encoding="utf-8")
    folders = {name: locate(name) for name in options.tokenizers} or {
        "SmolLM2": locate("HuggingFaceTB/SmolLM2-135M-Instruct"),
        "like Qwen": train(kept / "byte-level", is_byte_level=True),
        "like Llama 2": train(kept / "byte-fallback", is_byte_level=False),
    }
    print("| Tokenizer | Task | Sapwood, ms | Hugging Face, ms | Speed-up |\n|---|---|---|---|---|")
    for name, folder in folders.items():
        compare(name, folder, text_path, options.build, options.rounds)


if __name__ == "__main__":
    main()
