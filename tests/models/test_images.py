"""Models that see agree with transformers, however their prompts are cut, batched and cached."""

import functools
import json
import re
import shutil

import drafts
import oracle
import pytest
import torch
import transformers
from support import checkpoints, server, vision
from support.images import data_url, noise

EVERYWHERE = [("cpu", "float32"), *oracle.ROUNDED]
EXACT_AND_GPU = [("cpu", "float32"), ("cuda", "bfloat16")]
WIDE, TALL, TINY, LARGE = noise(310, 170), noise(90, 200), noise(20, 20), noise(700, 500)


class Judge(oracle.Oracle):
    """A prompt is a list of texts and images."""

    def __init__(self, folder, dtype):
        super().__init__(folder, dtype)
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.marker = vision.QWEN_IMAGE if "qwen" in self._exact.config.model_type else "<image>"
        self._pixels = {}

    def _load(self, dtype):
        model, problems = transformers.AutoModelForImageTextToText.from_pretrained(
            self.folder, dtype=dtype, attn_implementation="eager", output_loading_info=True
        )
        assert not any(problems.values()), problems
        return model

    @torch.no_grad()
    def _run(self, model, tokens):
        ids, inputs = torch.tensor([tokens]), dict(self._pixels)
        if "image_grid_thw" in inputs:
            inputs["mm_token_type_ids"] = (ids == vision.IMAGE_TOKEN).int()
        return model(input_ids=ids, use_cache=False, **inputs)

    def _logprobs(self, model, tokens):
        return self._run(model, tokens).logits[0].float().log_softmax(-1)

    def last_state(self, prompt):
        return self._run(self._exact.model, self.process(prompt)).last_hidden_state[0, -1]

    def text(self, prompt):
        return "".join(part if isinstance(part, str) else self.marker for part in prompt)

    def process(self, prompt):
        """Returns the token ids, and keeps the pixels for `_run`."""
        inputs = self.processor(
            text=self.text(prompt), images=images_of(prompt) or None, return_tensors="pt"
        )
        self._pixels = {key: inputs[key] for key in inputs if key.startswith(("pixel", "image"))}
        return inputs["input_ids"][0].tolist()

    def ask(self, running, prompts, scores_all=True, **changes):
        """One greedy batch. Scoring a whole prompt keeps it from the prefix cache."""
        starts = [0 if scores_all else len(self.process(prompt)) - 4 for prompt in prompts]
        body = dict(
            text=[self.text(prompt) for prompt in prompts],
            image_data=[[data_url(image) for image in images_of(prompt)] for prompt in prompts],
            sampling_params=dict(temperature=0, max_new_tokens=oracle.NEW_TOKENS, ignore_eos=True),
            return_logprob=True,
            logprob_start_len=starts,
            top_logprobs_num=oracle.TOP,
        )
        replies = running.generate(**body | changes)
        for prompt, reply, start in zip(prompts, replies, starts, strict=True):
            self._check_reply(self.process(prompt), reply, start)
        return replies


def images_of(prompt):
    return [part for part in prompt if not isinstance(part, str)]


@functools.cache
def judge_of(family, dtype):
    return Judge(vision.shared(family), dtype)


def encoded_pictures(running):
    return sum(map(int, re.findall(r"encoding (\d+) pictures", running.log())))


MIXED = [
    ["look at ", WIDE, " and at ", TALL, " and tell them apart"],
    ["no image at all, between two prompts that have some"],
    [LARGE],
    [TINY, TINY, "twice"],
]


@pytest.mark.parametrize("family", vision.FAMILIES)
@oracle.on(EVERYWHERE)
def test_a_batch_cut_through_its_images_matches(family, target):
    judge = judge_of(family, target[1])
    with oracle.launch(judge.folder, target, "--chunked-prefill-size", 50) as running:
        judge.ask(running, MIXED)
        judge.ask(running, [["text takes over a slot whose positions were shifted"]] * 4)


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_the_reference_back_end_matches(family):
    judge = judge_of(family, "float32")
    with oracle.launch(judge.folder, ("ref", "float32")) as running:
        judge.ask(running, [["see ", TALL, " and say"]])


@oracle.on(EXACT_AND_GPU)
def test_steps_of_one_token_and_a_cache_too_small_for_a_step_match(target):
    judge = judge_of("qwen3_vl", target[1])
    with oracle.launch(judge.folder, target, "--chunked-prefill-size", 1) as running:
        judge.ask(running, [["a", TINY, "b", TALL, "c"]])
    flags = ["--image-cache-tokens", 0, "--context-length", 400, "--chunked-prefill-size", 2048]
    many = [[noise(330, 330, seed), "which one?"] for seed in (0, 1, 2, 0, 3, 4, 5, 1)]
    with oracle.launch(judge.folder, target, *flags) as running:
        judge.ask(running, many)
        judge.ask(running, many[::-1])


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3"])
def test_only_the_same_image_is_a_hit_in_either_cache(family):
    judge = judge_of(family, "float32")
    almost = WIDE.copy()
    almost.paste((0, 0, 0), (0, 0, 4, 4))
    question = " is an image, and this is a question about it"
    flags = ["--log-level", "debug", "--chunked-prefill-size", 16, "--page-size", 1]
    with oracle.launch(judge.folder, ("cpu", "float32"), *flags) as running:

        def ask(*prompt):
            (reply,) = judge.ask(running, [prompt], scores_all=False)
            return reply["meta_info"]["cached_tokens"], encoded_pictures(running)

        tokens = judge.process([WIDE, question])
        _, pictures = ask(WIDE, question)
        assert pictures == (5 if family == "idefics3" else 1)
        assert ask(WIDE, question) == (len(tokens) - 4, pictures)
        assert ask("elsewhere: ", WIDE, question) == (0, pictures)
        cached, later_pictures = ask(almost, question)
        assert cached == tokens.index(vision.IMAGE_TOKEN) and later_pictures > pictures


