"""A published checkpoint matches transformers too, outliers and all."""

import huggingface_hub
import oracle
import pytest
import tokenizers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The rings of a tree record its years: wide where the summers were wet, narrow where they were"
    " dry. Only the outer ones still carry water to the leaves, and they are called",
    "def fibonacci(n):\n    if n < 2:\n        return n\n",
]


@pytest.fixture(scope="module")
def folder():
    try:
        return huggingface_hub.snapshot_download(
            MODEL, allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"]
        )
    except huggingface_hub.errors.LocalEntryNotFoundError:
        pytest.skip(f"{MODEL} is not cached and cannot be downloaded")


@oracle.on([("cpu", "float32"), *oracle.ROUNDED])
def test_real_weights_match(folder, target):
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    with oracle.launch(folder, target) as running:
        judge = oracle.Oracle(folder, target[1])
        judge.check(running, [tokenizer.encode(text).ids for text in TEXTS])
