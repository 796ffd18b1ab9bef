"""After an update or a release, a server answers as one that has just started on those weights."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
import test_adapters
import test_cache_tiers as tiers
from oracle import ROUNDED, Oracle, on, prompt
from support import checkpoints, server

CPU = ("cpu", "float32")
FAST = [CPU, ("cuda", "bfloat16")]
UPDATE = "/update_weights_from_disk"
RELEASE, RESUME = "/release_memory_occupation", "/resume_memory_occupation"
PROMPTS = [prompt(70), prompt(33)]
LONG = dict(
    input_ids=prompt(40),
    sampling_params=dict(temperature=0, max_new_tokens=400, ignore_eos=True),
    return_logprob=True,
)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return checkpoints.make("llama", tmp_path_factory.mktemp("trained"), seed=1, rope_theta=900.0)


def start_long(running, pool):
    reply = pool.submit(running.generate, **LONG)
    server.eventually(lambda: running.load()["num_used_tokens"] > 48 or reply.done())
    return reply


def check_requests_wait_out_releases(running, pool, judge, version):
    """Of the cache alone, and then of everything."""
    for released in (["kv_cache"], None):
        running.reply(RELEASE, tags=released)
        held = pool.submit(judge.check, running, PROMPTS, new_tokens=2)
        server.eventually(lambda: running.load()["num_waiting_reqs"] == len(PROMPTS))
        running.reply(RESUME, tags=released)
        assert held.result()[0]["meta_info"]["weight_version"] == version


def checksum(running):
    return running.reply("/weights_checker", action="checksum")["checksum"]


def overwrite_unseen(folder, other):
    """Keeps the file's place, size and time, as `rsync --inplace --times` can."""
    path = folder / "model.safetensors"
    before = path.stat()
    path.write_bytes((other / path.name).read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    shutil.copy(other / "config.json", folder)


@on(ROUNDED)
def test_no_tier_keeps_a_stale_page(tmp_path, trained, target):
    with tiers.launch(checkpoints.shared(), target, *tiers.with_files(tmp_path)) as running:
        tiers.await_pinning(running)
        before = tiers.warm(running)
        tiers.evict(running)
        assert running.reply(UPDATE, model_path=str(trained), weight_version="7")["success"]
        info = running.get("/model_info").json()
        assert (info["model_path"], info["weight_version"]) == (str(trained), "7")
        assert tiers.run(running, tiers.PROBE[: tiers.STEM + 1])[1] == {}
        after, _ = tiers.probe(running)
        tiers.evict(running)
        assert tiers.probe(running) == (after, {"host": tiers.STEM})
        replies = Oracle(trained, target[1]).check(running, PROMPTS)
        assert replies[0]["meta_info"]["weight_version"] == "7"

        # The store still has the pages of the first weights, and nothing else under their keys.
        running.reply(UPDATE, model_path=str(checkpoints.shared()))
        assert tiers.probe(running) == (before, {"storage": tiers.STEM})


def test_a_failed_update_changes_nothing(tmp_path, trained):
    lacking = shutil.copytree(trained, tmp_path / "lacking")
    tensors = checkpoints.read_tensors(lacking)
    del tensors["model.layers.1.mlp.down_proj.weight"]
    checkpoints.write_tensors(lacking, tensors)
    cut = shutil.copytree(trained, tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((trained / "model.safetensors").read_bytes()[:-99])
    culprits = {
        lacking: "layers.1.mlp.down_proj",
        cut: "model.safetensors",
        tmp_path / "absent": "absent",
        checkpoints.shared("qwen3"): "qwen3",
        checkpoints.make("llama", tmp_path / "deeper", num_hidden_layers=3): "cache",
        checkpoints.make("llama", tmp_path / "wider", intermediate_size=640): "room",
        # This one is found only once it has been loaded.
        checkpoints.make("llama", tmp_path / "narrower", intermediate_size=160): "adapters",
    }
    with oracle.launch(checkpoints.shared(), CPU, "--enable-lora") as running:
        for folder, culprit in culprits.items():
            response = running.post(UPDATE, model_path=str(folder), weight_version="bad")
            assert (response.status_code, response.json()["success"]) == (400, False)
            assert culprit in response.json()["message"]
        replies = oracle.of_family("llama", "float32").check(running, PROMPTS)
        assert replies[0]["meta_info"]["weight_version"] == "default"


def test_open_requests_finish_or_abort_or_go_on_with_the_new_weights(trained):
    slow = ("ref", "float32")
    with oracle.launch(checkpoints.shared(), slow) as running, ThreadPoolExecutor() as pool:
        alone = running.generate(**LONG)
        reply = start_long(running, pool)
        running.reply(UPDATE, model_path=str(trained), weight_version="1")
        assert reply.result()["output_ids"] == alone["output_ids"]
        assert reply.result()["meta_info"]["weight_version"] == "default"

        reply = start_long(running, pool)
        running.reply(UPDATE, model_path=str(checkpoints.shared()), abort_all_requests=True)
        assert reply.result()["meta_info"]["finish_reason"]["type"] == "abort"

        reply = start_long(running, pool)
        running.reply("/pause_generation", mode="in_place")
        assert running.reply(UPDATE, model_path=str(trained))["num_paused_requests"] == 1
        running.reply("/continue_generation")
        *earlier, last = reply.result()["output_ids"]
        truth = Oracle._logprobs(Oracle(trained)._exact, LONG["input_ids"] + earlier)[-1, last]
        logprob = reply.result()["meta_info"]["output_token_logprobs"][-1][0]
        assert logprob == pytest.approx(truth.item(), abs=oracle.FLOAT32_TOLERANCE)

        running.reply("/update_weight_version", new_version="2")
        assert running.get("/server_info").json()["weight_version"] == "2"


@on(FAST)
def test_released_memory_holds_requests_until_it_is_back(target):
    trio = test_adapters.trio_of("llama")
    flags = [*trio.flags(), "--speculative-algorithm", "NGRAM", "--speculative-num-steps", 2]
    with oracle.launch(checkpoints.shared(), target, *flags) as running:
        trio.check(running, target[1])
        for released in (["kv_cache"], None):
            running.reply(RELEASE, tags=released)
            with ThreadPoolExecutor() as pool:
                held = pool.submit(trio.check, running, target[1])
                server.eventually(lambda: running.load()["num_waiting_reqs"] == 5)
                running.reply(RESUME, tags=["weights"])
                assert running.get("/health_generate").status_code == 200
                assert running.load()["num_waiting_reqs"] == 5
                running.reply(RESUME, tags=["kv_cache", "cuda_graph"])
                held.result()
        assert running.post(RELEASE, tags=["other"]).status_code == 400


def test_a_trainer_may_write_over_the_files_or_delete_them(tmp_path, trained):
    folder = shutil.copytree(checkpoints.shared(), tmp_path / "model")
    judge = Oracle(trained)
    with oracle.launch(folder, CPU) as running:
        running.reply(RELEASE)
        (folder / "model.safetensors").write_bytes(b"half written")
        assert running.post(RESUME).status_code == 400
        for name in ("config.json", "model.safetensors"):
            (folder / name).write_bytes((trained / name).read_bytes())
        running.reply(RESUME)
        judge.check(running, PROMPTS)

        running.reply(RELEASE)
        shutil.rmtree(folder)
        running.reply(RESUME)
        judge.check(running, PROMPTS)
        running.reply(RELEASE)  # and it must still stop in good order


@on(FAST)
def test_an_update_with_no_room_for_both_weights_is_rolled_back(tmp_path, trained, target):
    oracle.require(target[0])
    folder = shutil.copytree(checkpoints.shared(), tmp_path / "model")
    narrower = checkpoints.make("llama", tmp_path / "narrower", intermediate_size=160)
    flags = ["--enable-lora", "--device", target[0], "--dtype", target[1]]
    words = [server.BINARY, "plan", folder, *flags, "--max-total-tokens=4096", "--json"]
    plan = json.loads(subprocess.check_output(words))
    flags += ["--mem-fraction-static", 1.2 * plan["total_bytes"] / plan["device_bytes"]]
    with oracle.launch(folder, target, *flags) as running:
        first = checksum(running)
        assert "adapters" in running.post(UPDATE, model_path=str(narrower)).json()["message"]
        assert "the old ones are freed first" in running.log()
        assert checksum(running) == first
        oracle.of_family("llama", target[1]).check(running, PROMPTS)

        # With no way back, requests wait for weights that load.
        overwrite_unseen(folder, trained)
        message = running.post(UPDATE, model_path=str(narrower)).json()["message"]
        assert "weights stay released" in message and "overwritten" in message
        assert "released" in running.post("/weights_checker").json()["message"]
        with ThreadPoolExecutor() as pool:
            held = pool.submit(Oracle(trained, target[1]).check, running, PROMPTS)
            server.eventually(lambda: running.load()["num_waiting_reqs"] == len(PROMPTS))
            running.reply(UPDATE, model_path=str(trained))
            held.result()


@on(ROUNDED)
def test_files_that_change_unseen_during_a_release_leave_no_stale_page(tmp_path, trained, target):
    folder = shutil.copytree(checkpoints.shared(), tmp_path / "model")
    with tiers.launch(folder, target, *tiers.with_files(tmp_path / "store")) as running:
        tiers.await_pinning(running)
        tiers.warm(running)
        running.reply(RELEASE)
        overwrite_unseen(folder, trained)
        running.reply(RESUME)
        assert tiers.run(running, tiers.PROBE)[1] == {}
        Oracle(trained, target[1]).check(running, PROMPTS)


@on([("ref", "float32"), *ROUNDED])
@pytest.mark.parametrize("flags", [[], ["--quantization", "fp8"]], ids=["plain", "fp8"])
def test_a_checksum_follows_the_values_of_the_weights(tmp_path, flags, target):
    folder = checkpoints.make("llama", tmp_path / "model", intermediate_size=328)  # has padding
    nudged = shutil.copytree(folder, tmp_path / "nudged")
    tensors = checkpoints.read_tensors(nudged)
    tensors["model.layers.1.mlp.down_proj.weight"][-1, -1] += 1
    checkpoints.write_tensors(nudged, tensors)
    with oracle.launch(folder, target, *flags) as running:
        first = checksum(running)
        running.generate(input_ids=PROMPTS, sampling_params=dict(max_new_tokens=2))
        assert checksum(running) == first
        running.reply(UPDATE, model_path=str(nudged))
        assert checksum(running) != first
        running.reply(UPDATE, model_path=str(folder))
        assert checksum(running) == first
        assert running.post("/weights_checker", action="reset_tensors").status_code == 400
