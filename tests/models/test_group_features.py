"""Speculation, adapters, images and updates work with attention groups and two-batch overlap."""

from concurrent.futures import ThreadPoolExecutor

import oracle
import pairs
import pytest
import test_adapters as adapters
import test_hybrid_families as hybrids
import test_images as images
import test_speculation as speculation
import test_weight_updates as updates
from oracle import GPU, on, prompt
from support import checkpoints, hosts, server, vision
from test_expert_traffic import ALL_TO_ALL, CPU, GROUPS, OVERLAP, Routed, launch

AS_ON_A_GPU = " ".join(speculation.AS_ON_A_GPU)
DRAFTS = [
    ("nextn-deepseek", speculation.TREE, f"{GROUPS} {ALL_TO_ALL} {OVERLAP} {AS_ON_A_GPU}"),
    ("nextn-qwen", speculation.CHAIN, f"{GROUPS} {ALL_TO_ALL} --deepep-mode normal {OVERLAP}"),
    ("eagle3", dict(steps=None), f"--tp-size 4 --attn-dp-size 2 {AS_ON_A_GPU}"),
    ("ngram", dict(steps=None, tokens=6), f"{GROUPS} --pp-size 2"),
]
every_draft = pytest.mark.parametrize(
    ("name", "shape", "flags"), DRAFTS, ids=[case[0] for case in DRAFTS]
)


def words(flags):
    return " ".join(map(str, flags))


def on_each_group(running, ask):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda group: ask(Routed(running, group)), range(2)))


def speculate(running, settings):
    """With fewer requests on one group than on the other, and then with none."""
    both = on_each_group(
        running, lambda own: speculation.ask_everything(own, settings[: 1 if own.group else None])
    )
    return [*both, speculation.ask_everything(Routed(running, 1), settings[:2])]


@every_draft
def test_speculation_equals_plain_decoding_on_one_rank(name, shape, flags):
    pair, settings = pairs.named(name), speculation.SETTINGS[2::2]
    with oracle.launch(pair.target, CPU) as running:
        _, expected = speculation.ask_everything(running, settings)
    with launch(pair.target, f"{flags} {words(pair.flags(**shape))}") as running:
        for _, replies in speculate(running, settings):
            speculation.assert_same(replies, expected[: len(replies)])
            assert not shape["steps"] or speculation.accepted(replies) > 0
        assert ("verifying in batches" in running.log()) == (name == "nextn-deepseek")


@pytest.mark.parametrize(
    ("name", "shape", "flags", "processes"),
    [*((*case, 1) for case in DRAFTS), (*DRAFTS[0], 2)],
    ids=[*(case[0] for case in DRAFTS), "nccl"],
)
def test_speculation_matches_on_a_gpu(name, shape, flags, processes):
    oracle.require("cuda")
    pair = pairs.named(name)
    given = *flags.removesuffix(AS_ON_A_GPU).split(), *pair.flags(**shape)
    with hosts.nodes(processes, pair.target, *given, on_gpu=True) as running:
        batches = speculate(running, speculation.SETTINGS[1:6])
    judge = hybrids.Oracle(pair.bare_target or pair.target, "bfloat16")
    assert speculation.accepted(batches[0][1]) > 0
    for prompts, replies in batches:
        for tokens, reply in zip(prompts, replies, strict=True):
            judge.check_sampled(tokens, reply)


@on([CPU, GPU])
def test_each_group_and_each_half_has_its_own_adapters(target):
    trio = adapters.trio_of("llama")
    flags = f"--tp-size 4 --attn-dp-size 2 {OVERLAP} {AS_ON_A_GPU} {words(trio.flags())}"
    names = [None, ["wide", None, "small"]]
    with launch(checkpoints.shared(), flags, target) as running:
        for name in trio.merged:
            trio.judge(name, target[1])  # transformers loads on one thread at a time
        on_each_group(running, lambda own: trio.check(own, target[1], names=names[own.group]))
        trio.check(Routed(running, 1), target[1], lengths=(40, 9), names=[None])


@on([CPU, GPU])
def test_adapters_survive_the_turns_of_the_other_half(tmp_path, target):
    oracle.require(target[0])
    model = hybrids.make("qwen3_next", tmp_path / "model")
    trio = adapters.Trio(model, tmp_path, dict(all=dict(modules=r"attn\.\w*proj\w*$")))
    with launch(model, f"{GROUPS} {ALL_TO_ALL} {OVERLAP} {words(trio.flags())}", target) as running:
        trio.check(running, target[1], lengths=(40, 9))


@on([CPU, GPU])
def test_images_may_be_cut_between_halves(target):
    judge = images.judge_of(next(iter(vision.FAMILIES)), target[1])
    with launch(judge.folder, f"{GROUPS} {OVERLAP} {AS_ON_A_GPU}", target) as running:
        judge.ask(running, images.MIXED[:2], routed_dp_rank=0)
        judge.ask(running, images.MIXED[3:], routed_dp_rank=1)


@on([CPU, GPU])
def test_groups_change_their_weights_together_once_all_are_idle(tmp_path, target):
    trained = checkpoints.make("llama", tmp_path / "trained", seed=1)
    old, new = oracle.of_family("llama", target[1]), oracle.Oracle(trained, target[1])
    flags = f"{GROUPS} {OVERLAP}"
    with launch(checkpoints.shared(), flags, target) as running, ThreadPoolExecutor() as pool:
        busy = pool.submit(old.check, Routed(running, 1), [prompt(40)], new_tokens=200)
        server.eventually(lambda: running.load()["num_running_reqs"] == 1 or busy.done())
        running.reply(updates.UPDATE, model_path=str(trained), weight_version="2")
        assert busy.result()[0]["meta_info"]["weight_version"] != "2"
        assert running.post(updates.UPDATE, model_path=str(tmp_path / "absent")).status_code == 400

        updates.check_requests_wait_out_releases(running, pool, new, version="2")


def test_an_update_that_one_group_cannot_follow_changes_none(tmp_path):
    homes = [tmp_path / "first", tmp_path / "second"]
    checkpoints.make("llama", homes[0] / "lacking", seed=1)
    homes[1].mkdir()
    launchers = [["env", "-C", home] for home in homes]
    with hosts.spawn_nodes(checkpoints.shared(), [GROUPS.split()] * 2, launchers) as servers:
        hosts.await_health(*servers)
        assert (
            "on node 1" in servers[0].post(updates.UPDATE, model_path="./lacking").json()["message"]
        )
        judge = oracle.of_family("llama", "float32")
        on_each_group(servers[0], lambda own: judge.check(own, updates.PROMPTS, new_tokens=2))
