"""Tiny draft checkpoints in their published layouts, and each one's arithmetic in PyTorch.

A head is stated without a cache. `advance(tokens, states)` takes whole sequences, in which each
token stands beside the state before it, and returns the states that the head puts after them.
"""

import shutil
from pathlib import Path

import torch
import transformers
from support import checkpoints
from torch.nn import functional

HEAD_SIZE = 64
EPSILON = 1e-5
THETA = 7000.0


def load(folder, dtype="float32"):
    has_tower = "vision_config" in checkpoints.read_config(folder)
    loader = (
        transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    )
    return loader.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    ).requires_grad_(False)


def perturb(source, folder, amount):
    """A copy of a checkpoint in which every weight is off by about that share of itself."""
    shutil.copytree(source, folder)
    generator = torch.Generator().manual_seed(5)
    tensors = {
        name: (tensor * (1 + amount * torch.randn(tensor.shape, generator=generator))).bfloat16()
        for name, tensor in sorted(checkpoints.read_tensors(source).items())
    }
    checkpoints.write_tensors(folder, tensors)
    return folder


def rms_norm(rows, scale, epsilon=EPSILON):
    return functional.rms_norm(rows, rows.shape[-1:], scale, epsilon)


def _rotate(heads):
    pairs = torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE
    angles = torch.arange(heads.shape[-2])[:, None] * THETA**-pairs
    cosine, sine = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cosine - second * sine, second * cosine + first * sine], dim=-1)


class Standalone:
    lookahead = 0

    def __init__(self, folder, dtype="float32"):
        self._model = load(folder, dtype)

    def logits_after(self, known, drafts):
        return self._model(input_ids=torch.tensor([known + drafts])).logits[0, -1].float()


class Head:
    lookahead = 1

    def __init__(self, target, folder, dtype="float32"):
        self.target = load(target, dtype)
        self.config = checkpoints.read_config(folder)
        self.weights = {
            name: tensor.to(self.target.dtype) if tensor.is_floating_point() else tensor
            for name, tensor in checkpoints.read_tensors(folder).items()
        }

    def target_states(self, tokens):
        return self.target.get_decoder()(input_ids=tokens, use_cache=False).last_hidden_state

    def embed(self, tokens):
        table = self.weights.get(
            "embed_tokens.weight", self.target.get_decoder().embed_tokens.weight
        )
        return table[tokens]

    def logits(self, states):
        return self.target.lm_head(states)

    def logits_after(self, known, drafts):
        """The last known token has not been through the target, and nor has any draft."""
        tokens = torch.tensor([known + drafts])
        states = self.target_states(tokens[:, : len(known) - 1])
        for _ in range(1 + len(drafts)):
            guessed = self.advance(tokens[:, 1 : 1 + states.shape[1]], states)
            states = torch.cat([states, guessed[:, -1:]], dim=1)
        return self.logits(states[0, -1]).float()

    def linear(self, module, rows):
        return functional.linear(
            rows, self.weights[f"{module}.weight"], self.weights.get(f"{module}.bias")
        )

    def norm(self, module, rows):
        return rms_norm(rows, self.weights[f"{module}.weight"])

    def layer(self, name, inputs, residual):
        query, key, value = (
            self.linear(f"{name}.self_attn.{kind}_proj", inputs)
            .unflatten(-1, (-1, HEAD_SIZE))
            .transpose(1, 2)
            for kind in "qkv"
        )
        attended = functional.scaled_dot_product_attention(
            _rotate(query), _rotate(key), value, is_causal=True, enable_gqa=True
        )
        stream = residual + self.linear(
            f"{name}.self_attn.o_proj", attended.transpose(1, 2).flatten(2)
        )
        normed = self.norm(f"{name}.post_attention_layernorm", stream)
        gate, up = (self.linear(f"{name}.mlp.{kind}_proj", normed) for kind in ("gate", "up"))
        return stream + self.linear(f"{name}.mlp.down_proj", functional.silu(gate) * up)


class Eagle(Head):
    def advance(self, tokens, states):
        stream = self.linear("fc", torch.cat([self.embed(tokens), states], dim=-1))
        for index in range(self.config["num_hidden_layers"]):
            name = f"layers.{index}"
            inputs = self.norm(f"{name}.input_layernorm", stream) if index else stream
            stream = self.layer(name, inputs, stream)
        return stream


