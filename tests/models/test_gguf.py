"""A GGUF file gives the logprobs of what the gguf library dequantizes, and its own tokens."""

import itertools
import json
import re
import shutil
import struct
import subprocess

import numpy as np
import pytest
import test_expert_families
import torch
import transformers
from oracle import ROUNDED, on
from support import checkpoints, server
from support.mock_hub import MODEL, MockHub
from test_quantized_schemes import INT8, REFERENCE, assert_matches, weight_bytes

gguf = pytest.importorskip("gguf")

# Where a block holds its float16 factors. The library cannot write these types, so their blocks are
# random bytes, which also uses every bit.
FACTORS = dict(
    Q2_K=[80, 82], Q3_K=[108], Q4_K=[0, 2], Q5_K=[0, 2], Q6_K=[208], IQ4_NL=[0], IQ4_XS=[0]
)
TYPES = [*FACTORS, "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4", "F16", "BF16"]
KEYS = dict(
    block_count="num_hidden_layers",
    context_length="max_position_embeddings",
    embedding_length="hidden_size",
    feed_forward_length="intermediate_size",
    head_count="num_attention_heads",
    head_count_kv="num_key_value_heads",
    key_length="head_dim",
    rope_freq_base="rope_theta",
    expert_count="num_experts",
    expert_used_count="num_experts_per_tok",
    expert_feed_forward_length="moe_intermediate_size",
    bos_token_id="bos_token_id",
    eos_token_id="eos_token_id",
)


