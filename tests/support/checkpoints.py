"""Tiny random checkpoints of real architectures, with a tokenizer and a chat template.

    checkpoints.make("qwen3", folder, tie_word_embeddings=True)   # a folder of the caller's own
    checkpoints.shared("llama")                                   # made once; leave it as it is

transformers says which tensors a config has. Their values are drawn at scales where each one
matters, so that leaving any of them out changes the logprobs.
"""

import functools
import itertools
import json
import string
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

VOCABULARY = 384
CONTEXT = 2048
WINDOW = 40
SPECIAL_TOKENS = ["<|begin|>", "<|end|>", "<|turn|>"]
BOS, EOS = 0, 1

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|turn|>{{ message.role }}\n{{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

_COMMON = dict(
    vocab_size=VOCABULARY,
    hidden_size=256,
    intermediate_size=320,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=CONTEXT,
    torch_dtype="bfloat16",
    bos_token_id=BOS,
    eos_token_id=EOS,
    pad_token_id=None,
)

# Each family's own keys. What is left out tests that our defaults are those of transformers.
FAMILIES = dict(
    llama=dict(rope_theta=50000.0),
    mistral=dict(sliding_window=WINDOW),
    ministral=dict(
        head_dim=64, sliding_window=WINDOW, layer_types=["full_attention", "sliding_attention"]
    ),
    qwen2=dict(tie_word_embeddings=True),
    qwen3=dict(),
    gemma2=dict(head_dim=64, sliding_window=WINDOW, attn_logit_softcapping=4.0),
    gemma3_text=dict(
        head_dim=64,
        query_pre_attn_scalar=80,
        sliding_window=WINDOW,
        sliding_window_pattern=2,
        rope_local_base_freq=3000.0,
        rope_scaling=dict(rope_type="linear", factor=4.0),
    ),
    phi3=dict(partial_rotary_factor=0.75),
    smollm3=dict(no_rope_layer_interval=2),
)

_SHARED = tempfile.TemporaryDirectory(prefix="sapwood-checkpoints-")


def read_config(folder):
    return json.loads(Path(folder, "config.json").read_text())


def write_config(folder, config):
    Path(folder, "config.json").write_text(json.dumps(config, indent=1))


def read_tensors(folder):
    """Copies, because the file may be written again while they live."""
    stored = load_file(Path(folder, "model.safetensors"))
    return {name: tensor.clone() for name, tensor in stored.items()}


def write_tensors(folder, tensors):
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})


def _write_tokenizer(folder):
    """Byte-level BPE: the special tokens, every byte, then pairs of letters."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    pieces = SPECIAL_TOKENS + sorted(byte_level.alphabet())
    pairs = itertools.product("Ġetao", string.ascii_lowercase)
    merges = list(itertools.islice(pairs, VOCABULARY - len(pieces)))
    pieces += ["".join(pair) for pair in merges]

    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, merges)
    )
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = dict(
        tokenizer_class="PreTrainedTokenizerFast",
        bos_token=SPECIAL_TOKENS[BOS],
        eos_token=SPECIAL_TOKENS[EOS],
        chat_template=CHAT_TEMPLATE,
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _draw(name, shape, config, generator):
    noise = torch.randn(shape, generator=generator)
    is_gemma = config.model_type.startswith("gemma")
    if name.endswith("bias"):
        return noise / 4
    if name.endswith("norm.weight"):
        # The last one has both signs, or a tied head would only ever repeat its input.
        scale = 2 * noise if name == "model.norm.weight" else 1 + noise / 5
        return scale - 1 if is_gemma else scale
    return noise * shape[-1] ** -0.5 * (2 if "q_proj" in name else 1)


def make(family, folder, seed=0, **changes):
    """Writes a bfloat16 checkpoint whose config has these changes, and returns its folder."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    written = dict(model_type=family) | _COMMON | FAMILIES.get(family, {}) | changes
    write_config(folder, written)
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(config)
    write_config(folder, dict(architectures=[type(skeleton).__name__]) | written)

    generator = torch.Generator().manual_seed(seed)
    tensors = {
        name: _draw(name, parameter.shape, config, generator).bfloat16()
        for name, parameter in skeleton.named_parameters()
    }
    write_tensors(folder, tensors)
    _write_tokenizer(folder)
    return folder


@functools.cache
def shared(family="llama"):
    return make(family, Path(_SHARED.name, family))
