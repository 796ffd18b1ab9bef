"""Speculation changes only the speed: every algorithm, with every kind of cache and of request."""

import collections
import math
import re

import drafts
import oracle
import pairs
import pytest
import test_cache_tiers as tiers
import test_hybrid_families as hybrid
import torch
from oracle import on, prompt
from support import checkpoints, server

CPU = ("cpu", "float32")
REF = ("ref", "float32")
GPU = ("cuda", "bfloat16")
AS_ON_A_GPU = ["--enable-cpu-graph", "--enable-cpu-overlap-schedule"]
CHAIN = dict(steps=3)
TREE = dict(steps=4, top_k=3, tokens=10)
# The noise that draft and target share then decides, so even a random draft is often accepted.
HOT = dict(temperature=3.0)
FEW = {"7": 9.0, "8": 9.0, "9": 8.0}  # a bias that makes the output repeat itself
SNAPSHOT_INTERVAL = 2048

CASES = [
    ("ngram", dict(steps=None, tokens=6), 1),
    ("ngram-window", TREE, 16),
    ("standalone", CHAIN, 64),
    ("standalone-windows", TREE, 4),
    ("standalone-recurrent", CHAIN, 16),
    ("standalone-mamba", TREE, 16),
    ("standalone-pooled", CHAIN, 16),
    ("eagle", TREE, 1),
    ("eagle3", dict(steps=None), 16),
    ("eagle3", TREE, 16),
    ("nextn-deepseek", TREE, 16),
    ("nextn-sparse", CHAIN, 1),
    ("nextn-qwen", TREE, 16),
]
every_case = pytest.mark.parametrize(
    ("name", "shape", "page_size"), CASES, ids=[f"{name}-{len(shape)}" for name, shape, _ in CASES]
)

SETTINGS = [
    dict(temperature=0),
    HOT,
    HOT | dict(top_k=200, top_p=0.95),
    HOT | dict(logit_bias=FEW, temperature=1.0),
    HOT | dict(logit_bias=FEW, frequency_penalty=0.3, presence_penalty=0.5, repetition_penalty=1.1),
    HOT | dict(logit_bias=FEW | {"30": 14.0}, stop_token_ids=[30], min_new_tokens=21),
    HOT | dict(regex="([a-z]{2,9} ){3}[0-9]{20}", ignore_eos=False),
]


def ask(running, prompts, settings, new_tokens=36, **extras):
    shared = dict(max_new_tokens=new_tokens, ignore_eos=True)
    return running.generate(
        input_ids=prompts,
        sampling_params=[
            shared | dict(sampling_seed=seed) | one for seed, one in enumerate(settings)
        ],
        **extras,
    )


def ask_everything(running, settings):
    prompts = [prompt(30 + 7 * index) for index in range(len(settings))]
    extras = dict(return_logprob=True, top_logprobs_num=2, token_ids_logprob=[7, 11])
    return prompts, ask(running, prompts, settings, return_hidden_states=True, **extras)


def numbers(reply):
    """All logprobs and hidden states, a row for each token."""
    info = reply["meta_info"]
    lists = (info[f"output_{key}_logprobs"] for key in ("token", "top", "token_ids"))
    return torch.tensor(
        [
            [entry[0] for entry in (own, *top, *watched)] + torch.tensor(state).flatten().tolist()
            for own, top, watched, state in zip(*lists, info["hidden_states"], strict=True)
        ]
    )


def accepted(replies):
    infos = [reply["meta_info"] for reply in replies]
    return sum(info["completion_tokens"] - 1 - info["spec_verify_ct"] for info in infos)


def assert_same(replies, expected):
    for reply, plain in zip(replies, expected, strict=True):
        assert reply["output_ids"] == plain["output_ids"]
        assert reply["meta_info"]["finish_reason"] == plain["meta_info"]["finish_reason"]
        assert (numbers(reply) - numbers(plain)).abs().max() <= oracle.FLOAT32_TOLERANCE


@every_case
def test_replies_equal_those_of_plain_decoding(name, shape, page_size):
    pair = pairs.named(name)
    with oracle.launch(pair.target, CPU) as running:
        _, expected = ask_everything(running, SETTINGS)
        assert "spec_verify_ct" not in expected[0]["meta_info"]
    flags = ["--page-size", page_size, "--chunked-prefill-size", 96, *AS_ON_A_GPU]
    with oracle.launch(pair.target, CPU, *flags, *pair.flags(**shape)) as running:
        for _ in "cold", "from the prefix cache":
            _, replies = ask_everything(running, SETTINGS)
            assert_same(replies, expected)
        if shape["steps"] or "tokens" in shape:
            assert accepted(replies[3:5] if pair.algorithm == "NGRAM" else replies[1:3]) > 5