def test_a_store_keeps_an_image_for_another_server_and_never_confuses_it(tmp_path):
    judge = judge_of("qwen3_vl", "float32")
    flags = ["--enable-hierarchical-cache", "--hicache-storage-backend", "file"]
    flags += ["--hicache-storage-prefetch-policy", "wait_complete"]
    settings = dict(file_storage_path=str(tmp_path), prefetch_threshold=1)
    flags += ["--hicache-storage-backend-extra-config", json.dumps(settings)]

    def stored_tokens(*images):
        with oracle.launch(judge.folder, ("cpu", "float32"), *flags) as running:
            prompts = [[image, " is an image, and this is a question"] for image in images]
            replies = judge.ask(running, prompts, scores_all=False)
        return [reply["meta_info"]["cached_tokens_details"]["storage"] for reply in replies]

    assert stored_tokens(WIDE) == [0]
    same, other = stored_tokens(WIDE, noise(*WIDE.size, seed=1))
    assert same >= 64 and other == 0


def test_a_retracted_request_sees_its_images_again():
    judge = judge_of("qwen2_vl", "float32")
    flags = ["--max-total-tokens", 192, "--page-size", 1, "--schedule-conservativeness", 0.01]
    sampling = dict(temperature=0, max_new_tokens=60, ignore_eos=True)
    with oracle.launch(judge.folder, ("cpu", "float32"), *flags) as running:
        prompts = [[noise(140, 112, seed), "go on"] for seed in range(5)]
        replies = judge.ask(running, prompts, sampling_params=sampling)
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)


@pytest.mark.parametrize("algorithm", ["NGRAM", "STANDALONE", "EAGLE"])
@oracle.on(EXACT_AND_GPU)
def test_speculation_changes_nothing(tmp_path, algorithm, target):
    judge = judge_of("qwen3_vl", target[1])
    flags = ["--speculative-algorithm", algorithm]
    if algorithm == "STANDALONE":
        flags += ["--speculative-draft-model-path", judge.folder]
    if algorithm == "EAGLE":
        sizes = checkpoints.read_config(judge.folder)["text_config"]
        head = drafts.make_eagle(tmp_path, sizes["hidden_size"], vocabulary=sizes["vocab_size"])
        flags += ["--speculative-draft-model-path", head, "--speculative-num-steps", 3]
        flags += ["--speculative-eagle-topk", 2, "--speculative-num-draft-tokens", 6]
    sampling = dict(temperature=0, max_new_tokens=40, ignore_eos=True)
    with oracle.launch(judge.folder, target, *flags) as running:
        replies = judge.ask(running, MIXED, sampling_params=sampling)
    assert any(reply["meta_info"]["spec_verify_ct"] for reply in replies)


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
def test_ids_that_a_client_has_expanded_are_taken_as_they_are(family):
    judge = judge_of(family, "float32")
    with oracle.launch(judge.folder, ("cpu", "float32"), "--skip-tokenizer-init") as running:
        judge.ask(running, MIXED, text=None, input_ids=[judge.process(one) for one in MIXED])


def test_text_alone_needs_neither_tower_nor_processor(tmp_path):
    judge = judge_of("qwen3_vl", "float32")
    folder = shutil.copytree(judge.folder, tmp_path / "model")
    tensors = checkpoints.read_tensors(folder)
    checkpoints.write_tensors(folder, {k: v for k, v in tensors.items() if "visual" not in k})
    assert "visual.patch_embed" in server.refusal(folder, "--device", "cpu")
    with oracle.launch(folder, ("cpu", "float32"), "--disable-images") as running:
        judge.ask(running, [["only words"]])
        assert not running.get("/model_info").json()["has_image_understanding"]
    (folder / "preprocessor_config.json").unlink()
    assert "preprocessor_config.json" in server.refusal(folder, "--enable-multimodal")
    with oracle.launch(folder, ("cpu", "float32")) as running:
        assert running.post("/generate", text="a", image_data=data_url(TINY)).status_code == 400


def test_an_embedding_of_text_and_image_matches():
    judge = judge_of("qwen2_vl", "float32")
    prompts = [[WIDE, "follows its image"], ["holds ", TALL, " within"], [TINY], ["only words"]]
    inputs = [
        dict(text=prompts[0][1], image=data_url(WIDE)),
        dict(text=judge.text(prompts[1]), image=data_url(TALL)),
        dict(image=data_url(TINY)),
        dict(text=prompts[3][0]),
    ]
    with oracle.launch(judge.folder, ("cpu", "float32"), "--is-embedding") as running:
        items = running.reply("/v1/embeddings", input=inputs)["data"]
        items.append(running.reply("/encode", text=inputs[1]["text"], image_data=data_url(TALL)))
    for prompt, item in zip([*prompts, prompts[1]], items, strict=True):
        expected = torch.nn.functional.normalize(judge.last_state(prompt), dim=0)
        torch.testing.assert_close(torch.tensor(item["embedding"]), expected, atol=1e-4, rtol=0)