class Eagle3(Head):
    def taps(self, tokens):
        inputs = self.target.model(input_ids=tokens, output_hidden_states=True).hidden_states
        layers = self.target.config.num_hidden_layers
        outputs = self.config.get("eagle_config", {}).get("eagle_aux_hidden_state_layer_ids")
        chosen = [index + 1 for index in outputs] if outputs else [2, layers // 2, layers - 3]
        return [inputs[index] for index in sorted(chosen)]

    def join(self, taps):
        if self.config.get("fc_norm"):
            taps = [self.norm(f"fc_norm.{index}", tap) for index, tap in enumerate(taps)]
        joined = torch.cat(taps, dim=-1)
        if self.config.get("norm_before_fc"):
            joined = self.norm("input_norm", joined)
        return self.linear("fc", joined)

    def target_states(self, tokens):
        return self.join(self.taps(tokens))

    def advance(self, tokens, states):
        name = "midlayer" if "midlayer.hidden_norm.weight" in self.weights else "layers.0"
        pair = [
            self.norm(f"{name}.input_layernorm", self.embed(tokens)),
            self.norm(f"{name}.hidden_norm", states),
        ]
        stream = self.layer(name, torch.cat(pair, dim=-1), states)
        return self.norm("norm", stream) if self.config.get("norm_output") else stream

    def logits(self, states):
        """Over the head's own vocabulary."""
        normed = states if self.config.get("norm_output") else self.norm("norm", states)
        return self.linear("lm_head", normed)


class _PlainResidual(torch.nn.Module):
    """In place of a hyper-connection: all streams stay equal, and each takes the whole output."""

    def forward(self, streams):
        carry = torch.eye(streams.shape[2]).expand(*streams.shape[:3], -1)
        return torch.ones(streams.shape[:3]), carry, streams[:, :, 0]


class Predictor(Head):
    """Its block is a layer of transformers', run as a model of that one layer."""

    def __init__(self, target, donor, layer, dtype="float32"):
        super().__init__(target, target, dtype)
        self._names = _predictor_names(self.config)
        self._block = load(donor, dtype).get_decoder()
        self._block.layers = self._block.layers[layer : layer + 1]
        if getattr(self._block.config, "layer_types", None):
            self._block.config.layer_types = self._block.config.layer_types[layer : layer + 1]
        if hasattr(self._block.layers[0], "attn_hc"):
            self._block.layers[0].attn_hc = self._block.layers[0].ffn_hc = _PlainResidual()

    def advance(self, tokens, states):
        offset = 1 if self.config["model_type"].startswith("qwen") else 0
        pair = [
            rms_norm(
                rows,
                self.weights[f"{self._names[part]}.weight"] + offset,
                self._block.config.rms_norm_eps,
            )
            for part, rows in (("embedding_norm", self.embed(tokens)), ("state_norm", states))
        ]
        inputs = self.linear(self._names["projection"], torch.cat(pair, dim=-1))
        return self._block(inputs_embeds=inputs, use_cache=False).last_hidden_state


def _draw(shapes):
    generator = torch.Generator().manual_seed(3)
    tensors = {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        if len(shape) == 1:
            tensors[name] = noise / 4 + (0 if name.endswith("bias") else 1)
        else:
            tensors[name] = noise if "embed" in name else noise * shape[-1] ** -0.5
    return {name: tensor.bfloat16() for name, tensor in tensors.items()}


def _layer_shapes(name, width, inputs):
    shapes = {
        "self_attn.q_proj": (2 * HEAD_SIZE, inputs),
        "self_attn.k_proj": (HEAD_SIZE, inputs),
        "self_attn.v_proj": (HEAD_SIZE, inputs),
        "self_attn.o_proj": (width, 2 * HEAD_SIZE),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (2 * width, width),
        "mlp.up_proj": (2 * width, width),
        "mlp.down_proj": (width, 2 * width),
    }
    return {f"{name}.{module}.weight": shape for module, shape in shapes.items()}


def _write_head(folder, width, tensors, **keys):
    Path(folder).mkdir(parents=True, exist_ok=True)
    config = dict(
        model_type="llama",
        vocab_size=checkpoints.VOCABULARY,
        hidden_size=width,
        intermediate_size=2 * width,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=HEAD_SIZE,
        rms_norm_eps=EPSILON,
        rope_theta=THETA,
    )
    checkpoints.write_config(folder, config | keys)
    checkpoints.write_tensors(folder, tensors)
    return folder


def make_eagle(folder, width, layers=1, vocabulary=checkpoints.VOCABULARY):
    shapes = {
        "embed_tokens.weight": (vocabulary, width),
        "fc.weight": (width, 2 * width),
        "fc.bias": (width,),
    }
    for index in range(layers):
        shapes |= _layer_shapes(f"layers.{index}", width, width)
        shapes |= {f"layers.{index}.input_layernorm.weight": (width,)} if index else {}
    keys = dict(architectures=["LlamaForCausalLMEagle"], num_hidden_layers=layers)
    return _write_head(folder, width, _draw(shapes), vocab_size=vocabulary, **keys)


def make_eagle3(folder, width, tokens, layer="midlayer", **keys):
    """`tokens` are the target's ids that the head can draft, in rising order."""
    target_width = keys.get("target_hidden_size", width)
    shapes = _layer_shapes(layer, width, 2 * width) | {
        "fc.weight": (width, 3 * target_width),
        f"{layer}.input_layernorm.weight": (width,),
        f"{layer}.hidden_norm.weight": (width,),
        "norm.weight": (width,),
        "lm_head.weight": (len(tokens), width),
    }
    if target_width != width:
        shapes["embed_tokens.weight"] = (checkpoints.VOCABULARY, width)
    if keys.get("fc_norm"):
        shapes |= {f"fc_norm.{index}.weight": (target_width,) for index in range(3)}
    if keys.get("norm_before_fc"):
        shapes["input_norm.weight"] = (3 * target_width,)
    ids = torch.tensor(tokens)
    maps = dict(
        d2t=ids - torch.arange(len(ids)), t2d=torch.isin(torch.arange(checkpoints.VOCABULARY), ids)
    )
    keys |= dict(architectures=["LlamaForCausalLMEagle3"], draft_vocab_size=len(tokens))
    return _write_head(folder, width, _draw(shapes) | maps, num_hidden_layers=1, **keys)


def _trunk(config):
    return "model.language_model" if "text_config" in config else "model"


def _predictor_names(config):
    if config["model_type"].startswith("qwen"):
        return dict(
            block="mtp.layers.0",
            embedding_norm="mtp.pre_fc_norm_embedding",
            state_norm="mtp.pre_fc_norm_hidden",
            projection="mtp.fc",
            norm="mtp.norm",
        )
    block = f"{_trunk(config)}.layers.{config.get('text_config', config)['num_hidden_layers']}"
    return dict(
        block=block,
        embedding_norm=f"{block}.enorm",
        state_norm=f"{block}.hnorm",
        projection=f"{block}.eh_proj",
        norm=f"{block}.shared_head.norm",
    )


def add_predictor(target, donor, layer):
    """Gives the target a predictor whose block and last norm are those of `donor`, made here."""
    given = checkpoints.read_tensors(perturb(target, donor, 0.7))
    config = checkpoints.read_config(target)
    names = _predictor_names(config)
    width = config.get("text_config", config)["hidden_size"]
    own = _draw(
        {
            f"{names['embedding_norm']}.weight": (width,),
            f"{names['state_norm']}.weight": (width,),
            f"{names['projection']}.weight": (width, 2 * width),
        }
    )
    own[f"{names['norm']}.weight"] = given[f"{_trunk(config)}.norm.weight"]
    prefix = f"{_trunk(config)}.layers.{layer}."
    for name, tensor in given.items():
        if name.startswith(prefix) and ".hc_" not in name:
            own[f"{names['block']}.{name.removeprefix(prefix)}"] = tensor
    checkpoints.write_tensors(target, checkpoints.read_tensors(target) | own)
    checkpoints.write_config(target, config | dict(num_nextn_predict_layers=1))
    return target
