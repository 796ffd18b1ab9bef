"""A folder with Kimi's tiktoken.model gives the ids of the tiktoken library."""

import base64
import json
import random

import pytest
import tiktoken
from support import checkpoints, server
from tokenizer_pipelines import SEEN, UNSEEN, mixtures

UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LEAD, SUFFIX = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = (
    rf"[\p{{Han}}]+|{LEAD}{UPPER}*{LOWER}+{SUFFIX}|{LEAD}{UPPER}+{LOWER}*{SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
NAMED = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 11: "<|tool_call_begin|>", 255: "[PAD]"}


def make_tokens(rng):
    """Scraps of text in any order, so that merges tie and some tokens are out of their reach."""
    text = "".join(SEEN).encode()
    scraps = {bytes([byte]) for byte in range(256)} | {b"a" * count for count in range(1, 9)}
    for size in (2, 3, 4, 6):
        scraps |= {text[at : at + size] for at in rng.sample(range(len(text)), len(text) // 2)}
    return rng.sample(sorted(scraps), len(scraps))


def write(folder, tokens, **changes):
    lines = [b"%s %d" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_bytes(b"\r\n".join(lines))
    named = {
        len(tokens) + offset: dict(content=name, special="tool" not in name, normalized=False)
        for offset, name in NAMED.items()
    }
    config = dict(tokenizer_class="TikTokenTokenizer", added_tokens_decoder=named)
    config |= dict(bos_token="[BOS]", eos_token="[EOS]") | changes
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("seed", range(2))
def test_ids_and_text_are_the_same(tmp_path, seed):
    tokens = make_tokens(random.Random(seed))
    write(tmp_path, tokens)
    ranks = {token: rank for rank, token in enumerate(tokens)}
    ids = range(len(tokens), len(tokens) + 256)
    special = {NAMED.get(id - ids[0], f"<|reserved_token_{id}|>"): id for id in ids}
    reference = tiktoken.Encoding(
        "kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special
    )
    texts = SEEN + UNSEEN + mixtures(600, seed, whole=(*NAMED.values(), [*special][40]))
    texts += [unit * count + "x" for unit in "aA \n木" for count in (7, 3001)]

    flags = ["--tokenizer-path", tmp_path, "--load-format", "dummy", "--json-model-override-args"]
    with server.launch(checkpoints.shared(), *flags, '{"vocab_size": 4096}') as running:
        encoded = running.reply("/tokenize", prompt=texts)["tokens"]
        for text, actual in zip(texts, encoded, strict=True):
            same = actual == reference.encode(text, allowed_special="all")  # too long for a diff
            assert same, ascii(text[:400])
        decoded = running.reply("/detokenize", tokens=encoded, skip_special_tokens=False)["text"]
        assert decoded == texts
        marks = [special["<|im_end|>"], special["<|tool_call_begin|>"]]
        assert running.reply("/detokenize", tokens=marks)["text"] == "<|tool_call_begin|>"


BYTES = [bytes([byte]) for byte in range(256)]


@pytest.mark.parametrize(
    ("tokens", "more", "changes", "message"),
    [
        (BYTES, "\nYWI= x", {}, "line 257 is not a token"),
        (BYTES, "\nY*I= 256", {}, "line 257 is not a token"),
        (BYTES, "\nYWI=", {}, "line 257 is not a token"),
        (BYTES, "\nYWI= 300", {}, "no token has rank 256"),
        (BYTES, "\nYWI= 3", {}, "id 3 twice"),
        (BYTES[1:], "", {}, "only 255 of the 256 bytes"),
        (BYTES, "", dict(tokenizer_class="QWenTokenizer"), "not QWenTokenizer"),
        (BYTES, "", dict(added_tokens_decoder={7: dict(content="x")}), "adds token 7"),
    ],
)
def test_a_file_that_cannot_be_followed_is_refused(tmp_path, tokens, more, changes, message):
    write(tmp_path, tokens, **changes)
    with open(tmp_path / "tiktoken.model", "a") as file:
        file.write(more)
    refusal = server.refusal(checkpoints.shared(), "--tokenizer-path", tmp_path)
    assert "tiktoken.model" in refusal and message in refusal
