"""WordPiece and Unigram, with their normalizers, give what Hugging Face's library gives."""

import random

import huggingface_hub
import pytest
from test_tokenizer_parity import assert_same_ids, assert_same_text, every_character, serve
from tokenizer_pipelines import ADDED, SEEN, UNSEEN, byte_level, mixtures
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

__all__ = ["serve"]

TEXTS = SEEN + UNSEEN + mixtures(400, seed=3) + ["x" * 100, "é" * 101, "a" * 5000 + " do not ."]


def word_piece(cleanup=True, **normalizing):
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(**normalizing)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece(cleanup=cleanup)
    trainer = trainers.WordPieceTrainer(
        vocab_size=900, special_tokens=["[UNK]"], show_progress=False
    )
    tokenizer.train_from_iterator(mixtures(600, 0, SEEN, ()), trainer)
    tokenizer.add_tokens(ADDED)
    return tokenizer


def unigram(byte_fallback):
    """Whole scores make ties common."""
    rng = random.Random(0)
    text = " ".join(SEEN[:9]).replace(" ", "▁")
    pieces = {text[start : start + rng.choice([1, 1, 2, 3, 6])] for start in range(len(text))}
    pieces = ["<unk>", *sorted(pieces), *(f"<0x{byte:02X}>" for byte in range(0xF0))]
    scored = [(piece, float(-rng.randint(1, 6))) for piece in pieces]
    tokenizer = Tokenizer(models.Unigram(scored, 0, byte_fallback))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_tokens(ADDED)
    return tokenizer


PIPELINES = {
    "uncased": word_piece,
    "cased": lambda: word_piece(cleanup=False, lowercase=False),
    "raw": lambda: word_piece(clean_text=False, handle_chinese_chars=False, strip_accents=False),
    "unigram": lambda: unigram(byte_fallback=False),
    "unigram-bytes": lambda: unigram(byte_fallback=True),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_ids_and_text_are_the_same(serve, name):
    source = PIPELINES[name]().to_str()
    reference = Tokenizer.from_str(source)
    with serve(source) as (running, _):
        assert_same_text(running, reference, assert_same_ids(running, reference, TEXTS))


def test_bert_normalizes_every_character_the_same(serve):
    reference = byte_level(normalizer=normalizers.BertNormalizer(True, True, True, False))
    with serve(reference.to_str()) as (running, _):
        assert_same_ids(running, reference, every_character("a{}b"))


def test_a_published_character_map_and_vocabulary_give_the_same_ids(serve):
    try:
        path = huggingface_hub.hf_hub_download("FacebookAI/xlm-roberta-base", "tokenizer.json")
    except huggingface_hub.errors.LocalEntryNotFoundError:
        pytest.skip("the tokenizer of XLM-RoBERTa is not cached and cannot be downloaded")
    reference = Tokenizer.from_file(path)
    with serve(reference.to_str()) as (running, _):
        assert_same_ids(
            running, reference, TEXTS + every_character("{} ") + ["ｅ\u0301\r\nﬁ\u0323"]
        )
