"""Tiny targets with a draft each, made once: every algorithm, and every kind of cache."""

import functools
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import drafts
import test_expert_families as experts
import test_hybrid_families as hybrid
import test_latent_families as latent
from support import checkpoints

WIDTH = 128
_ROOT = tempfile.TemporaryDirectory(prefix="sapwood-drafts-")
_SOME_TOKENS = [token for token in range(checkpoints.VOCABULARY) if token % 12 != 5]


@dataclass
class Pair:
    target: Path
    algorithm: str
    draft: Path | None = None
    statement: Callable | None = None  # takes a dtype
    bare_target: Path | None = None  # without its predictor, which transformers does not know

    def flags(self, steps=3, top_k=1, tokens=None):
        flags = ["--speculative-algorithm", self.algorithm]
        flags += ["--speculative-draft-model-path", self.draft] if self.draft else []
        flags += ["--speculative-num-steps", steps] if steps else []
        flags += ["--speculative-num-draft-tokens", tokens] if tokens else []
        return [*flags, "--speculative-eagle-topk", top_k]


def _llama(folder, layers=2, **changes):
    return checkpoints.make("llama", folder, hidden_size=WIDTH, num_hidden_layers=layers, **changes)


def _standalone(make):
    def pair(target, draft):
        drafts.perturb(make(target), draft, 0.1)
        return Pair(target, "STANDALONE", draft, functools.partial(drafts.Standalone, draft))

    return pair


def _eagle(target, draft, **changes):
    drafts.make_eagle(draft, WIDTH, layers=2)
    statement = functools.partial(drafts.Eagle, _llama(target, **changes), draft)
    return Pair(target, "EAGLE", draft, statement)


def _eagle3(width=WIDTH, layers=8, **keys):
    def pair(target, draft):
        drafts.make_eagle3(draft, width, _SOME_TOKENS, **keys)
        statement = functools.partial(drafts.Eagle3, _llama(target, layers), draft)
        return Pair(target, "EAGLE3", draft, statement)

    return pair


def _predictor(make, family, **changes):
    def pair(target, donor):
        bare = shutil.copytree(make(family, target, **changes), target.with_name("bare"))
        drafts.add_predictor(target, donor, layer=1)
        statement = functools.partial(drafts.Predictor, target, donor, 1)
        return Pair(target, "NEXTN", None, statement, bare)

    return pair


def _llama_for(family):
    def pair(target, draft):
        return Pair(hybrid.make(family, target), "STANDALONE", _llama(draft, layers=1))

    return pair


_TAPS = dict(eagle_config=dict(eagle_aux_hidden_state_layer_ids=[0, 1, 2]), layers=4)
_MAKERS = {
    "ngram": lambda target, _: Pair(_llama(target), "NGRAM"),
    "ngram-window": lambda target, _: Pair(checkpoints.make("mistral", target), "NGRAM"),
    "standalone": _standalone(_llama),
    "standalone-windows": _standalone(functools.partial(checkpoints.make, "gemma2")),
    "standalone-recurrent": _standalone(functools.partial(hybrid.make, "qwen3_next")),
    "standalone-mamba": _llama_for("nemotron_h"),
    "standalone-pooled": _llama_for("glm5_next"),
    "eagle": _eagle,
    "eagle-one-head": functools.partial(_eagle, num_key_value_heads=1),
    "eagle3": _eagle3(),
    "eagle3-normed": _eagle3(layer="layers.0", fc_norm=True, norm_output=True, **_TAPS),
    "eagle3-narrow": _eagle3(64, target_hidden_size=WIDTH, norm_before_fc=True, **_TAPS),
    "nextn-deepseek": _predictor(latent.make, "deepseek_v3"),
    "nextn-sparse": _predictor(latent.make, "deepseek_v32"),
    "nextn-glm": _predictor(experts.make, "glm4_moe", num_experts_per_tok=experts.EXPERTS),
    "nextn-glm5": _predictor(
        hybrid.make, "glm5_next", mlp_layer_types=["dense", "sparse", "sparse"]
    ),
    "nextn-qwen3.5": _predictor(hybrid.make, "qwen3_5"),
    "nextn-qwen": _predictor(hybrid.make, "qwen3_next"),
}


@functools.cache
def named(name):
    root = Path(_ROOT.name, name)
    return _MAKERS[name](root / "target", root / "draft")