def encode(values, name):
    kind = gguf.GGMLQuantizationType[name]
    if name not in FACTORS:
        return gguf.quantize(values, kind)
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    shape = (values.size // size, block_bytes)
    blocks = np.random.default_rng(values.size).integers(0, 256, shape, np.uint8)

    def set_factors(factors):
        for offset, factor in zip(FACTORS[name], factors, strict=False):
            blocks[:, offset : offset + 2] = np.float16([factor]).view(np.uint8)
        return gguf.dequantize(blocks, kind)

    # The minimums are weighted so that the values average zero.
    ratio = set_factors([1, 0]).mean() / -set_factors([0, 1]).mean() if FACTORS[name][1:] else 0
    step = values.std() / set_factors([1, ratio]).std()
    set_factors([step, step * ratio])
    return blocks.reshape(*values.shape[:-1], -1)


def add_tokenizer(writer, folder):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in checkpoints.SPECIAL_TOKENS else 1 for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_chat_template(checkpoints.CHAT_TEMPLATE)


def convert(folder, architecture, choose_type, add_tokenizer=add_tokenizer):
    """Returns the file, and leaves its dequantized weights in the folder."""
    config, tensors = checkpoints.read_config(folder), checkpoints.read_tensors(folder)
    writer = gguf.GGUFWriter(folder / "model.gguf", architecture)
    for key, field in KEYS.items():
        if field in config:
            getattr(writer, f"add_{key}")(config[field])
    add_tokenizer(writer, folder)
    [known] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(known, config["num_hidden_layers"])

    def add(name, values):
        kind = choose_type(name) if values.ndim > 1 and "mlp.gate." not in name else "F32"
        data = encode(values.float().contiguous().numpy(), kind)
        restored = torch.tensor(gguf.dequantize(data, gguf.GGMLQuantizationType[kind]))
        if architecture == "llama" and re.search("[qk]_proj", name):
            data = data.reshape(-1, 2, 32, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        stored_name = names.get_name(name, (".weight",))
        writer.add_tensor(stored_name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
        return restored

    for name, tensor in tensors.items():
        if name.endswith("experts.gate_up_proj"):
            halves = zip(("gate", "up"), tensor.chunk(2, 1), strict=True)
            parts = [add(name.replace("gate_up", part) + ".weight", half) for part, half in halves]
            tensors[name] = torch.cat(parts, 1)
        else:
            tensors[name] = add(name.removesuffix(".weight") + ".weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    checkpoints.write_tensors(folder, tensors)
    return folder / "model.gguf"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Has every type. A gate and its up projection share one, as they do in published files."""
    folder = tmp_path_factory.mktemp("llama")
    checkpoints.make("llama", folder, intermediate_size=256, num_hidden_layers=3)
    types, chosen = itertools.cycle(TYPES), {}

    def choose(name):
        key = name.replace("up_proj", "gate_proj")
        return chosen.get(key) or chosen.setdefault(key, next(types))

    return convert(folder, "llama", choose)


@on([REFERENCE, *ROUNDED])
def test_every_type_matches(llama, target):
    assert "dequantized" not in assert_matches(llama, llama.parent, target, INT8)


@on([REFERENCE, *ROUNDED])
def test_experts_and_a_tied_head_match(tmp_path, target):
    sizes = dict(num_experts=4, num_experts_per_tok=4, moe_intermediate_size=64, rope_theta=1e5)
    test_expert_families.make("qwen3_moe", tmp_path, True, tie_word_embeddings=True, **sizes)
    model = convert(tmp_path, "qwen3moe", lambda name: "Q8_0" if "down" in name else "Q4_K")
    assert_matches(model, tmp_path, target, INT8)
    assert weight_bytes(model) == pytest.approx(model.stat().st_size, 0.1)


def test_the_tokenizer_and_the_template_are_those_of_the_file(llama):
    original = transformers.AutoTokenizer.from_pretrained(llama.parent)
    messages = [dict(role="user", content="a tale of  two  oaks, née 1859")]
    text = original.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    request = json.dumps(dict(messages=messages))
    assert (
        subprocess.check_output([server.BINARY, "render", llama], input=request, text=True) == text
    )
    with server.launch(llama, "--max-total-tokens", 256) as running:
        assert running.reply("/tokenize", prompt=text)["tokens"] == original.encode(text)


def test_sentencepiece_merges_by_score(tmp_path):
    scores = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -3, "bc": -2, "▁a": -4, "▁ab": -1}
    tokens = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *scores]

    def add_pieces(writer, _):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens)
        writer.add_token_types([3, 3] + [6] * 256 + [1] * len(scores))
        writer.add_token_scores([float(scores.get(token, 0)) for token in tokens])

    model = convert(checkpoints.make("llama", tmp_path), "llama", lambda _: "Q8_0", add_pieces)
    with server.launch(model, "--max-total-tokens", 256) as running:
        ids = running.reply("/tokenize", prompt="abc abé")["tokens"]
        assert [tokens[id] for id in ids] == ["<s>", "▁a", "bc", "▁ab", "<0xC3>", "<0xA9>"]
        assert running.reply("/detokenize", tokens=ids[1:])["text"] == "abc abé"


def test_a_file_on_the_hub_is_named_by_its_path_or_its_type(llama, tmp_path):
    with MockHub() as hub:
        hub.publish({"tiny-Q4_K_M.gguf": llama.read_bytes(), "tiny-IQ4_K_M.gguf": b"other"})
        home = dict(HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path), HF_ENDPOINT=hub.url)
        assert "tiny-IQ4_K_M.gguf" in server.refusal(f"{MODEL}:Q8_0", env=home)
        assert "GGUF" in server.refusal(MODEL, env=home)
        for name, offline in ("/tiny-Q4_K_M.gguf", "0"), (":q4_k_m", "0"), (":Q4_K_M", "1"):
            environment = home | dict(HF_HUB_OFFLINE=offline)
            with server.launch(MODEL + name, "--max-total-tokens", 256, env=environment):
                pass
    assert [path.name for path in tmp_path.rglob("*.gguf")] == ["tiny-Q4_K_M.gguf"]


def _with_entry(field, value):
    """Changes one field of the embedding's entry in the header."""
    skipped, layout = dict(columns=(4, "<Q"), type=(20, "<I"), offset=(24, "<Q"))[field]

    def damage(data):
        at = data.index(b"token_embd.weight") + len(b"token_embd.weight") + skipped
        return data[:at] + struct.pack(layout, value) + data[at + struct.calcsize(layout) :]

    return damage


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-4000], "is cut short"),
        (lambda data: data[:900], "is cut short"),
        (lambda data: data[:4] + struct.pack("<I", 1) + data[8:], "version 1"),
        (lambda data: data[:16] + b"\xff" * 8 + data[24:], "is damaged"),
        (lambda data: data.replace(b"llama", b"llamb", 1), '"llamb" is not supported'),
        (lambda data: data.replace(b"gpt-2", b"gpt-9", 1), "--tokenizer-path"),
        (lambda data: data.replace(b"blk.1.ffn_down", b"blk.1.ffn_dawn"), "blk.1.ffn_down.weight"),
        (lambda data: data.replace(b"blk.1.ffn_down", b"blk.0.ffn_down"), "two tensors named"),
        (_with_entry("type", 16), "IQ2_XXS"),
        (_with_entry("columns", 0), "token_embd.weight has a dimension of 0"),
        (_with_entry("columns", 2**40), "token_embd.weight has a dimension of"),
        (_with_entry("offset", 2), "token_embd.weight does not start at a multiple of 32"),
        (_with_entry("offset", 2**40), "tensor token_embd.weight ends"),
        (_with_entry("offset", 2**63), "bytes before tensor token_embd.weight"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused(llama, tmp_path, damage, words):
    path = shutil.copy(llama, tmp_path / "damaged.gguf")
    path.write_bytes(damage(path.read_bytes()))
    assert words in server.refusal(path)
