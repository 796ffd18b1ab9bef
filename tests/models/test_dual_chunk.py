"""Dual-chunk attention, against a statement of it by distances that runs inside transformers."""

import oracle
import pytest
import torch
import transformers
from oracle import EXACT, ROUNDED, on, prompt
from support import checkpoints, server
from transformers.masking_utils import eager_mask

KEY = "dual_chunk_attention_config"


def distances(length, chunk_size, local_size):
    """[query, key]: how far apart the two appear to be."""
    period = chunk_size - local_size
    query, key = torch.arange(length)[:, None], torch.arange(length)[None, :]
    chunks_back = query // period - key // period
    previous = (query % period + period).clamp(max=chunk_size)
    older = min(2 * period - 1, chunk_size)
    place = torch.where(chunks_back == 1, previous, older)
    return torch.where(chunks_back <= 0, query % period, place) - key % period


def attend_by_distance(module, query, key, value, mask, scaling, **_):
    """transformers has rotated each pair by its true distance, which this turns on to the other."""
    settings, length, half = getattr(module.config, KEY), query.shape[2], query.shape[3] // 2
    key, value = (rows.repeat_interleave(module.num_key_value_groups, 1) for rows in (key, value))
    positions = torch.arange(length)
    true = positions[:, None] - positions[None, :]
    change = distances(length, settings["chunk_size"], settings["local_size"]) - true
    frequencies = module.config.rope_parameters["rope_theta"] ** (-torch.arange(half) / half)
    turns = torch.exp(1j * change[..., None] * frequencies)
    queries, keys = (torch.complex(*rows.float().split(half, -1)) for rows in (query, key))
    logits = torch.einsum("bhqf,bhkf,qkf->bhqk", queries, keys.conj(), turns).real * scaling
    if trained := settings.get("original_max_position_embeddings"):
        logits *= (1 + 0.1 * torch.log((positions + 1) / trained)).clamp(min=1)[:, None]
    weights = (logits + mask).softmax(-1).to(value.dtype)
    return (weights @ value).transpose(1, 2), None


transformers.AttentionInterface.register("dual_chunk", attend_by_distance)
transformers.AttentionMaskInterface.register("dual_chunk", eager_mask)


class Oracle(oracle.Oracle):
    def _load(self, dtype):
        model = super()._load(dtype)
        model.set_attn_implementation("dual_chunk")
        return model


@on([*EXACT, *ROUNDED])
@pytest.mark.parametrize(
    ("family", "chunks"),
    [
        ("qwen2", dict(chunk_size=40, local_size=8, original_max_position_embeddings=48)),
        ("qwen3", dict(chunk_size=60, local_size=37)),
    ],
    ids=["qwen2", "qwen3"],
)
def test_prompts_and_replies_that_cross_chunks_match(tmp_path, family, chunks, target):
    checkpoints.make(family, tmp_path, **{KEY: chunks})
    judge = Oracle(tmp_path, target[1])
    with oracle.launch(tmp_path, target, "--chunked-prefill-size", 50) as running:
        judge.check(running, [prompt(length) for length in (155, 90, 20)])
        [reply] = judge.check(running, [prompt(155) + prompt(9)], start=160)
        assert reply["meta_info"]["cached_tokens"] > 0


@pytest.mark.parametrize(
    ("family", "chunks"),
    [("qwen2", dict(chunk_size=64, local_size=64)), ("phi3", dict(chunk_size=64, local_size=8))],
)
def test_no_period_or_a_partial_rotation_is_refused(tmp_path, family, chunks):
    checkpoints.write_config(
        tmp_path, checkpoints.read_config(checkpoints.shared(family)) | {KEY: chunks}
    )
    assert KEY in server.refusal(tmp_path, "--load-format", "dummy")