# The GPU's rounding rules equality out, so it takes every case here.
JUDGED = [(*case, GPU) for case in CASES] + [
    ("standalone-windows", TREE, 4, REF),
    ("nextn-deepseek", TREE, 16, REF),
    ("standalone-recurrent", TREE, 16, REF),
    ("eagle", TREE, 1, ("cpu", "bfloat16")),
    ("nextn-deepseek", TREE, 16, ("cpu", "bfloat16")),
]


@pytest.mark.parametrize(
    ("name", "shape", "page_size", "target"),
    JUDGED,
    ids=[f"{name}-{len(shape)}-{target[0]}" for name, shape, _, target in JUDGED],
)
def test_logprobs_match_transformers_after_accepted_drafts(name, shape, page_size, target):
    pair = pairs.named(name)
    with oracle.launch(pair.target, target, "--page-size", page_size, *pair.flags(**shape)) as run:
        prompts, replies = ask_everything(run, SETTINGS[1:6] if target == GPU else SETTINGS[1:2])
    assert accepted(replies) > 0
    judge = hybrid.Oracle(pair.bare_target or pair.target, target[1])
    for tokens, reply in zip(prompts, replies, strict=True):
        judge.check_sampled(tokens, reply)


@on([CPU, GPU])
def test_adjusted_rows_gain_from_drafts_and_obey_their_rules(target):
    pair = pairs.named("standalone")
    banning = dict(temperature=0, frequency_penalty=2, presence_penalty=2, repetition_penalty=2)
    settings = [HOT | dict(regex="[a-z ]{90}", ignore_eos=False), banning]
    with oracle.launch(pair.target, target, *pair.flags(**TREE)) as running:
        matched, varied = ask(running, [prompt(20), prompt(21)], settings, new_tokens=100)
    assert re.fullmatch("[a-z ]{90}", matched["text"])
    assert len(set(varied["output_ids"])) == 100
    assert accepted([matched]) > 0 < accepted([varied])


@pytest.mark.parametrize("name", ["eagle3", "nextn-qwen"])
def test_retracted_requests_and_a_full_context_end_as_without_drafts(name):
    pair = pairs.named(name)
    limits = ["--context-length", 90, "--max-total-tokens", 256, "--schedule-conservativeness", 0]
    with oracle.launch(pair.target, CPU, *limits) as running:
        _, expected = ask_everything(running, SETTINGS)
    with oracle.launch(pair.target, CPU, *limits, *AS_ON_A_GPU, *pair.flags()) as running:
        _, replies = ask_everything(running, SETTINGS)
    assert_same(replies, expected)
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)


@on([CPU, GPU])
def test_the_draft_may_have_another_cache_type(target):
    pair = pairs.named("standalone")
    flags = [*pair.flags(), "--speculative-draft-kv-cache-dtype", "fp8_e4m3"]
    with oracle.launch(pair.target, target, *flags) as running:
        [tokens], [reply] = ask_everything(running, [HOT])
    assert reply["meta_info"]["spec_accept_length"] > 2
    oracle.Oracle(pair.target, target[1]).check_sampled(tokens, reply)


@on([CPU, GPU])
@pytest.mark.parametrize("name", ["ngram", "eagle3"])
def test_drafts_are_the_same_after_a_hit_from_any_tier(tmp_path, name, target):
    pair = pairs.named(name)
    flags = [*tiers.with_files(tmp_path), *pair.flags()]
    flags += ["--speculative-draft-kv-cache-dtype", "fp8_e4m3"]
    # Its letters are those that the bias favors, so that a look-up has something to find.
    stem = [7 + token % 3 for token in prompt(tiers.STEM + 5)]
    settings = dict(logit_bias=FEW, temperature=0.5) if name == "ngram" else HOT

    def probe(running, tier):
        """The output, and how many drafts were accepted up to several lengths."""
        replies = [ask(running, [stem], [settings], new_tokens)[0] for new_tokens in (10, 7, 4)]
        assert replies[0]["meta_info"]["cached_tokens_details"][tier] == tiers.STEM
        return [(reply["output_ids"], accepted([reply])) for reply in replies]

    with tiers.launch(pair.target, target, *flags) as running:
        tiers.await_pinning(running)
        ask(running, [stem], [settings], new_tokens=1)
        expected = probe(running, "device")
        assert expected[0][1] > 0
        tiers.evict(running)
        assert probe(running, "host") == expected
    with tiers.launch(pair.target, target, *flags) as running:
        tiers.await_pinning(running)
        assert probe(running, "storage") == expected


