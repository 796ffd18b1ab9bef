"""Each request of a batch gets the logprobs of its own adapter, as PEFT or merging gives them."""

import functools
import shutil
import tempfile
from pathlib import Path

import oracle
import pytest
import quantizers
import test_cache_tiers as tiers
import test_expert_families as experts
import test_hybrid_families as hybrids
import test_latent_families as latents
import test_quantized_schemes as schemes
import torch
import transformers
from oracle import EXACT, ROUNDED, Oracle, on, prompt
from support import adapters, checkpoints

CPU = ("cpu", "float32")
FAST = [CPU, ("cuda", "bfloat16")]
_ROOT = tempfile.TemporaryDirectory(prefix="sapwood-adapters-")

# Ranks below, at and beyond a step of 16, and modules that leave parts of a product out.
KINDS = dict(
    small=dict(rank=4),
    wide=dict(rank=40, seed=1),
    sparse=dict(rank=16, modules=r"\.1\..*(v|up)_proj$|\.0\..*down_proj$", seed=2),
)


class Trio:
    """A model, its adapters, and a judge for each. `plain` has the values of the served weights."""

    def __init__(self, plain, root, kinds):
        self.paths = {name: adapters.make(plain, root / name, **kinds[name]) for name in kinds}
        self.merged = {None: plain} | {
            name: adapters.merge(plain, path, root / f"{name}-merged")
            for name, path in self.paths.items()
        }
        self.judge = functools.cache(lambda name, dtype: Oracle(self.merged[name], dtype))

    def flags(self):
        return ["--lora-paths", *(f"{name}={path}" for name, path in self.paths.items())]

    def check(self, running, dtype, lengths=(130, 21, 17, 64, 40), names=None):
        names = names or [*self.paths, None]
        chosen = [names[index % len(names)] for index in range(len(lengths))]
        prompts = [prompt(length, seed) for seed, length in enumerate(lengths)]
        replies = scored(running, prompts, chosen)
        for name, tokens, reply in zip(chosen, prompts, replies, strict=True):
            self.judge(name, dtype)._check_reply(tokens, reply, 0)
        return replies


def scored(running, prompts, names):
    return running.generate(
        input_ids=prompts,
        lora_path=names,
        sampling_params=dict(temperature=0, max_new_tokens=oracle.NEW_TOKENS, ignore_eos=True),
        return_logprob=True,
        logprob_start_len=0,
        top_logprobs_num=oracle.TOP,
    )


@functools.cache
def trio_of(family):
    return Trio(checkpoints.shared(family), Path(_ROOT.name, family), KINDS)


@on([*EXACT, *ROUNDED])
def test_adapters_share_a_batch_and_its_graphs(target):
    trio = trio_of("llama")
    flags = ["--enable-cpu-overlap-schedule", "--enable-cpu-graph", "--chunked-prefill-size", 96]
    with oracle.launch(checkpoints.shared(), target, *trio.flags(), *flags) as running:
        # Steps of one shape, first with no adapter, then with some, then with others.
        trio.check(running, target[1], names=[None])
        trio.check(running, target[1])
        trio.check(running, target[1], names=["wide", None, "small"])


@on(FAST)
@pytest.mark.parametrize("family", ["qwen2", "gemma3_text", "phi3"])
def test_biases_other_gates_and_stacked_modules(family, target):
    trio = trio_of(family)
    with oracle.launch(checkpoints.shared(family), target, *trio.flags()) as running:
        trio.check(running, target[1])


@on(FAST)
def test_modules_whose_rows_are_interleaved(tmp_path, target):
    model = hybrids.make("qwen3_next", tmp_path / "model")
    modules = r"attn\.(\w+_proj|in_proj_qkvz|in_proj_ba)$"
    trio = Trio(model, tmp_path, dict(all=dict(modules=modules)))
    with oracle.launch(model, target, *trio.flags()) as running:
        trio.check(running, target[1], lengths=(70, 40))


@on(FAST)
def test_products_wider_than_a_block_and_many_tokens(tmp_path, target):
    sizes = dict(hidden_size=1088, intermediate_size=2120, head_dim=64, num_hidden_layers=1)
    model = checkpoints.make("llama", tmp_path / "model", **sizes)
    trio = Trio(model, tmp_path, dict(one=dict(rank=24), two=dict(seed=1)))
    with oracle.launch(model, target, *trio.flags()) as running:
        trio.check(running, target[1], lengths=[20] * 19)


