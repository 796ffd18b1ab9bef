"""Small tokenizers with the pipelines of real models, and seeded text to try them on."""

import functools
import json
import random
import unicodedata

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

ACCENTED = "crème brûlée ÅNGSTRÖM đường phố 안녕하세요 İZMİR ΣΟΦΟΣ ǅ ẞ"
SEEN = [
    "A sapling grows one ring a year, and the wood under its bark carries the water.",
    "She'LL say WE'RE late; it's Ann's 'turn', isn't it? I'D've 'ſ gone",
    "7 42 808 2024 9007199254740993 2.718 10,000 ४२ ٢٠ Ⅷ ¾³ utf_8",
    "Really?!... <== [[x]] */ /usr/bin/\n/ $HOME @you #tag a->b c&&d;\r\n",
    "one  two   three\t\tfour \n five\r\n\r\nsix\n\n\n  x\xa0y\u3000z\u2029w\x85v\x0bu\u180et   ",
    "    while ring:\n        ring = ring.next  # walk\n",
    unicodedata.normalize("NFC", ACCENTED),
    unicodedata.normalize("NFD", ACCENTED),
    "oﬃce Ｗｉｄｅ ⑦ ㎞ \u2126 ｶﾞ a\u0323\u0307\u0328 가\u11a7",
    "树木每年长一圈。木の年輪、サクラ。第3圈ring々〇",
    "Годовые кольца حلقات पेड़ के छल्ले วงปี",
    "parseHTMLDocument XMLHttp iOS McRing",
    # Newer than the Unicode tables of PCRE2 or of Hugging Face's normal forms.
    "ok\U0001fa77! \U0001fae9a \U00031350木 \U0001e4d0b \U0001e4f1\u32ff e\u1df6\u0323",
]
UNSEEN = ["🌲 🧑‍🌾 🇳🇴 𝕊 \0\x1f\u200d\ufeff\ufffd", "▁a▁▁b", "<0x0A>", " ", "\n", "<unk>"]
ADDED = [
    AddedToken("<s>", special=True),
    AddedToken("</s>", special=True),
    AddedToken("<｜tool▁call｜>", special=True),
    AddedToken("<tag>", normalized=False),
    AddedToken("<tag>>", normalized=False),
    AddedToken("g>>>", normalized=False),
    AddedToken("\n\n\n", normalized=False),
    AddedToken("[left]", lstrip=True, normalized=False),
    AddedToken("[right]", rstrip=True, special=True),
    AddedToken("[Both é]", lstrip=True, rstrip=True, normalized=True),
    AddedToken("Ring", single_word=True, normalized=True),
    AddedToken("year", single_word=True, normalized=False),
]


def mixtures(count, seed, sources=(*SEEN, *UNSEEN), whole=tuple(t.content for t in ADDED)):
    """Texts glued from scraps of `sources` and, now and then, one of `whole`."""
    rng = random.Random(seed)

    def scrap():
        if whole and rng.random() < 0.2:
            return rng.choice(["", " ", "  \n"]) + rng.choice(whole) + rng.choice(["", " ", ">"])
        source = rng.choice(sources)
        start = rng.randrange(len(source))
        return source[start : start + rng.choice([1, 2, 4, 8, 16, 64])]

    return ["".join(scrap() for _ in range(rng.randint(1, 12))) for _ in range(count)]


