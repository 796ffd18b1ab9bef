"""Whole servers that share a store: one computes a prefix, and the other only loads it."""

import itertools
import json
import time
from contextlib import contextmanager

import pytest
from support import checkpoints, server
from support.stores import BACKENDS, MOONCAKE, rerun_isolated

STEM = 320  # whole pages
PROMPT = [3 + 7 * index % 350 for index in range(STEM + 9)]


@contextmanager
def replica(site, *more_flags, **settings):
    flags = ["--dtype", "float32", "--page-size", 16, "--max-total-tokens", 2048]
    flags += ["--enable-hierarchical-cache", "--hicache-storage-backend", site.backend]
    flags += ["--hicache-storage-backend-extra-config", json.dumps(site.settings | settings)]
    flags += ["--hicache-storage-prefetch-policy", "wait_complete"]
    with server.launch(checkpoints.shared(), *flags, *more_flags) as running:
        yield running


def ask(running, salt):
    """The reply's hits by tier, its tokens and their logprobs."""
    sampling = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
    reply = running.generate(
        input_ids=PROMPT, sampling_params=sampling, return_logprob=True, cache_salt=salt
    )
    meta = reply["meta_info"]
    hits = {tier: count for tier, count in meta["cached_tokens_details"].items() if count}
    return hits, reply["output_ids"], [entry[0] for entry in meta["output_token_logprobs"]]


def hand_over(first, second, name):
    """Writes lag behind replies, and a server that misses stores the pages itself. So each attempt
    has a salt of its own, and waits longer."""
    for attempt in itertools.count():
        salt = f"{name} {attempt}"
        assert ask(first, salt)[0] == {}
        hits, *on_device = ask(first, salt)
        assert hits == {"device": STEM}
        time.sleep(0.1 * 2**attempt)
        hits, *loaded = ask(second, salt)
        if hits == {"storage": STEM}:
            assert loaded == on_device
            return
        assert attempt < 8, hits


def test_the_back_ends_that_need_a_network_namespace():
    rerun_isolated(__file__)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_second_server_gets_hits_from_the_first_ones_pages(site):
    with replica(site) as first, replica(site) as second:
        hand_over(first, second, "there")
        hand_over(second, first, "back")


@pytest.mark.parametrize("backend", ["redis", MOONCAKE])
def test_a_store_that_dies_and_comes_back_costs_only_speed(site):
    with replica(site, timeout=1) as first, replica(site, timeout=1) as second:
        cold = ask(first, "before")
        site.daemon.kill()
        assert ask(second, "before") == cold
        site.daemon.start()
        hand_over(first, second, "after")
