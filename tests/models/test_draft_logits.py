"""A wrong draft is only rejected, so each drafter's logits are compared with PyTorch's."""

import json
import subprocess

import oracle
import pairs
import pytest
import torch
from oracle import on, prompt
from support import server

DRIVER = server.BINARY.with_name("draft_driver")
CHAIN = dict(steps=3)
TREE = dict(steps=3, top_k=3, tokens=8)
CASES = [
    ("standalone", CHAIN),
    ("standalone-windows", TREE),
    ("standalone-recurrent", TREE),
    ("eagle", CHAIN),
    ("eagle3", TREE),
    ("eagle3-normed", CHAIN),
    ("eagle3-narrow", CHAIN),
    ("nextn-deepseek", TREE),
    ("nextn-sparse", CHAIN),
    ("nextn-glm", CHAIN),
    ("nextn-glm5", CHAIN),
    ("nextn-qwen", CHAIN),
    ("nextn-qwen3.5", CHAIN),
]


def drive(pair, shape, target, prompts):
    device, dtype = target
    oracle.require(device)
    flags = ["--model-path", pair.target, "--device", device, "--dtype", dtype]
    flags += ["--max-total-tokens", 1024, "--chunked-prefill-size", 40, *pair.flags(**shape)]
    # The heat makes the noise that both models share decide, so even a random draft is accepted.
    job = json.dumps(dict(prompts=prompts, new_tokens=9, temperature=3))
    ran = subprocess.run([DRIVER, *map(str, flags)], input=job, text=True, capture_output=True)
    assert ran.returncode == 0, ran.stderr
    return [json.loads(line) for line in ran.stdout.splitlines()]


def passes(prompts, lines):
    """Yields the known tokens, the drafts after them, and the logits for every row of each pass."""
    prompts = iter(prompts)
    known, fed = list(next(prompts)), []
    for line in lines:
        if "tokens" in line:
            known = list(next(prompts, [])) if line["finished"] else known + line["tokens"]
            fed = []
            continue
        rows = torch.tensor(line["logits"]).view(len(line["fed"]), -1)
        skips = line["skipped"] or [0]
        for token, skipped, logits in zip(line["fed"], skips, rows, strict=True):
            seen = [old for at, old in enumerate(fed) if not skipped >> (len(fed) - 1 - at) & 1]
            fed.append(token)
            root, *path = [*seen, token]
            assert root == known[-1]
            yield known, path, logits


@on([("cpu", "float32"), ("cuda", "bfloat16")])
@pytest.mark.parametrize(("name", "shape"), CASES, ids=[name for name, _ in CASES])
def test_logits_match_in_every_round_and_after_prefix_hits(name, shape, target):
    pair = pairs.named(name)
    # The second prompt leaves the first where a page ends, which a head's last row looks beyond.
    prompts = [prompt(53), prompt(53)[:48] + prompt(3, "other")]
    lines = drive(pair, shape, target, prompts)
    steps = [line for line in lines if "tokens" in line]
    assert max(len(step["tokens"]) for step in steps) > 1
    lacks_snapshot = name.startswith(("nextn-qwen", "nextn-glm5", "standalone-recurrent"))
    assert steps[-1]["cached"] >= 32 or lacks_snapshot

    rows = list(passes(prompts, lines))
    exact = pair.statement("float32")
    truth = torch.stack([exact.logits_after(known, path) for known, path, _ in rows])
    error = (torch.stack([logits for *_, logits in rows]) - truth).abs()
    if target[1] == "float32":
        assert error.max() <= oracle.FLOAT32_TOLERANCE
        return
    rounded = pair.statement(target[1])
    theirs = torch.stack([rounded.logits_after(known, path) for known, path, _ in rows]) - truth
    assert error.mean() <= oracle.BFLOAT16_ALLOWANCE * theirs.abs().mean()
