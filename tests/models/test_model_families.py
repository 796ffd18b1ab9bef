"""Every family gives the logprobs of transformers, on every back end, however the work is cut."""

import oracle
import pytest
from oracle import EXACT, RAGGED, ROUNDED, on, prompt
from support import checkpoints

# One family for each kind of cache layout: all positions, a window, and both.
LAYOUTS = ["qwen3", "mistral", "gemma3_text"]
FAST = [("cpu", "float32"), ("cuda", "bfloat16")]


@on(EXACT + ROUNDED)
@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_a_ragged_batch_matches(family, target):
    with oracle.launch(checkpoints.shared(family), target) as running:
        oracle.of_family(family, target[1]).check(running, [prompt(size) for size in RAGGED])


@on(FAST)
@pytest.mark.parametrize(("page_size", "chunk"), [(1, 23), (16, 32), (64, 128)])
@pytest.mark.parametrize("family", LAYOUTS)
def test_pages_chunks_and_prefix_hits_change_nothing(family, page_size, chunk, target):
    judge = oracle.of_family(family, target[1])
    flags = ["--page-size", page_size, "--chunked-prefill-size", chunk]
    with oracle.launch(judge.folder, target, *flags) as running:
        judge.check(running, [prompt(size) for size in RAGGED])

        stem = prompt(128, "stem")
        judge.check(running, [stem], new_tokens=1)
        for seed in ("first", "second"):  # the second shows that the first left the pages intact
            [reply] = judge.check(running, [stem + prompt(30, seed)], start=135)
            assert reply["meta_info"]["cached_tokens"] == len(stem)
        # A branch in mid-page, long after the window of its start has moved on.
        judge.check(running, [stem[:70] + prompt(30, "branch")], start=80)


@on(FAST)
@pytest.mark.parametrize("family", LAYOUTS)
def test_a_cache_too_small_for_the_batch_only_delays(family, target):
    judge = oracle.of_family(family, target[1])
    with oracle.launch(judge.folder, target, "--max-total-tokens", 192) as running:
        judge.check(running, [prompt(40, seed) for seed in range(5)], new_tokens=48)


@on(FAST)
@pytest.mark.parametrize(
    "flags",
    [["--disable-overlap-schedule"], ["--cuda-graph-max-bs", 2], ["--max-running-requests", 3]],
    ids=lambda flags: flags[0],
)
def test_the_schedule_changes_nothing(flags, target):
    judge = oracle.of_family("llama", target[1])
    with oracle.launch(judge.folder, target, *flags) as running:
        judge.check(running, [prompt(size) for size in RAGGED])


@on(FAST)
def test_a_prompt_is_scored_without_generating(target):
    judge = oracle.of_family("llama", target[1])
    with oracle.launch(judge.folder, target, "--max-running-requests", 2) as running:
        judge.check(running, [prompt(700), prompt(129)], new_tokens=0)


OPTIONS = {
    "biases": ("llama", dict(attention_bias=True)),
    "qwen3-biases": ("qwen3", dict(attention_bias=True)),
    "one-kv-head": ("llama", dict(num_key_value_heads=1)),
    "no-grouping": ("llama", dict(num_key_value_heads=None)),
    "wide-heads": ("llama", dict(head_dim=128)),
    "gelu": ("llama", dict(hidden_act="gelu_pytorch_tanh")),
    "large-epsilon": ("qwen3", dict(rms_norm_eps=0.05)),
    "window-off": ("mistral", dict(sliding_window=None)),
    "window-beyond-context": ("mistral", dict(sliding_window=4 * checkpoints.CONTEXT)),
    "unused-window": ("qwen2", dict(sliding_window=40, max_window_layers=0)),
    "upper-window": (
        "qwen2",
        dict(use_sliding_window=True, sliding_window=40, max_window_layers=1),
    ),
    "listed-window": (
        "qwen3",
        dict(
            use_sliding_window=True,
            sliding_window=40,
            layer_types=["sliding_attention", "full_attention"],
        ),
    ),
    "phi3-window": ("phi3", dict(sliding_window=40)),
    "caps-off": ("gemma2", dict(attn_logit_softcapping=None, final_logit_softcapping=None)),
    "tight-logit-cap": ("gemma3_text", dict(final_logit_softcapping=3.0)),
    "listed-rotation": (
        "smollm3",
        dict(no_rope_layers=[0, 1], use_sliding_window=True, sliding_window=40),
    ),
}


@on(FAST)
@pytest.mark.parametrize("option", OPTIONS)
def test_an_option_is_applied(tmp_path, option, target):
    family, changes = OPTIONS[option]
    oracle.check_folder(checkpoints.make(family, tmp_path, **changes), target)


@pytest.mark.parametrize("stored", ["embedding", "head", "both", "both, but different"])
def test_a_tied_head_loads_however_it_is_stored(tmp_path, stored):
    tensors = checkpoints.read_tensors(checkpoints.make("qwen2", tmp_path))
    table = tensors["model.embed_tokens.weight"]
    if stored != "embedding":
        tensors["lm_head.weight"] = table.clone()
    if stored == "head":
        del tensors["model.embed_tokens.weight"]
    if stored == "both, but different":
        tensors["lm_head.weight"][-1] += 1
    checkpoints.write_tensors(tmp_path, tensors)
    oracle.check_folder(tmp_path, ("cpu", "float32"))


@on(ROUNDED)
def test_the_residual_stream_may_exceed_float16(tmp_path, target):
    tensors = checkpoints.read_tensors(checkpoints.make("llama", tmp_path))
    for name, tensor in tensors.items():
        if any(part in name for part in ("embed_tokens", "o_proj", "down_proj")):
            tensor *= 2**20
    checkpoints.write_tensors(tmp_path, tensors)
    oracle.check_folder(tmp_path, target)
