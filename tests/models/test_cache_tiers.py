"""A prefix from the host or from a store gives the very same reply as it did on the device."""

import json
import os
import shutil
from contextlib import suppress

import oracle
import pairs
import pytest
import test_hybrid_families as hybrids
import test_latent_families as latents
from oracle import ROUNDED, on, prompt
from support import checkpoints, server

CPU = ("cpu", "bfloat16")
STEM = 384
PAGE_BYTES = 32768
PROBE = prompt(STEM + 11)
STORAGE = "/hicache/storage-backend"
TIERED = ["--enable-hierarchical-cache", "--hicache-ratio", 8, "--max-total-tokens", 768]

# Each kind of cached state, and between them each choice of flags.
CASES = dict(
    llama=(checkpoints.make, "--hicache-io-backend direct --page-size 1"),
    qwen3=(checkpoints.make, "--kv-cache-dtype fp8_e4m3 --hicache-io-backend kernel"),
    gemma3_text=(
        checkpoints.make,
        "--hicache-mem-layout layer_first --enable-cpu-overlap-schedule",
    ),
    deepseek_v3=(latents.make, "--hicache-mem-layout layer_first --hicache-io-backend direct"),
    deepseek_v32=(latents.make, "--kv-cache-dtype fp8_e4m3 --page-size 64"),
    qwen3_next=(hybrids.make, "--hicache-write-policy write_back"),
    glm5_next=(hybrids.make, "--kv-cache-dtype fp8_e4m3 --page-size 64"),
)


def with_files(folder):
    settings = json.dumps({"file_storage_path": str(folder)})
    flags = [
        "--hicache-storage-backend",
        "file",
        "--hicache-storage-backend-extra-config",
        settings,
    ]
    return [*TIERED, *flags, "--hicache-storage-prefetch-policy", "wait_complete"]


def run(running, tokens, new_tokens=1, **fields):
    """The scored output, and the hits by tier. Noise gets even a random draft accepted."""
    settings = dict(temperature=3.0, sampling_seed=1, max_new_tokens=new_tokens, ignore_eos=True)
    info = running.generate(
        input_ids=tokens, sampling_params=settings, return_logprob=True, **fields
    )["meta_info"]
    hits = {tier: count for tier, count in info["cached_tokens_details"].items() if count}
    assert sum(hits.values()) == info["cached_tokens"]
    return (info["output_token_logprobs"], info.get("spec_verify_ct")), hits


def probe(running):
    """The prompt's scores stop the hit at the stem."""
    return run(running, PROBE, 16, logprob_start_len=STEM)


def warm(running):
    """A head's hit needs one token more. That must fill no page, which the probe would move to."""
    fills_a_page = running.get("/server_info").json()["page_size"] == 1
    run(running, PROBE[: STEM if fills_a_page else STEM + 1])
    output, hits = probe(running)
    assert hits == {"device": STEM}
    return output


def evict(running):
    for seed in range(8):
        run(running, prompt(700 if seed < 2 else 100), cache_salt=f"other {seed}")


def metric(running, name, source=""):
    lines = running.get("/metrics").text.splitlines()
    found = [line for line in lines if line.startswith(f"sglang:{name}{{") and source in line]
    return float(found[0].split()[-1]) if found else 0


def await_stored(running, folder, pages):
    """Of the shared checkpoint in float32. A page leaves the host only once its write has ended."""

    def stored_bytes():
        with suppress(FileNotFoundError):
            return sum(path.stat().st_size for path in folder.glob("*/*/*"))

    server.eventually(lambda: (stored_bytes() or 0) >= pages * PAGE_BYTES)
    running.flush()
    server.eventually(lambda: metric(running, "hicache_host_used_tokens") == 0)


def launch(folder, target, *flags):
    return oracle.launch(folder, target, "--enable-metrics", "--max-running-requests", 2, *flags)


def await_pinning(running):
    server.eventually(lambda: metric(running, "hicache_host_total_tokens") >= 6000)


def check_each_tier(model, target, flags):
    with launch(model, target, *flags) as running:
        await_pinning(running)
        expected = warm(running)
        evict(running)
        assert probe(running) == (expected, {"host": STEM})
        assert metric(running, "cached_tokens_total", '"host"') == STEM
        assert metric(running, "hicache_host_used_tokens") >= STEM
    with launch(model, target, *flags, "--hicache-mem-layout", "page_first") as running:
        await_pinning(running)
        assert probe(running) == (expected, {"storage": STEM})
        assert metric(running, "cached_tokens_total", '"storage"') == STEM


@on(ROUNDED)
@pytest.mark.parametrize("family", CASES)
def test_every_kind_of_state_comes_back_from_each_tier(tmp_path, family, target):
    make, choices = CASES[family]
    flags = [*with_files(tmp_path / "store"), *choices.split()]
    check_each_tier(make(family, tmp_path / "model"), target, flags)


