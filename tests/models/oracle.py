"""transformers as the judge of what a server answers on /generate."""

import functools
import random
from pathlib import Path

import pytest
import torch
import transformers
from support import checkpoints, server

FLOAT32_TOLERANCE = 1e-3
BFLOAT16_ALLOWANCE = 3  # times the mean error of transformers in bfloat16
NEW_TOKENS = 12
TOP = 3
RAGGED = (130, 1, 17, 64, 2)  # five rows, so that a graph's batch is padded

EXACT = [("ref", "float32"), ("cpu", "float32")]
GPU = ("cuda", "bfloat16")
ROUNDED = [("cpu", "bfloat16"), GPU]

transformers.logging.disable_progress_bar()
torch.set_num_threads(1)


def on(targets):
    """Runs a test once for each (device, dtype), which it takes as `target`."""
    return pytest.mark.parametrize("target", targets, ids="-".join)


@functools.cache
def _picks_cuda():
    if not Path("/dev/nvidiactl").exists():
        return False
    with server.launch(checkpoints.shared(), "--max-total-tokens", 256) as running:
        return running.get("/server_info").json()["device"] == "cuda"


def require(device):
    if device == "cuda" and not _picks_cuda():
        pytest.skip("needs a GPU and a build with CUDA")


def launch(folder, target, *flags):
    device, dtype = target
    require(device)
    limits = ["--max-total-tokens", 4096]  # leaves the GPU to the tests that run alongside
    limits += server.SHARED_GPU if device == "cuda" else []
    return server.launch(folder, "--device", device, "--dtype", dtype, *limits, *flags)


def prompt(length, seed=0):
    rng = random.Random(f"{length} {seed}")
    return rng.choices(range(checkpoints.VOCABULARY), k=length)


class Oracle:
    def __init__(self, folder, dtype="float32"):
        self.folder = folder
        self._exact = self._load("float32")
        self._rounded = None if dtype == "float32" else self._load(dtype)

    def _load(self, dtype):
        model, problems = transformers.AutoModelForCausalLM.from_pretrained(
            self.folder, dtype=dtype, attn_implementation="eager", output_loading_info=True
        )
        assert not any(problems.values()), problems
        return model

    @staticmethod
    @torch.no_grad()
    def _logprobs(model, tokens):
        logits = model(input_ids=torch.tensor([tokens]), use_cache=False).logits
        return logits[0].float().log_softmax(-1)

    def check(self, running, prompts, start=0, new_tokens=NEW_TOKENS):
        """Sends the prompts as one greedy batch, scored from `start` on; returns the replies."""
        replies = running.generate(
            input_ids=prompts,
            sampling_params=dict(temperature=0, max_new_tokens=new_tokens, ignore_eos=True),
            return_logprob=True,
            logprob_start_len=start,
            top_logprobs_num=TOP,
        )
        for tokens, reply in zip(prompts, replies, strict=True):
            assert len(reply["output_ids"]) == new_tokens
            self._check_reply(tokens, reply, start)
        return replies

    def check_sampled(self, tokens, reply):
        """Judges the output's logprobs, top ones included, however its tokens were drawn."""
        info, inputs = reply["meta_info"], (tokens + reply["output_ids"])[:-1]
        rows = zip(info["output_token_logprobs"], info["output_top_logprobs"], strict=True)
        entries = torch.tensor([[entry[:2] for entry in (own, *top)] for own, top in rows])
        truth = self._logprobs(self._exact, inputs)[len(tokens) - 1 :]
        error = (entries[..., 0] - truth.gather(1, entries[..., 1].long())).abs()
        if self._rounded is None:
            assert error.max() <= FLOAT32_TOLERANCE
            return
        theirs = (self._logprobs(self._rounded, inputs)[len(tokens) - 1 :] - truth).abs().mean()
        assert error.mean() <= BFLOAT16_ALLOWANCE * theirs

    def _check_reply(self, tokens, reply, start):
        info, output = reply["meta_info"], reply["output_ids"]
        sequence = tokens + output
        scores = info["input_token_logprobs"][1:] + info["output_token_logprobs"]
        tops = info["input_top_logprobs"][1:] + info["output_top_logprobs"]
        assert [score[1] for score in scores] == sequence[start + 1 :]

        # [positions, 1 + TOP]: each position's own token, then the alternatives.
        entries = [[score, *top] for score, top in zip(scores, tops, strict=True)]
        reported = torch.tensor([[entry[0] for entry in row] for row in entries])
        named = torch.tensor([[entry[1] for entry in row] for row in entries])
        truth = self._logprobs(self._exact, sequence[:-1])[start:]
        # Comparing values and not ids lets near ties go either way.
        error = torch.cat(
            [reported - truth.gather(1, named), reported[:, 1:] - truth.topk(TOP).values], dim=1
        ).abs()
        first_output = len(entries) - len(output)
        assert torch.equal(named[first_output:, 0], named[first_output:, 1]), "not greedy"

        if self._rounded is None:
            assert error.max() <= FLOAT32_TOLERANCE
            return
        theirs = (self._logprobs(self._rounded, sequence[:-1])[start:] - truth).abs().mean()
        assert error.mean() <= BFLOAT16_ALLOWANCE * theirs
        if output:  # a long prompt must not hide what goes wrong in decoding
            assert error[first_output:].mean() <= BFLOAT16_ALLOWANCE * theirs


@functools.cache
def of_family(family, dtype):
    return Oracle(checkpoints.shared(family), dtype)


def check_folder(folder, target, *flags, lengths=(150,)):
    with launch(folder, target, *flags) as running:
        Oracle(folder, target[1]).check(running, [prompt(length) for length in lengths])