def check_quantized(model, trio, target, flag):
    """It errs no more than twice as much as the base alone, and the adapter matters far more."""
    flags = [*trio.flags(), "--quantization", flag]
    tokens = prompt(150)

    def error(reply, name):
        reported = [entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]]
        truth = Oracle._logprobs(trio.judge(name, "float32")._exact, tokens)
        return (torch.tensor(reported) - truth[range(149), tokens[1:]]).abs().mean()

    with oracle.launch(model, target, *flags) as running:
        base, adapted = scored(running, [tokens, tokens], [None, "wide"])
    assert error(adapted, "wide") < 2 * error(base, None) < error(adapted, None) / 2


@on([("ref", "float32"), *ROUNDED])
@pytest.mark.parametrize("flag", ["fp8", "w8a8_int8"])
def test_an_adapter_on_a_quantized_base(flag, target):
    check_quantized(checkpoints.shared(), trio_of("llama"), target, flag)


@on([("ref", "float32"), ("cuda", "bfloat16")])
@pytest.mark.parametrize("scheme", ["awq", "gguf"])
def test_an_adapter_on_4_bits_equals_one_on_their_values(tmp_path, scheme, target):
    if scheme == "awq":
        packed, plain = schemes.write_pair("dense", quantizers.awq, schemes.AWQ, tmp_path)
    else:  # where the rows of queries and keys lie in another order than the adapter's
        plain = checkpoints.make("llama", tmp_path / "plain")
        packed = pytest.importorskip("test_gguf").convert(plain, "llama", lambda _: "Q4_0")
    trio = Trio(plain, tmp_path, dict(one=KINDS["small"]))
    with oracle.launch(packed, target, *trio.flags()) as running:
        trio.check(running, target[1], lengths=(30, 21))


@on(FAST)
def test_more_adapters_than_places_take_turns(target):
    trio = trio_of("llama")
    flags = [*trio.flags(), "--max-loras-per-batch", 2, "--max-loaded-loras", 2]
    with oracle.launch(checkpoints.shared(), target, *flags) as running:
        trio.check(running, target[1], lengths=[30] * 11)


@on(FAST)
def test_speculation_verifies_with_the_adapter(target):
    trio = trio_of("llama")
    flags = ["--speculative-algorithm", "STANDALONE", "--speculative-num-steps", 3]
    flags += ["--speculative-draft-model-path", checkpoints.shared()]
    with oracle.launch(checkpoints.shared(), target, *trio.flags(), *flags) as running:
        trio.check(running, target[1], names=[None])
        replies = trio.check(running, target[1])
        assert all(reply["meta_info"]["spec_verify_ct"] > 0 for reply in replies)


@pytest.mark.parametrize(
    "settings",
    [
        dict(target_modules="all-linear", r=8, lora_alpha=2),
        dict(target_modules=["q_proj", "v_proj"], r=16, lora_alpha=1, use_rslora=True),
        dict(
            target_modules=["k_proj", "gate_proj", "down_proj"],
            lora_alpha=4,
            rank_pattern={"down_proj": 20, r"layers\.\d\.self_attn\.k_proj": 3},
            alpha_pattern={"^model.layers.1.mlp.gate_proj": 9, "gate_proj": 1},
        ),
    ],
)
def test_what_peft_saves_gives_what_peft_computes(tmp_path, settings):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(checkpoints.shared(), dtype="float32")
    model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **settings))
    model.save_pretrained(tmp_path)
    judge = Oracle(checkpoints.shared())
    judge._exact = peft.PeftModel.from_pretrained(judge._exact, tmp_path).eval()
    with oracle.launch(checkpoints.shared(), CPU, "--lora-paths", tmp_path) as running:
        (reply,) = scored(running, [prompt(60)], str(tmp_path))
    judge._check_reply(prompt(60), reply, 0)


class PeftJudge(Oracle):
    """PEFT itself, with an adapter that it has drawn and saved."""

    def __init__(self, model, folder, dtype, seed, **settings):
        peft = pytest.importorskip("peft")
        torch.manual_seed(seed)
        config = peft.LoraConfig(init_lora_weights=False, **settings)
        peft.get_peft_model(Oracle(model)._exact, config).save_pretrained(folder)
        self._adapt = lambda base: peft.PeftModel.from_pretrained(base, folder).eval()
        super().__init__(model, dtype)

    def _load(self, dtype):
        return self._adapt(super()._load(dtype))