@functools.cache
def _train(is_byte_level):
    """Merges cross word boundaries, so a cut in the wrong place changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    if is_byte_level:
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre.ByteLevel.alphabet() if is_byte_level else []
    texts = mixtures(600, 0, SEEN, ()) + [letter * 16 for letter in "aA \n.木7"] * 20
    if not is_byte_level:
        texts += [text.replace(" ", "▁") for text in texts]
    trainer = trainers.BpeTrainer(vocab_size=1400, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


def _assemble(is_byte_level, extra, normalizer, steps, decoder, **options):
    vocab, merges = _train(is_byte_level)
    vocab = {token: index for index, token in enumerate(dict.fromkeys([*vocab, *extra]))}
    tokenizer = Tokenizer(models.BPE(vocab, merges, **options))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre.Sequence(list(steps)) if steps else None
    tokenizer.decoder = decoder
    tokenizer.add_tokens(ADDED)
    frame = [(token, tokenizer.token_to_id(token)) for token in ("<s>", "</s>")]
    template = processors.TemplateProcessing("<s> $A </s> </s>", special_tokens=frame)
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return tokenizer


def byte_level(*steps, normalizer=None, **options):
    """A string among `steps` is a pattern whose matches are isolated."""
    steps = [pre.Split(Regex(s), "isolated") if isinstance(s, str) else s for s in steps]
    if not any(isinstance(step, pre.ByteLevel) for step in steps):
        steps.append(pre.ByteLevel(add_prefix_space=False, use_regex=False))
    unreachable = ["Ġsapling", "Ġcarries", "Ġwater", "Ġwood"]  # unless merges are ignored
    return _assemble(True, unreachable, normalizer, steps, decoders.ByteLevel(), **options)


def sentencepiece(*steps, normalizer=None, strip=1, last_byte=0xFF, **options):
    fused = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    decoder = options.pop("decoder", decoders.Sequence([*fused, decoders.Strip(" ", strip, 0)]))
    extra = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(last_byte + 1))]
    options = dict(unk_token="<unk>", fuse_unk=True, byte_fallback=True) | options
    options = {name: value for name, value in options.items() if value is not None}
    return _assemble(False, extra, normalizer, steps, decoder, **options)


def roberta():
    tokenizer = byte_level(pre.ByteLevel(add_prefix_space=True))
    end, start = ((token, tokenizer.token_to_id(token)) for token in ("</s>", "<s>"))
    tokenizer.post_processor = processors.RobertaProcessing(end, start)
    return tokenizer


CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
SYMBOLS = r"| ?[^\s\p{L}\p{N}]+[\r\n]*" + SPACES
SLASHED_SYMBOLS = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + SPACES


def cased_words(ending="", without=""):
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}" + without + "]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}" + without + "]"
    return f"{LEAD}{upper}*{lower}+{ending}|{LEAD}{upper}+{lower}*{ending}"


LLAMA3 = CONTRACTION + "|" + LEAD + r"\p{L}+|\p{N}{1,3}" + SYMBOLS  # also GLM and Phi-4
QWEN = CONTRACTION + "|" + LEAD + r"\p{L}+|\p{N}" + SYMBOLS
TEKKEN = cased_words() + r"|\p{N}" + SLASHED_SYMBOLS
GPT_OSS = cased_words(CONTRACTION + "?") + r"|\p{N}{1,3}" + SLASHED_SYMBOLS
KIMI = r"[\p{Han}]+|" + cased_words(CONTRACTION + "?", r"&&[^\p{Han}]") + r"|\p{N}{1,3}" + SYMBOLS
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[一-龥\u3040-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*" + SPACES,
]
DEEPSEEK_CODER = [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", r"\s+$", "[一-龥\u0800-一가-\ud7ff]+"]
MARK_SPACES = norm.Replace(" ", "▁")

MODELS = {
    "llama2": lambda: sentencepiece(normalizer=norm.Sequence([norm.Prepend("▁"), MARK_SPACES])),
    "llama3": lambda: byte_level(LLAMA3, ignore_merges=True),
    "mistral": lambda: sentencepiece(pre.Metaspace(prepend_scheme="first", split=False)),
    "tekken": lambda: byte_level(TEKKEN, ignore_merges=True),
    "qwen": lambda: byte_level(QWEN, normalizer=norm.NFC()),
    "smollm": lambda: byte_level(pre.Digits(True), pre.ByteLevel(add_prefix_space=False)),
    "gemma": lambda: sentencepiece(
        pre.Split(" ", "merged_with_previous"), normalizer=MARK_SPACES, strip=0
    ),
    "deepseek": lambda: byte_level(*DEEPSEEK, normalizer=norm.Sequence([])),
    "deepseek-coder": lambda: byte_level(*DEEPSEEK_CODER, pre.Digits(True)),
    "gpt-oss": lambda: byte_level(GPT_OSS, ignore_merges=True),
    "kimi": lambda: byte_level(KIMI, ignore_merges=True),
    "falcon": lambda: byte_level(
        pre.Punctuation("contiguous"), pre.ByteLevel(False), pre.Digits(False), "[0-9][0-9][0-9]"
    ),
    "roberta": roberta,
}

BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
FIRST = pre.Metaspace(prepend_scheme="first")

# What no model above uses.
PARTS = {
    **{
        f"{behavior}-{invert}": functools.partial(
            byte_level, pre.Split(Regex(r"[aeiou ]|\d+|(?=r)"), behavior, invert)
        )
        for behavior in BEHAVIORS
        for invert in (False, True)
    },
    "dialect-sets": lambda: byte_level(
        r"[\w&&[^\d[a-f]]]{,3}\b|[^\S\n]\h|\p{^L}\u0020|[\W\x41]{2}|\p{Hiragana}+|[]^]"
    ),
    "dialect-repeats": lambda: byte_level(r"\p{N}{1,3}+|^\w{2}?e|\s++$|r.{1,4}?g|o{|(?i)a|WE"),
    "whitespace": lambda: byte_level(pre.Whitespace(), normalizer=norm.NFKC()),
    "bert-words": lambda: byte_level(pre.BertPreTokenizer(), normalizer=norm.NFKD()),
    "uncased": lambda: byte_level(
        pre.WhitespaceSplit(),
        pre.CharDelimiterSplit("e"),
        normalizer=norm.Sequence([norm.NFD(), norm.StripAccents(), norm.Lowercase()]),
    ),
    "whole-text": lambda: byte_level(ignore_merges=True),
    "stripped": lambda: sentencepiece(FIRST, normalizer=norm.Strip(), strip=2),
    "replaced": lambda: sentencepiece(
        pre.Digits(), FIRST, normalizer=norm.Replace(Regex(r"\s+|e"), "_")
    ),
    "metaspace": lambda: sentencepiece(
        pre.Punctuation(), pre.Metaspace(), decoder=decoders.Metaspace(), byte_fallback=False
    ),
    "some-bytes": lambda: sentencepiece(pre.Metaspace(prepend_scheme="never"), last_byte=0xEF),
    "unfused": lambda: sentencepiece(byte_fallback=False, fuse_unk=False, decoder=None),
    "no-unknown": lambda: sentencepiece(
        byte_fallback=False, unk_token=None, decoder=decoders.Strip("e", 1, 0)
    ),
}
