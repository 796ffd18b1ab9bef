"""Speculation, adapters, images, embeddings and updates work with ranks, here or on other nodes."""

from concurrent.futures import ThreadPoolExecutor

import oracle
import pairs
import pytest
import test_adapters as adapters
import test_cache_tiers as tiers
import test_embedders as embedders
import test_hybrid_families as hybrids
import test_images as images
import test_speculation as speculation
import test_weight_updates as updates
import transformers
from support import checkpoints, hosts, server, vision

# The processes, and the mesh. In the last, every other request goes to a replica that is elsewhere.
THREADS = 1, "--tp-size", 2
NODES = 2, "--tp-size", 2
STAGES = 2, "--pp-size", 2
REPLICAS = 2, "--dp-size", 2, "--load-balance-method", "round_robin"


def name_of(value):
    names = {THREADS: "threads", NODES: "nodes", STAGES: "stages", REPLICAS: "replicas"}
    return names.get(value) if isinstance(value, tuple) else None


def launch(mesh, model, *flags):
    return hosts.nodes(mesh[0], model, *mesh[1:], *flags)


@pytest.mark.parametrize(
    ("name", "shape", "mesh"),
    [
        ("ngram", dict(steps=None, tokens=6), THREADS),
        ("standalone-mamba", speculation.CHAIN, THREADS),
        ("eagle", speculation.TREE, REPLICAS),
        ("eagle", speculation.TREE, THREADS),
        ("eagle3", dict(steps=None), NODES),  # whose depth follows the clock
        ("nextn-deepseek", speculation.TREE, NODES),
        ("nextn-qwen", speculation.CHAIN, THREADS),
    ],
    ids=name_of,
)
def test_speculation_equals_plain_decoding_on_one_rank(name, shape, mesh):
    pair, settings = pairs.named(name), speculation.SETTINGS[2::2]
    with launch((1,), pair.target) as running:
        _, expected = speculation.ask_everything(running, settings)
    with launch(mesh, pair.target, *speculation.AS_ON_A_GPU, *pair.flags(**shape)) as running:
        for _ in range(2 if mesh == REPLICAS else 1):
            _, replies = speculation.ask_everything(running, settings)
            speculation.assert_same(replies, expected)
            assert not shape["steps"] or speculation.accepted(replies) > 0


@pytest.mark.parametrize(
    ("family", "mesh"),
    [("llama", (1, "--tp-size", 4)), ("phi3", NODES), ("llama", REPLICAS)],
    ids=name_of,
)
def test_adapters_are_divided_as_their_products_are(family, mesh):
    trio = adapters.trio_of(family)
    flags = *trio.flags(), "--max-loras-per-batch", 2
    with launch(mesh, checkpoints.shared(family), *flags) as running:
        for _ in range(2):
            trio.check(running, "float32", lengths=(40, 21, 17, 9))


@oracle.on(images.EXACT_AND_GPU)
def test_each_stage_has_the_terms_of_its_own_layers(target):
    oracle.require(target[0])
    trio = adapters.trio_of("llama")
    flags = "--pp-size", 2, "--pp-micro-batch-tokens", 7, "--max-loras-per-batch", 2
    on_gpu = target[0] == "cuda"
    with hosts.nodes(1, checkpoints.shared(), *trio.flags(), *flags, on_gpu=on_gpu) as running:
        trio.check(running, target[1], lengths=(40, 21, 17, 9))


@pytest.mark.parametrize("mesh", [THREADS, (*STAGES, "--tp-size", 2)], ids=["threads", "stages"])
def test_adapters_of_interleaved_modules_are_divided(tmp_path, mesh):
    model = hybrids.make("qwen3_next", tmp_path / "model")
    trio = adapters.Trio(model, tmp_path, dict(all=dict(modules=r"attn\.\w*proj\w*$")))
    with launch(mesh, model, *trio.flags()) as running:
        trio.check(running, "float32", lengths=(40, 9))


@pytest.mark.parametrize(
    ("family", "mesh"),
    list(zip(vision.FAMILIES, [THREADS, NODES, REPLICAS], strict=False)),
    ids=name_of,
)
def test_every_rank_sees_the_images(family, mesh):
    judge = images.judge_of(family, "float32")
    with launch(mesh, judge.folder, "--chunked-prefill-size", 50) as running:
        judge.ask(running, images.MIXED[:2])
        judge.ask(running, images.MIXED[3:])