@on([CPU, GPU])
def test_a_hybrids_next_turn_resumes_from_a_snapshot_within_the_output(target):
    pair = pairs.named("nextn-qwen")
    longer = ["--json-model-override-args", '{"max_position_embeddings": 4096}']
    stem = prompt(SNAPSHOT_INTERVAL - 12)
    with oracle.launch(
        pair.target, target, "--chunked-prefill-size", 512, *longer, *pair.flags(**TREE)
    ) as running:
        replies = ask(running, [stem] * 3, [dict(temperature=30.0)] * 3, new_tokens=20)
        turns = [stem + reply["output_ids"] for reply in replies]
        replies += ask(
            running, turns, [HOT] * 3, new_tokens=4, return_logprob=True, top_logprobs_num=2
        )
    assert accepted(replies[:3]) > 20
    judge = hybrid.Oracle(pair.bare_target, target[1])
    for turn, reply in zip(turns, replies[3:], strict=True):
        assert reply["meta_info"]["cached_tokens"] == SNAPSHOT_INTERVAL
        judge.check_sampled(turn, reply)


def rejected(reply):
    drafted = accepted([reply]) / reply["meta_info"]["spec_accept_rate"]
    return round(drafted) - accepted([reply])


@pytest.mark.parametrize(("target", "ranks"), [(CPU, 1), (CPU, 2), (GPU, 1)], ids=str)
def test_a_draft_that_has_slept_reads_all_that_it_missed(target, ranks):
    """The target drafts for itself, so a draft is rejected only if its cache is wrong."""
    folder = pairs.named("standalone").target
    flags = ["--chunked-prefill-size", 16, "--tp-size", ranks, "--page-size", 4]
    flags += pairs.Pair(folder, "STANDALONE", folder).flags(steps=1)
    greedy = dict(temperature=0, max_new_tokens=60)
    # Beyond 8 rows no round fits a step. The last prompts arrive while the draft sleeps.
    prompts = [prompt(2, seed) for seed in range(9)]
    prompts += [prompt(8) + prompt(9, seed) for seed in range(3)]
    settings = [greedy] * 10 + [greedy | dict(max_new_tokens=120)] * 2
    with oracle.launch(folder, target, *flags) as running:
        *_, hidden, first, second = ask(running, prompts, settings)
        [again] = ask(running, [prompts[9] + hidden["output_ids"]], [greedy])
    assert again["meta_info"]["cached_tokens"] > 60
    for reply in first, second, again:
        assert 10 < accepted([reply]) < (31 if reply is again else 50)
        assert rejected(reply) <= (1 if target == CPU else 4)  # the last has no room


def test_the_branches_of_a_look_up_find_what_its_best_match_misses():
    pair = pairs.named("ngram")
    counts = []
    for breadth in 1, 10:
        flags = [*pair.flags(steps=None, tokens=8), "--speculative-ngram-max-bfs-breadth", breadth]
        with oracle.launch(pair.target, CPU, *flags) as running:
            counts.append(accepted(ask(running, [prompt(9)], [SETTINGS[3]], new_tokens=150)))
    assert counts[1] > 1.2 * counts[0] > 0


def test_acceptance_is_reported():
    pair = pairs.named("standalone")
    with oracle.launch(pair.target, CPU, "--enable-metrics", *pair.flags()) as running:
        [reply] = ask(running, [prompt(9)], [HOT])
        metrics = dict(
            re.findall(r"^sglang:(spec_\w+)\S* (\S+)", running.get("/metrics").text, re.M)
        )
        [state] = running.get("/server_info").json()["internal_states"]
    info = reply["meta_info"]
    steps = info["spec_verify_ct"]
    assert info["spec_accept_length"] == pytest.approx(36 / steps)
    assert info["spec_accept_rate"] == pytest.approx((35 - steps) / (3 * steps))
    assert float(metrics["spec_accept_rate"]) == pytest.approx(info["spec_accept_rate"])
    assert float(metrics["spec_accept_length"]) == pytest.approx(35 / steps)
    assert state["avg_spec_accept_length"] == pytest.approx(35 / steps)


