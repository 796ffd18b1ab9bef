"""Tiny random checkpoints of the families that see, with their processors' files.

Their towers have the awkward sizes of the real ones: heads of 72 and 80, an inner width that is no
multiple of 8, and tiles that patches do not fill.
"""

import functools
import json
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from support import checkpoints

QWEN_MARKERS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
IDEFICS_MARKERS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
IMAGE_TOKEN = checkpoints.VOCABULARY
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"

_TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_TEXT = dict(
    vocab_size=IMAGE_TOKEN + 8,
    hidden_size=256,
    intermediate_size=320,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=checkpoints.CONTEXT,
    bos_token_id=checkpoints.BOS,
    eos_token_id=checkpoints.EOS,
)
_IDS = dict(
    image_token_id=IMAGE_TOKEN,
    vision_start_token_id=IMAGE_TOKEN + 1,
    vision_end_token_id=IMAGE_TOKEN + 2,
    video_token_id=IMAGE_TOKEN + 3,
)
_SECTIONS = dict(mrope_section=[8, 12, 12])

FAMILIES = dict(
    qwen2_vl=dict(
        text_config=_TEXT | dict(rope_parameters=_SECTIONS | dict(rope_theta=300.0)),
        vision_config=dict(depth=2, embed_dim=160, num_heads=2, mlp_ratio=2, hidden_size=256),
        **_IDS,
    ),
    qwen2_5_vl=dict(
        rope_scaling=_SECTIONS | dict(type="mrope"),
        rope_theta=300.0,
        vision_config=dict(
            depth=3,
            hidden_size=160,
            num_heads=2,
            intermediate_size=204,
            out_hidden_size=256,
            fullatt_block_indexes=[1],
        ),
        **_TEXT,
        **_IDS,
    ),
    qwen3_vl=dict(
        text_config=_TEXT
        | dict(
            model_type="qwen3_vl_text",
            rope_theta=300.0,
            rope_scaling=dict(rope_type="default", mrope_section=[26, 20, 18]),
        ),
        vision_config=dict(
            depth=3,
            hidden_size=144,
            num_heads=2,
            intermediate_size=208,
            out_hidden_size=256,
            num_position_embeddings=49,
            deepstack_visual_indexes=[0, 1],
        ),
        **_IDS,
    ),
    idefics3=dict(
        text_config=_TEXT | dict(model_type="llama", architectures=["VLlama3ForCausalLM"]),
        vision_config=dict(
            num_hidden_layers=2,
            hidden_size=144,
            num_attention_heads=2,
            intermediate_size=208,
            image_size=128,
            patch_size=14,
        ),
        scale_factor=3,
        image_token_id=IMAGE_TOKEN,
    ),
)

_SHARED = tempfile.TemporaryDirectory(prefix="sapwood-vision-")


def _draw(name, shape, generator):
    noise = torch.randn(shape, generator=generator)
    if name.endswith("bias"):
        return noise / 4
    if len(shape) == 1:
        return 2 * noise if name.endswith("_model.norm.weight") else 1 + noise / 5
    if "embed_tokens" in name or "pos" in name.split(".")[-2] and "post" not in name:
        return noise
    return noise * noise[0].numel() ** -0.5 * (2 if "q_proj" in name else 1)


def _write_processor(folder, family):
    is_qwen = family.startswith("qwen")
    tokenizer = tokenizers.Tokenizer.from_file(str(checkpoints.shared() / "tokenizer.json"))
    tokenizer.add_special_tokens(QWEN_MARKERS if is_qwen else IDEFICS_MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    template = _TEMPLATE.replace("IMAGE", QWEN_IMAGE if is_qwen else "<image>")
    (folder / "chat_template.jinja").write_text(template)
    qwen = dict(
        image_processor_type="Qwen2VLImageProcessor",
        patch_size=16 if family == "qwen3_vl" else 14,
        min_pixels=3136,
        max_pixels=120000,
    )
    idefics = dict(
        image_processor_type="Idefics3ImageProcessor",
        size=dict(longest_edge=256),
        max_image_size=dict(longest_edge=128),
        image_mean=[0.4, 0.5, 0.6],
    )
    files = dict(
        tokenizer_config=dict(tokenizer_class="PreTrainedTokenizerFast", eos_token="<|end|>"),
        preprocessor_config=qwen if is_qwen else idefics,
    )
    if not is_qwen:
        files["processor_config"] = dict(image_seq_len=9)
    for name, values in files.items():
        (folder / f"{name}.json").write_text(json.dumps(values))


def make(family, folder):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    written = dict(model_type=family, torch_dtype="bfloat16") | FAMILIES[family]
    checkpoints.write_config(folder, written)
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        skeleton = transformers.AutoModelForImageTextToText.from_config(config)
    checkpoints.write_config(folder, dict(architectures=[type(skeleton).__name__]) | written)

    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, parameter in skeleton.named_parameters():
        older_name = name.replace("model.visual", "visual").replace(".language_model", "")
        values = _draw(name, parameter.shape, generator).bfloat16()
        tensors[older_name if family == "qwen2_5_vl" else name] = values
    checkpoints.write_tensors(folder, tensors)
    _write_processor(folder, family)
    return folder


@functools.cache
def shared(family):
    return make(family, Path(_SHARED.name, family))