# Micro-batches cut the pictures. The second stage of qwen3_vl gets features between its layers.
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
@oracle.on(images.EXACT_AND_GPU)
def test_stages_see_the_images(family, target):
    oracle.require(target[0])
    judge = images.judge_of(family, target[1])
    flags = "--pp-size", 2, "--pp-micro-batch-tokens", 7, "--chunked-prefill-size", 50
    with hosts.nodes(1, judge.folder, *flags, on_gpu=target[0] == "cuda") as running:
        judge.ask(running, images.MIXED)


@pytest.mark.parametrize(
    ("family", "mesh"),
    [("qwen3", NODES), ("qwen3", STAGES), ("bert", (1, *REPLICAS[1:]))],
    ids=name_of,
)
def test_embeddings_match(tmp_path, family, mesh):
    model = embedders.make(tmp_path, family, transformers.AutoModel).base_model
    embedders.write_modules(tmp_path, dict(pooling_mode="lasttoken"))
    batch = embedders.ragged_ids()[:2]
    with launch(mesh, tmp_path, "--is-embedding") as running:
        for _ in range(2):
            expected = (embedders.states_of(model, ids)[-1] for ids in batch)
            embedders.assert_close(embedders.embed(running, batch), expected)


@pytest.mark.parametrize("family", ["bert", "mistral"])
@oracle.on(images.EXACT_AND_GPU)
def test_tensor_ranks_divide_an_encoder(tmp_path, family, target):
    model = embedders.make(tmp_path, family)
    embedders.write_modules(tmp_path, dict(pooling_mode="mean"))
    batch = embedders.ragged_ids()
    with oracle.launch(tmp_path, target, "--tp-size", 2, "--chunked-prefill-size", 100) as running:
        expected = (embedders.states_of(model, ids).mean(0) for ids in batch)
        embedders.assert_close(embedders.embed(running, batch), expected, target)
    assert "with an encoder" in server.refusal(tmp_path, "--device", "cpu", "--pp-size", 2)


@pytest.mark.parametrize("mesh", [(*REPLICAS, "--tp-size", 2), NODES, STAGES], ids=name_of)
def test_all_ranks_update_and_release(tmp_path, mesh):
    trained = checkpoints.make("llama", tmp_path, seed=1)
    judge = oracle.Oracle(trained)
    with launch(mesh, checkpoints.shared()) as running, ThreadPoolExecutor() as pool:
        running.generate(input_ids=updates.PROMPTS, sampling_params=dict(max_new_tokens=1))
        running.reply(updates.UPDATE, model_path=str(trained), weight_version="2")
        assert running.post(updates.UPDATE, model_path=str(tmp_path / "absent")).status_code == 400
        updates.check_requests_wait_out_releases(running, pool, judge, version="2")


def test_an_update_that_one_node_cannot_follow_changes_nothing(tmp_path):
    homes = [tmp_path / "first", tmp_path / "second"]
    for seed, home in enumerate(homes):
        checkpoints.make("llama", home / "differs", seed=seed)
    checkpoints.make("llama", homes[0] / "lacking")
    launchers = [["env", "-C", home] for home in homes]
    with hosts.spawn_nodes(checkpoints.shared(), [NODES[1:]] * 2, launchers) as servers:
        hosts.await_health(*servers)
        for name, words in ("./differs", "node 1 has other weights"), ("./lacking", "on node 1"):
            assert words in servers[0].post(updates.UPDATE, model_path=name).json()["message"]
        oracle.of_family("llama", "float32").check(servers[0], updates.PROMPTS, new_tokens=2)


def test_stored_pages_of_replicas_are_keyed_by_the_new_weights(tmp_path):
    trained = checkpoints.make("llama", tmp_path / "trained", seed=1)
    flags = "--dp-size", 2, *tiers.with_files(tmp_path / "store")
    with launch(THREADS, checkpoints.shared(), *flags) as running:

        def hits(replica):
            return tiers.run(running, tiers.PROBE[: tiers.STEM + 1], routed_dp_rank=replica)[1]

        assert hits(0) == {}
        running.reply(updates.UPDATE, model_path=str(trained))
        assert hits(0) == {}
        running.reply(updates.UPDATE, model_path=str(checkpoints.shared()))
        assert hits(1) == {"storage": tiers.STEM}
