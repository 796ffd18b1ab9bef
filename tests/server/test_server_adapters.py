"""How adapters are named, loaded, unloaded and refused."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import adapters, checkpoints, server

SMALL = ["--max-total-tokens", 4096]
CHAT = dict(messages=[dict(role="user", content="Hello")], max_tokens=12, temperature=0)
DOWN = f"{adapters.WRAPPER}model.layers.0.self_attn.q_proj.lora_A.weight"


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return adapters.make(checkpoints.shared(), tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def running(adapter):
    flags = ["--served-model-name", "base", "--lora-paths", f"poet={adapter}"]
    flags += ["--max-device-loras", 2, "--lora-target-modules", "all"]
    with server.launch(checkpoints.shared(), *SMALL, *flags) as launched:
        yield launched


def chat(running, **fields):
    return running.reply("/v1/chat/completions", **CHAT, **fields)["choices"][0]["message"]


def test_every_way_of_naming_an_adapter(running):
    poet = chat(running, lora_path="poet")
    assert poet != chat(running) == chat(running, model="base") == chat(running, model="any")
    for model in ("base:poet", "poet", "any:poet"):
        assert chat(running, model=model) == poet
    message = running.reply("/v1/messages", model="base:poet", **CHAT)
    assert message["content"][0]["text"] == poet["content"]
    scores = dict(query="a", items=["b"], label_token_ids=[5, 6])
    plain = running.reply("/v1/score", **scores)["scores"]
    assert running.reply("/v1/score", model="base:poet", **scores)["scores"] != plain

    cards = running.get("/v1/models").json()["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [("base", None), ("poet", "base")]
    assert running.get("/v1/models/poet").json() == cards[1]
    for fields in (dict(model="base:absent"), dict(lora_path="absent")):
        response = running.post("/v1/chat/completions", **CHAT, **fields)
        assert response.status_code == 400
        assert "absent" in response.json()["error"]["message"]


def test_unloading_lets_open_requests_finish(running, adapter):
    loaded = running.reply("/load_lora_adapter", lora_name="guest", lora_path=str(adapter))
    names = dict(poet=str(adapter), guest=str(adapter))
    assert loaded == dict(success=True, error_message="", loaded_adapters=names)
    settings = dict(temperature=0, max_new_tokens=1000, ignore_eos=True)
    body = dict(input_ids=[5, 6], sampling_params=settings)
    with ThreadPoolExecutor() as pool:
        guest = pool.submit(running.generate, lora_path="guest", **body)
        server.eventually(lambda: guest.done() or running.load()["num_running_reqs"])
        running.reply("/unload_lora_adapter", lora_name="guest")
        assert running.post("/generate", lora_path="guest", **body).status_code == 400
    assert guest.result()["output_ids"] == running.generate(lora_path="poet", **body)["output_ids"]
    assert running.post("/unload_lora_adapter", lora_name="guest").status_code == 400


def refusal(running, path, name="bad", **fields):
    response = running.post("/load_lora_adapter", lora_name=name, lora_path=str(path), **fields)
    assert (response.status_code, response.json()["success"]) == (400, False)
    assert "bad" not in response.json()["loaded_adapters"]
    return response.json()["error_message"]


def test_names_are_unique_and_one_place_stays_unpinned(running, adapter):
    assert "already" in refusal(running, adapter, "poet")
    running.reply("/load_lora_adapter", lora_name="pin", lora_path=str(adapter), pinned=True)
    assert "pinned" in refusal(running, adapter, pinned=True)
    running.reply("/unload_lora_adapter", lora_name="pin")


@pytest.mark.parametrize(
    ("settings", "culprit"),
    [
        (dict(peft_type="IA3"), "IA3"),
        (dict(use_dora=True), "use_dora"),
        (dict(bias="all"), "bias"),
        (dict(modules_to_save=["lm_head"]), "modules_to_save"),
        (dict(alora_invocation_tokens=[1]), "alora_invocation_tokens"),
        (dict(init_lora_weights="pissa"), "pissa"),
        (dict(of_tomorrow=3), "of_tomorrow"),
        (dict(lora_alpha="8"), "lora_alpha"),
        (dict(r=4), "rank 4"),
        (dict(rank=9), "--max-lora-rank"),
        (dict(modules="embed_tokens"), "embed_tokens has 256 inputs"),
    ],
)
def test_unsupported_settings_are_refused_by_name(running, tmp_path, settings, culprit):
    assert culprit in refusal(running, adapters.make(checkpoints.shared(), tmp_path, **settings))


@pytest.mark.parametrize(
    ("changes", "culprit"),
    [
        ({DOWN: None}, "q_proj.lora_A"),
        ({DOWN: torch.zeros(8, 100)}, "100 inputs"),
        ({DOWN: torch.full((8, 256), torch.nan)}, "not finite"),
        ({DOWN: torch.zeros(8, 256, dtype=torch.int32)}, "I32"),
        ({"x.lora_magnitude_vector": torch.zeros(4)}, "lora_magnitude_vector"),
        ({f"model.layers.9.up_proj.lora_{s}.weight": torch.ones(8, 8) for s in "AB"}, "layers.9"),
        ({f"visual.layers.0.qkv.lora_{s}.weight": torch.ones(8, 8) for s in "AB"}, "visual"),
    ],
)
def test_odd_tensors_are_refused_by_name(running, tmp_path, changes, culprit):
    tensors = adapters.read_tensors(adapters.make(checkpoints.shared(), tmp_path)) | changes
    adapters.write_tensors(tmp_path, {name: t for name, t in tensors.items() if t is not None})
    assert culprit in refusal(running, tmp_path)


def test_missing_files_and_pickles(running, tmp_path):
    assert "absent" in refusal(running, tmp_path / "absent")
    adapters.make(checkpoints.shared(), tmp_path)
    (tmp_path / adapters.WEIGHTS).rename(tmp_path / "adapter_model.bin")
    assert "pickle" in refusal(running, tmp_path)


def test_flags(adapter, tmp_path):
    model = checkpoints.shared()
    assert "experts" in server.refusal(model, "--enable-lora", "--lora-target-modules", "experts")
    assert "--enable-lora" in server.refusal(model, "--max-lora-rank", 8)
    only_attention = ["--lora-target-modules", "q_proj", "o_proj"]
    assert "down_proj" in server.refusal(model, "--lora-paths", adapter, *only_attention)

    record = dict(lora_name="b", lora_path=str(adapter), pinned=True)
    config = tmp_path / "server.yaml"
    config.write_text(f"lora-paths:\n  - a={adapter}\n  - {json.dumps(record)}\n")
    with server.launch(model, *SMALL, "--config", config) as running:
        info = running.get("/server_info").json()
        assert info["enable_lora"]
        assert info["lora_paths"] == [record | dict(lora_name="a", pinned=False), record]
