"""An EAGLE3 head that is trained in PyTorch has most of its drafts accepted by the server.

The target learns one text by heart. That has so few letters that no token can be told from the one
before it.
"""

import random

import drafts
import oracle
import pairs
import pytest
import torch
from oracle import on
from support import checkpoints
from torch.nn import functional

LETTERS = list(range(100, 340, 15))
TEXT = torch.tensor(random.Random(0).choices(LETTERS, k=120)).repeat(3)
NEW_TOKENS = 81


def train(parameters, steps, loss_of):
    optimizer = torch.optim.Adam(parameters, lr=2e-3)
    generator = torch.Generator().manual_seed(0)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 2e-3 * min(1, (step + 1) / 10, 3 * (1 - step / steps))
        optimizer.zero_grad()
        starts = torch.randint(120, (3, 1), generator=generator)
        loss_of(TEXT[starts + torch.arange(128)]).backward()
        optimizer.step()


def save(folder, tensors):
    rounded = {name: tensor.detach().bfloat16() for name, tensor in tensors.items()}
    checkpoints.write_tensors(folder, checkpoints.read_tensors(folder) | rounded)


def train_target(folder):
    sizes = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=4, head_dim=32)
    checkpoints.make("llama", folder, num_attention_heads=2, **sizes)
    model = drafts.load(folder).requires_grad_()
    train(model.parameters(), 120, lambda tokens: model(input_ids=tokens, labels=tokens).loss)
    save(folder, dict(model.named_parameters()))
    return folder


def train_head(target, folder):
    """It learns the target's distribution from the target's states, and then from its own."""
    head = drafts.Eagle3(target, drafts.make_eagle3(folder, 64, LETTERS))
    weights = {name: one for name, one in head.weights.items() if one.is_floating_point()}

    def loss_of(tokens):
        wanted = head.target(input_ids=tokens).logits[..., LETTERS].softmax(-1)
        states, loss = head.target_states(tokens), 0
        for ahead in 1, 2:
            states = head.advance(tokens[:, ahead:], states[:, :-1])
            logits = head.logits(states)
            loss += functional.cross_entropy(logits.flatten(0, 1), wanted[:, ahead:].flatten(0, 1))
        return loss

    train([one.requires_grad_() for one in weights.values()], 120, loss_of)
    save(folder, weights)
    return folder


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    target = train_target(tmp_path_factory.mktemp("target"))
    return pairs.Pair(target, "EAGLE3", train_head(target, tmp_path_factory.mktemp("head")))


def recite(running):
    settings = dict(temperature=0, max_new_tokens=NEW_TOKENS, ignore_eos=True)
    reply = running.generate(input_ids=TEXT[:40].tolist(), sampling_params=settings)
    assert reply["output_ids"] == TEXT[40 : 40 + NEW_TOKENS].tolist()
    return reply["meta_info"]


@on([("cpu", "bfloat16"), ("cuda", "bfloat16")])
@pytest.mark.parametrize(
    "shape", [dict(steps=3), dict(steps=5, top_k=4, tokens=8)], ids=["chain", "tree"]
)
def test_acceptance_is_high_and_the_same_after_a_prefix_hit(pair, shape, target):
    with oracle.launch(pair.target, target, *pair.flags(**shape)) as running:
        cold, warm = recite(running), recite(running)
    print("accept length", cold["spec_accept_length"], warm["spec_accept_length"])
    assert (cold["cached_tokens"], warm["cached_tokens"]) == (0, 32)
    assert cold["spec_accept_length"] > 2.5
    assert warm["spec_verify_ct"] == cold["spec_verify_ct"]
