"""The assembled engine, through the real server: start-up choices, EOS ids, seeds and overlap."""

import json
import random
import shutil

import pytest
from support import checkpoints, server

EXACT = ["--dtype", "float32"]
PROMPT = [5, 80, 33, 200]


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(checkpoints.shared(), tmp_path / "a model")


def output(running, prompt=PROMPT, **sampling):
    sampling = {"temperature": 0, "max_new_tokens": 12} | sampling
    return running.generate(input_ids=prompt, sampling_params=sampling)["output_ids"]


@pytest.mark.parametrize("source", ["config", "generation_config", "tokenizer_config"])
def test_an_eos_id_from_any_file_ends_generation_unless_ignored(copy, source):
    with server.launch(copy, *EXACT) as running:
        tokens = output(running, ignore_eos=True)
    eos = tokens[3]
    pieces = json.loads((copy / "tokenizer.json").read_text())["model"]["vocab"]
    change = {
        "config": {"eos_token_id": eos},
        "generation_config": {"eos_token_id": [checkpoints.EOS, eos]},
        "tokenizer_config": {"eos_token": next(key for key in pieces if pieces[key] == eos)},
    }[source]
    file = copy / f"{source}.json"
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | change))
    with server.launch(copy, *EXACT) as running:
        assert output(running) == tokens[: tokens.index(eos) + 1]
        assert output(running, ignore_eos=True) == tokens


def test_overlap_graphs_and_a_small_cache_change_no_reply():
    rng = random.Random(0)
    prompts = [rng.choices(range(3, 384), k=rng.randint(1, 60)) for _ in range(24)]
    sampling = [
        {"sampling_seed": seed, "max_new_tokens": rng.randint(0, 50), "stop": ["e", "to"]}
        for seed in range(len(prompts))
    ]

    def replies(*flags):
        with server.launch(checkpoints.shared(), *EXACT, *flags) as running:
            batch = running.generate(input_ids=prompts, sampling_params=sampling)
            assert running.post("/flush_cache").status_code == 200
        return [(r["text"], r["output_ids"], r["meta_info"]["finish_reason"]) for r in batch]

    plain = replies()
    assert {finish["type"] for _, _, finish in plain} == {"stop", "length"}
    gpu_like = ["--enable-cpu-overlap-schedule", "--enable-cpu-graph"]
    assert replies(*gpu_like, "--chunked-prefill-size", 32, "--max-total-tokens", 256) == plain


def test_the_random_seed_makes_unseeded_requests_repeat_across_launches():
    def draws(*flags):
        with server.launch(checkpoints.shared(), *EXACT, *flags) as running:
            return [output(running, temperature=2, ignore_eos=True) for _ in range(2)]

    first, second = draws("--random-seed", 7)
    assert first != second
    assert draws("--random-seed", 7) == [first, second] != draws()


def test_a_full_queue_is_a_503_and_the_server_carries_on():
    with server.launch(checkpoints.shared(), "--max-queued-requests", 2) as running:
        assert running.post("/generate", input_ids=[PROMPT] * 3).status_code == 503
        assert len(running.generate(input_ids=[PROMPT] * 2)) == 2


def test_a_model_with_no_tokenizer_can_borrow_one_or_serve_ids(copy):
    (copy / "tokenizer.json").unlink()
    assert "--skip-tokenizer-init" in server.refusal(copy)
    with server.launch(copy, "--tokenizer-path", checkpoints.shared()) as running:
        assert running.generate(text="Hi")["meta_info"]["prompt_tokens"] == 2
    with server.launch(copy, "--skip-tokenizer-init") as running:
        assert len(output(running, ignore_eos=True)) == 12


def test_dummy_weights_need_only_a_config(tmp_path):
    checkpoints.write_config(tmp_path, checkpoints.read_config(checkpoints.shared()))
    overrides = json.dumps({"max_position_embeddings": 77})
    flags = ["--load-format", "dummy", "--json-model-override-args", overrides, "--dtype", "half"]
    with server.launch(tmp_path, *flags) as running:
        assert len(output(running, max_new_tokens=999, ignore_eos=True)) == 77 - len(PROMPT) + 1
        assert "float16 runs as bfloat16" in running.log()


@pytest.mark.parametrize("name", ["tokenizer.json", "model.safetensors", "generation_config.json"])
def test_a_broken_file_ends_start_up_by_name_whichever_thread_reads_it(copy, name):
    (copy / name).write_text("{broken")
    assert name in server.refusal(copy)


def test_a_gpu_that_is_not_there_is_refused():
    flags = ["--device", "cuda", "--base-gpu-id", 99, "--dtype", "auto"]
    assert "--device cuda cannot be used" in server.refusal(checkpoints.shared(), *flags)