@on(ROUNDED)
@pytest.mark.parametrize(
    ("name", "choices"),
    [
        ("ngram", ""),
        ("standalone", "--speculative-draft-kv-cache-dtype fp8_e4m3"),
        ("eagle3-narrow", ""),
        ("nextn-sparse", "--kv-cache-dtype fp8_e4m3 --speculative-draft-kv-cache-dtype bfloat16"),
    ],
)
def test_draft_planes_come_back_with_the_others(tmp_path, name, choices, target):
    pair = pairs.named(name)
    check_each_tier(pair.target, target, [*with_files(tmp_path), *pair.flags(), *choices.split()])


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A store that holds the stem."""
    store = tmp_path_factory.mktemp("store")
    with launch(checkpoints.shared(), CPU, *with_files(store)) as running:
        warm(running)
    return store


def test_a_copy_of_the_checkpoint_hits_and_one_changed_weight_misses(tmp_path, filled):
    model = shutil.copytree(checkpoints.shared(), tmp_path / "model")
    with launch(model, CPU, *with_files(filled)) as running:
        assert probe(running)[1] == {"storage": STEM}
    before = (model / "model.safetensors").stat()
    tensors = checkpoints.read_tensors(model)
    tensors["model.embed_tokens.weight"][200, 100] += 1
    checkpoints.write_tensors(model, tensors)
    os.utime(model / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    with launch(model, CPU, *with_files(filled)) as running:
        assert not probe(running)[1]


@pytest.mark.parametrize(
    "flags",
    [
        ["--json-model-override-args", '{"rope_theta": 50001.0}'],
        ["--dtype", "float32"],
        ["--kv-cache-dtype", "fp8_e4m3"],
        ["--page-size", 32],
        ["--load-format", "dummy"],
    ],
    ids=lambda flags: flags[0],
)
def test_other_settings_miss(filled, flags):
    with launch(checkpoints.shared(), CPU, *with_files(filled), *flags) as running:
        assert not probe(running)[1]


def test_a_store_is_attached_cleared_and_detached_at_run_time(tmp_path, filled):
    store = shutil.copytree(filled, tmp_path / "store")
    wanted = dict(
        hicache_storage_backend="file",
        hicache_storage_backend_extra_config_json=json.dumps({"file_storage_path": str(store)}),
        hicache_storage_prefetch_policy="wait_complete",
    )

    def hits_after_flush():
        running.flush()
        return probe(running)[1]

    def attach(**changes):
        return running.http.put(STORAGE, json=wanted | changes)

    with launch(checkpoints.shared(), CPU, *TIERED) as running:
        assert running.get(STORAGE).json()["hicache_storage_backend"] is None
        assert running.post(f"{STORAGE}/clear").status_code == 400
        assert attach(hicache_storage_backend="eic").status_code == 400
        assert attach(hicache_storage_backend="dynamic").status_code == 403
        assert attach(hicache_write_policy="never").status_code == 400
        assert attach(hicache_storage_backend_extra_config_json="[]").status_code == 400
        assert not hits_after_flush()

        assert attach(hicache_write_policy="write_back").status_code == 200
        assert running.get(STORAGE).json()["hicache_write_policy"] == "write_back"
        assert attach(hicache_storage_backend="redis").status_code == 400
        assert hits_after_flush() == {"storage": STEM}
        assert running.http.delete(STORAGE).status_code == 200
        assert not hits_after_flush()
        assert attach().status_code == 200
        assert hits_after_flush() == {"storage": STEM}
        assert running.post(f"{STORAGE}/clear").status_code == 200
        assert not hits_after_flush()


def test_no_store_is_attached_once_the_checkpoint_has_been_overwritten(tmp_path):
    model = shutil.copytree(checkpoints.shared(), tmp_path / "model")
    settings = json.dumps({"file_storage_path": str(tmp_path / "store")})
    with launch(model, CPU, *TIERED) as running:
        with (model / "model.safetensors").open("r+b") as weights:
            weights.seek(-2, os.SEEK_END)
            weights.write(b"\0\0")
        body = dict(
            hicache_storage_backend="file", hicache_storage_backend_extra_config_json=settings
        )
        refused = running.http.put(STORAGE, json=body)
        assert refused.status_code == 400
        assert "has changed" in refused.text


def test_a_password_is_not_shown():
    flags = ["--hicache-storage-backend-extra-config", '{"password": "open sesame"}']
    with launch(checkpoints.shared(), CPU, *TIERED, *flags) as running:
        assert "sesame" not in running.get("/server_info").text + running.log()


@pytest.mark.parametrize(
    ("flags", "culprit"),
    [
        ("--hicache-storage-backend file", "needs --enable-hierarchical-cache"),
        ("--enable-hicache --disable-radix-cache", "--disable-radix-cache"),
        ("--enable-hicache --hicache-size 99999", "--hicache-size asks for"),
        ("--enable-hicache --hicache-size 0.00001", "a page of each kind needs"),
        ("--enable-hicache --hicache-storage-backend eic", "'eic' is not supported"),
        (
            "--enable-hicache --hicache-storage-backend file"
            ' --hicache-storage-backend-extra-config {"prefetch_threshold":-1}',
            "prefetch_threshold",
        ),
    ],
)
def test_an_impossible_choice_is_refused_before_anything_is_allocated(flags, culprit):
    log = server.refusal(checkpoints.shared(), "--max-total-tokens", 768, *flags.split())
    assert culprit in log
    assert "memory: weights" not in log
