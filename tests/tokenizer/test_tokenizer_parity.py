"""/tokenize and /detokenize give what Hugging Face's libraries give."""

import json
import random
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import transformers
from support import checkpoints, server
from tokenizer_pipelines import MODELS, PARTS, SEEN, UNSEEN, byte_level, mixtures
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    model = tmp_path_factory.mktemp("model")
    checkpoints.make("llama", model, vocab_size=2048)

    @contextmanager
    def launch(source, **other_files):
        """Yields a server with this tokenizer.json, and the tokenizer's folder."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "tokenizer.json").write_text(source, encoding="utf-8")
            for name, content in other_files.items():
                Path(folder, f"{name}.json").write_text(json.dumps(content))
            with server.launch(model, "--tokenizer-path", folder) as running:
                yield running, folder

    return launch


def assert_same_ids(running, reference, texts, add_special_tokens=True):
    reply = running.reply("/tokenize", prompt=texts, add_special_tokens=add_special_tokens)
    expected = reference.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
    for text, ids, encoding in zip(texts, reply["tokens"], expected, strict=True):
        same = ids == encoding.ids  # some are too long for a diff
        assert same, ascii(text[:400])
    return reply["tokens"]


def assert_same_text(running, reference, sequences):
    for skip in (True, False):
        reply = running.reply("/detokenize", tokens=sequences, skip_special_tokens=skip)
        for ids, text in zip(sequences, reply["text"], strict=True):
            assert text == reference.decode(ids, skip_special_tokens=skip), ids


@pytest.mark.parametrize("name", MODELS | PARTS)
def test_ids_and_text_are_the_same(serve, name):
    source = (MODELS | PARTS)[name]().to_str()
    reference = Tokenizer.from_str(source)
    texts = SEEN + UNSEEN + mixtures(400, seed=name)
    with serve(source) as (running, _):
        assert_same_text(running, reference, assert_same_ids(running, reference, texts))
        assert_same_ids(running, reference, ["", *SEEN], add_special_tokens=False)
        if name in MODELS:
            runs = [unit * 5000 + "x" for unit in [*"aA \n.木7🌲", " \n", "\u0301\u0323"]]
            assert_same_ids(running, reference, runs)


def test_broken_characters_decode_the_same_at_byte_level(serve):
    reference = MODELS["llama3"]()
    rng = random.Random(0)
    sequences = [rng.choices(range(reference.get_vocab_size()), k=12) for _ in range(500)]
    with serve(reference.to_str()) as (running, _):
        assert_same_text(running, reference, sequences)


def every_character(frame):
    """Of the planes in use; the long runs of ideographs and private use are thinned out."""
    dense = [*range(0x4E10), *range(0x9FF0, 0xD800), *range(0xF900, 0x20000)]
    codes = [*dense, *range(0x20000, 0x33500, 61), *range(0x2F800, 0x2FA20)]
    framed = [frame.format(chr(code)) for code in codes]
    return ["".join(framed[start : start + 100]) for start in range(0, len(framed), 100)]


def test_every_character_has_the_same_category(serve):
    # Each category takes its own number of the digits that follow it away.
    categories = [r"\s", r"\p{Han}", *(rf"\p{{{name}}}" for name in ["Lu", "Ll", *"LMNPS"])]
    pattern = "|".join(f"(?<={name})(?<!7)7{{{n + 1}}}" for n, name in enumerate(categories))
    reference = byte_level(pre_tokenizers.Split(Regex(pattern), "removed"))
    with serve(reference.to_str()) as (running, _):
        assert_same_ids(running, reference, every_character("{}777777777"))


@pytest.mark.parametrize("form", [normalizers.NFC, normalizers.NFKD, normalizers.StripAccents])
def test_every_character_has_the_same_normal_form(serve, form):
    reference = byte_level(normalizer=form())
    with serve(reference.to_str()) as (running, _):
        assert_same_ids(running, reference, every_character("a{}\u0323"))


def test_older_spellings_of_the_file_mean_the_same(serve):
    source = json.loads(MODELS["llama3"]().to_str())
    source["model"]["merges"] = [" ".join(merge) for merge in source["model"]["merges"]]
    del source["model"]["type"]
    escaped = json.dumps(source, indent=1, sort_keys=True)
    with serve("\ufeff" + escaped.replace("\n", "\r\n")) as (running, _):
        assert_same_ids(running, Tokenizer.from_str(escaped), SEEN + mixtures(100, seed=1))


def flags(content, **set_flags):
    unset = dict.fromkeys(["lstrip", "rstrip", "single_word", "normalized", "special"], False)
    return dict(content=content, **unset | set_flags)


CONFIGS = {
    "asks-for-bos": dict(bos_token="<s>", eos_token="</s>", add_bos_token=True, add_eos_token=True),
    "declines-bos": dict(bos_token="<s>", add_bos_token=False),
    "names-tokens": dict(
        eos_token="<new>",
        bos_token="<tag>",
        pad_token=flags("[pad]", lstrip=True) | {"__type": "AddedToken"},
        image_token="<image>",
        additional_special_tokens=["ring", "<more>"],
    ),
    "lists-tokens": dict(
        eos_token="<new>",
        added_tokens_decoder={
            "10001": flags("<new>"),
            "9000": flags("<more>", special=True),
            "8000": flags("<tag>", rstrip=True),
        },
    ),
}


@pytest.mark.parametrize("has_post_processor", [True, False])
@pytest.mark.parametrize("name", CONFIGS)
def test_the_config_counts_as_in_transformers(serve, name, has_post_processor):
    tokenizer = MODELS["qwen"]()
    if not has_post_processor:
        tokenizer.post_processor = None
    files = dict(
        tokenizer_config=CONFIGS[name] | dict(tokenizer_class="PreTrainedTokenizerFast"),
        special_tokens_map=dict(unk_token="<old>"),
    )
    whole = ["<new>", "<tag>", "[pad]", "<image>", "<more>", "<old>", "ring"]
    with serve(tokenizer.to_str(), **files) as (running, folder):
        reference = transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer
        sequences = assert_same_ids(running, reference, mixtures(100, seed=2, whole=whole))
        assert_same_text(running, reference, sequences)
