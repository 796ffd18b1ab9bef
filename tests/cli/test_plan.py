"""`sapwood plan` foretells what the server takes, and a model that does not fit is refused."""

import functools
import json
import os
import re
import shlex
import subprocess

import pytest
from support import checkpoints, server

GIB = 2**30
LLAMA_8B = dict(
    model_type="llama",
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=131072,
)
POOLED = ["Transformer", "Pooling"]
LLAMA_8B_BYTES = 2 * 8_030_261_248


def run(*words):
    command = [server.BINARY, "plan", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def plan(model, *flags):
    done = run(model, *flags, "--json")
    if "built without CUDA" in done.stderr:
        pytest.skip("planning for a GPU needs the CUDA back end")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def sum_of_parts(report):
    parts = report["workspaces"] + report["cache_planes"]
    return report["weight_bytes"] + sum(part["bytes"] for part in parts)


@pytest.fixture
def llama(tmp_path):
    checkpoints.write_config(tmp_path, LLAMA_8B)
    return tmp_path


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_server_takes_what_was_planned(family):
    model = checkpoints.shared(family)
    flags = ["--mem-fraction-static", 0.05, "--chunked-prefill-size", 256]
    report = plan(model, *shlex.split(os.environ.get("SAPWOOD_FLAGS", "")), *flags)
    assert report["total_bytes"] == pytest.approx(0.05 * report["device_bytes"], rel=0.01)
    with server.launch(model, *flags) as running:
        assert running.get("/server_info").json()["max_total_num_tokens"] == report["cache_tokens"]
        logged = re.search("memory: (.*)", running.log())[1]
    table = run(model, *shlex.split(os.environ.get("SAPWOOD_FLAGS", "")), *flags).stdout
    for use in logged.split(", "):
        assert use.lower() in " ".join(table.lower().split())


@pytest.mark.parametrize("device", [["--gpu", "h100"], ["--device", "cpu"], ["--device", "ref"]])
def test_the_parts_are_the_models_and_fill_the_device(llama, device):
    report = plan(llama, *device, "--memory-gb", 48, "--mem-fraction-static", 0.75)
    assert report["weight_bytes"] == pytest.approx(LLAMA_8B_BYTES, rel=1e-4)
    assert sum(plane["entry_bytes"] for plane in report["cache_planes"]) == 2 * 32 * 8 * 128 * 2
    assert {plane["entries"] for plane in report["cache_planes"]} == {report["cache_tokens"]}
    assert report["total_bytes"] == pytest.approx(sum_of_parts(report), rel=1e-3)
    assert report["total_bytes"] == pytest.approx(36 * GIB, rel=1e-3)
    assert report["longest_sequence_tokens"] == 131072


@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_every_family_is_planned_for_a_gpu_without_one(family):
    for gpu in "A100-80GB", "H100":
        report = plan(checkpoints.shared(family), "--gpu", gpu, "--max-total-tokens", 4096)
        assert report["fits"] and report["cache_tokens"] == 4096


def test_experts_are_offloaded_before_other_weights(llama):
    experts = dict(model_type="mixtral", num_local_experts=8, num_experts_per_tok=2)
    checkpoints.write_config(llama, LLAMA_8B | experts)
    stack_bytes = 8 * 14336 * 4096 * 2  # one matrix of each of a layer's experts

    def offloaded(gib):
        return plan(llama, "--gpu", "H200", "--cpu-offload-gb", gib)["offloaded_weight_bytes"]

    assert offloaded(10) >= 10 * GIB and offloaded(10) % stack_bytes == 0
    assert offloaded(84) == 32 * 3 * stack_bytes
    assert 86 * GIB <= offloaded(86) < 86.5 * GIB


def test_each_gpu_of_a_mesh_has_its_own_memory_and_experts(llama):
    experts = dict(model_type="mixtral", num_local_experts=8, num_experts_per_tok=2)
    checkpoints.write_config(llama, LLAMA_8B | experts)
    expert_bytes = 32 * 3 * 14336 * 4096 * 2  # in all layers
    whole = plan(llama, "--gpu", "H200")
    rank = plan(llama, "--gpu", "H200", "--tp-size", 8, "--attn-dp-size", 8, "--enable-deepep-moe")
    assert rank["device_bytes"] == whole["device_bytes"] and rank["fits"]
    assert whole["weight_bytes"] - rank["weight_bytes"] == pytest.approx(7 * expert_bytes, rel=1e-4)
    # A token goes and returns in bfloat16: from a prompt to two of the eight ranks, while a
    # decoding step has a place for it on each.
    _, decode, prefill = rank["traffic"]
    for step, ranks in (decode, 8), (prefill, 2):
        sent_bytes = 32 * step["tokens"] * ranks * 7 / 8 * 4096 * (2 + 2)
        assert step["sent_bytes"] == pytest.approx(sent_bytes, rel=0.01)


def test_offloading_changes_no_output():
    def generate(*flags):
        with server.launch(checkpoints.shared(), "--max-total-tokens", 4096, *flags) as running:
            greedy = dict(temperature=0, max_new_tokens=8)
            reply = running.generate(text="sap " * 99, sampling_params=greedy, return_logprob=True)
            return reply["meta_info"]["output_token_logprobs"]

    assert generate("--cpu-offload-gb", 1) == generate()


def test_the_advice_for_a_model_that_does_not_fit_is_enough(llama):
    small_gpu = functools.partial(plan, llama, "--gpu", "L4", "--memory-gb", 12)
    report = small_gpu()
    assert not report["fits"] and report["cache_tokens"] == 0
    advised = int(re.search(r"--cpu-offload-gb (\d+)", report["obstacle"])[1])
    report = small_gpu("--cpu-offload-gb", advised)
    assert report["fits"] and advised <= report["offloaded_weight_bytes"] / GIB < advised + 1
    weight_bytes = report["weight_bytes"] + report["offloaded_weight_bytes"]
    assert weight_bytes == pytest.approx(LLAMA_8B_BYTES, rel=1e-4)
    assert not small_gpu("--cpu-offload-gb", advised - 2)["fits"]


def test_a_model_that_does_not_fit_is_refused_before_it_loads(llama):
    flags = ["--load-format", "dummy", "--json-model-override-args", '{"num_hidden_layers": 4000}']
    message = server.refusal(llama, *flags)
    assert "not enough memory: weights of 1.59 TiB" in message and "smaller model" in message


def test_a_device_that_cannot_be_planned_for_is_named(llama):
    plan(llama, "--gpu", "B200")
    assert "H200" in run(llama, "--gpu", "H300").stderr
    assert "--device cpu" in run(llama, "--gpu", "H100", "--device", "cpu").stderr


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_an_encoder_takes_what_was_planned(tmp_path, family):
    config = dict(LLAMA_8B, model_type=family, vocab_size=384, hidden_size=256, head_dim=64)
    config |= dict(intermediate_size=320, num_attention_heads=4, num_key_value_heads=4)
    checkpoints.write_config(tmp_path, config | dict(max_position_embeddings=512))
    modules = [dict(type=f"sentence_transformers.models.{kind}", path="") for kind in POOLED]
    (tmp_path / "modules.json").write_text(json.dumps([modules[0], modules[1] | dict(path="1")]))
    (tmp_path / "1").mkdir()
    checkpoints.write_config(tmp_path / "1", dict(pooling_mode_mean_tokens=True))
    flags = ["--is-embedding", "--device", "cpu"]
    with server.launch(tmp_path, *flags, "--load-format", "dummy") as running:
        logged = re.search("memory: (.*)", running.log())[1]
    table = run(tmp_path, *flags).stdout
    for use in logged.split(", "):
        name, size, unit = use.rsplit(" ", 2)
        assert re.search(rf"{name} +{size} {unit}", table, re.IGNORECASE), table
    report = plan(tmp_path, "--is-embedding", "--gpu", "h100")
    assert (report["fits"], report["longest_sequence_tokens"]) == (True, 512)
    assert sum_of_parts(report) == pytest.approx(report["total_bytes"], rel=0.05)
    crowded = plan(tmp_path, *flags, "--memory-gb", 0.01)
    assert not crowded["fits"] and "not enough memory" in crowded["obstacle"]