SAMPLES = 1500
CHOICES = 3
LENGTH = 3  # the last two tokens come from a round


def next_token_odds(model, stem):
    """For every output shorter than LENGTH, the model's CHOICES likeliest tokens and their odds."""
    odds, outputs = {}, [()]
    for _ in range(LENGTH):
        for output in outputs:
            top = model.logits_after(stem, list(output)).topk(CHOICES)
            odds[output] = dict(
                zip(top.indices.tolist(), top.values.softmax(0).tolist(), strict=True)
            )
        outputs = [(*output, token) for output in outputs for token in odds[output]]
    return odds, outputs


def p_value(samples, odds, outputs):
    """Pearson's test against the target's own distribution over whole outputs."""
    counts = collections.Counter(map(tuple, samples))
    assert set(counts) <= set(outputs)
    statistic = 0.0
    for output in outputs:
        expected = SAMPLES * math.prod(odds[output[:at]][output[at]] for at in range(LENGTH))
        statistic += (counts[output] - expected) ** 2 / expected
    return torch.special.gammaincc(*torch.tensor([len(outputs) - 1, statistic]) / 2).item()


def sample_with_a_classic_mistake(odds, draft, stem):
    """Rejection sampling that redraws from the target, where it should from the residual."""
    random = torch.Generator().manual_seed(0)
    guesses = {output: draft.logits_after(stem, list(output)) for output in odds}

    def draw(output):
        tokens, wanted = list(odds[output]), torch.tensor(list(odds[output].values()))
        guessed = guesses[output][tokens].softmax(0)
        pick = torch.multinomial(guessed, 1, generator=random)
        if not output or torch.rand(1, generator=random) > wanted[pick] / guessed[pick]:
            pick = torch.multinomial(wanted, 1, generator=random)
        return (*output, tokens[pick])

    return [draw(draw(draw(()))) for _ in range(SAMPLES)]


@on([CPU, GPU])
@pytest.mark.parametrize(
    "shape", [dict(steps=2), dict(steps=2, top_k=2, tokens=4)], ids=["chain", "tree"]
)
def test_sampled_output_has_the_targets_distribution(tmp_path, shape, target):
    folder = pairs.named("standalone").target
    pair = pairs.Pair(folder, "STANDALONE", drafts.perturb(folder, tmp_path / "draft", 0.1))
    stem = prompt(4, "odds")
    odds, outputs = next_token_odds(drafts.Standalone(folder), stem)
    with oracle.launch(folder, target, "--max-running-requests", 25, *pair.flags(**shape)) as run:
        replies = []
        for seeds in (range(first, first + 25) for first in range(0, SAMPLES, 25)):
            settings = [dict(top_k=CHOICES, sampling_seed=seed) for seed in seeds]
            replies += ask(run, [stem] * len(seeds), settings, new_tokens=LENGTH)
    assert 0.1 * SAMPLES < accepted(replies) < 0.9 * SAMPLES
    assert p_value([reply["output_ids"] for reply in replies], odds, outputs) > 1e-3
    biased = sample_with_a_classic_mistake(odds, drafts.Standalone(pair.draft), stem)
    assert p_value(biased, odds, outputs) < 1e-6


def test_a_draft_that_does_not_fit_is_refused_with_the_reason(tmp_path):
    llama, eagle3 = pairs.named("standalone"), pairs.named("eagle3")
    wordy = checkpoints.make("llama", tmp_path / "wordy", vocab_size=400)
    for reason, pair, shape in [
        ("vocab_size is 400", pairs.Pair(llama.target, "STANDALONE", wordy), {}),
        (
            "hidden_size is 64",
            pairs.Pair(llama.target, "EAGLE", drafts.make_eagle(tmp_path, 64)),
            {},
        ),
        ("head for EAGLE3", pairs.Pair(eagle3.target, "EAGLE", eagle3.draft), {}),
        ("the target has 2 layers", pairs.Pair(llama.target, "EAGLE3", eagle3.draft), {}),
        ("fc.weight is missing", pairs.Pair(llama.target, "EAGLE", llama.draft), {}),
        ("no layer for multi-token prediction", pairs.Pair(llama.target, "NEXTN"), {}),
        ("needs --speculative-draft-model-path", pairs.Pair(llama.target, "STANDALONE"), {}),
        ("asks for 9", llama, dict(steps=2, top_k=2, tokens=9)),
    ]:
        assert reason in server.refusal(pair.target, *pair.flags(**shape))