def check_with_peft(model, root, target, settings, *flags):
    """Two adapters and the base model share a batch."""
    oracle.require(target[0])
    judges = {None: Oracle(model, target[1])}
    for seed, (name, rank) in enumerate(dict(a=4, b=20).items()):
        own = dict(r=rank, lora_alpha=rank / 2) | settings
        judges[name] = PeftJudge(model, root / name, target[1], seed, **own)
    names = ["a", None, "b", "a"]
    prompts = [prompt(length) for length in (70, 21, 40, 1)]
    paths = ["--lora-paths", f"a={root}/a", f"b={root}/b"]
    with oracle.launch(model, target, *paths, "--chunked-prefill-size", 96, *flags) as running:
        replies = scored(running, prompts, names)
    for name, tokens, reply in zip(names, prompts, replies, strict=True):
        judges[name]._check_reply(tokens, reply, 0)


@on(FAST)
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_the_embedding_and_the_head_match_peft(tmp_path, family, target):
    model = checkpoints.make(family, tmp_path / "model", vocab_size=checkpoints.VOCABULARY + 3)
    settings = dict(target_modules=["embed_tokens", "lm_head", "v_proj"], lora_alpha=0.25)
    check_with_peft(model, tmp_path, target, settings, "--enable-cpu-graph")


ALL_LINEAR = dict(target_modules="all-linear")
STACKED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@on(FAST)
@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3"])
def test_all_linear_on_latent_attention_matches_peft(tmp_path, family, target):
    check_with_peft(latents.make(family, tmp_path / "model"), tmp_path, target, ALL_LINEAR)


@pytest.mark.parametrize("context", [40, 200], ids=["idle", "choosing"])
def test_an_indexer_is_adapted_too(tmp_path, context):
    model = latents.make("deepseek_v32", tmp_path / "model")
    trio = Trio(model, tmp_path, dict(all=dict(modules=r"attn\.(?!.*norm)")))
    with oracle.launch(model, CPU, *trio.flags(), "--context-length", context) as running:
        trio.check(running, "float32", lengths=(context - 20,))


@on(FAST)
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", ALL_LINEAR),
        ("qwen2_moe", ALL_LINEAR),
        ("qwen3_moe", dict(target_modules=[], target_parameters=STACKED[:1])),
        ("gpt_oss", dict(target_modules=["q_proj"], target_parameters=STACKED)),
    ],
)
def test_stacked_experts_match_peft(tmp_path, family, settings, target):
    # Where sums are rounded, every token takes every expert, so that none can go astray.
    changes = {} if target == CPU else dict(num_experts_per_tok=experts.EXPERTS)
    model = experts.make(family, tmp_path / "model", **changes)
    check_with_peft(model, tmp_path, target, settings)


@pytest.mark.parametrize(
    ("family", "target", "flags"),
    [
        ("mixtral", ("ref", "float32"), []),
        ("qwen2_moe", CPU, ["--tp-size", 4, "--ep-size", 2]),
        ("deepseek_v3", CPU, ["--tp-size", 2]),
    ],
)
def test_experts_with_a_module_each_also_between_ranks(tmp_path, family, target, flags):
    make = experts.make if family in experts.FAMILIES else latents.make
    model = make(family, tmp_path / "model")
    trio = Trio(model, tmp_path, dict(all=dict(modules=r"^(?!.*(norm|embed_tokens))")))
    with oracle.launch(model, target, *trio.flags(), *flags) as running:
        trio.check(running, "float32", lengths=(30, 21))


@on(ROUNDED)
def test_adapters_on_quantized_experts(tmp_path, target):
    model = experts.make("qwen3_moe", tmp_path / "model", num_experts_per_tok=experts.EXPERTS)
    trio = Trio(model, tmp_path, dict(wide=dict(modules=r"experts\.", lora_alpha=24)))
    check_quantized(model, trio, target, "fp8")


def test_pages_follow_an_adapters_weights_and_not_its_name(tmp_path):
    paths = trio_of("llama").paths
    copy = shutil.copytree(paths["small"], tmp_path / "copy")
    flags = [*tiers.with_files(tmp_path / "store"), "--lora-paths"]

    def hits(running, name):
        return tiers.run(running, tiers.PROBE, lora_path=name)[1]

    with tiers.launch(checkpoints.shared(), CPU, *flags, f"a={paths['small']}") as running:
        assert [hits(running, name) for name in ("a", None)] == [{}, {}]
        running.reply("/load_lora_adapter", lora_name="b", lora_path=str(copy))
        assert hits(running, "b")
    with tiers.launch(checkpoints.shared(), CPU, *flags, f"a={paths['wide']}") as running:
        assert hits(running, "a") == {}
        running.reply("/unload_lora_adapter", lora_name="a")
        running.reply("/load_lora_adapter", lora_name="a", lora_path=str(copy))
        assert hits(running, "a") == {"storage": tiers.STEM}
