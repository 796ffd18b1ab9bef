"""Embeddings, classes and scores agree with transformers."""

import base64
import concurrent.futures
import json
import random
import string

import huggingface_hub
import numpy as np
import oracle
import pytest
import tokenizers
import torch
import transformers
from support import checkpoints, server

TARGETS = [*oracle.EXACT, *oracle.ROUNDED]
FLOAT32 = ("cpu", "float32")
CONTEXT = 300
TEXTS = ["Oak", "the rings of a tree record its years " * 3, "Crème brûlée!", "a <pad> b [SEP] c"]
SPECIALS = ["[CLS]", "<pad>", "[SEP]", "[UNK]"]
POOLINGS = dict(
    cls=lambda states: states[0],
    max=lambda states: states.max(0).values,
    mean=lambda states: states.mean(0),
    mean_sqrt_len_tokens=lambda states: states.sum(0) / len(states) ** 0.5,
    weightedmean=lambda states: torch.arange(1.0, len(states) + 1).log().softmax(0) @ states,
    lasttoken=lambda states: states[-1],
)


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def write_word_pieces(folder, is_bert):
    letters = string.ascii_lowercase
    pieces = [*SPECIALS, *letters, *(f"##{letter}" for letter in letters), "the", "tree", "##ing"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    processors = tokenizers.processors
    frame = processors.BertProcessing if is_bert else processors.RobertaProcessing
    tokenizer.post_processor = frame(("[SEP]", 2), ("[CLS]", 0))
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"))


def make(folder, family, kind=transformers.AutoModel, **changes):
    """Saves a model whose every tensor matters and is exact in bfloat16, and returns it."""
    if family in ("bert", "xlm-roberta"):
        sizes = dict(hidden_size=128, intermediate_size=200, num_attention_heads=4)
        sizes |= dict(vocab_size=64, num_hidden_layers=2, max_position_embeddings=CONTEXT)
        config = transformers.AutoConfig.for_model(family, **sizes | changes)
        write_word_pieces(folder, family == "bert")
    else:
        config = transformers.AutoConfig.from_pretrained(
            checkpoints.make(family, folder, **changes)
        )
    model = kind.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        is_gain = "norm.weight" in name.lower()
        scaled = noise * weight.shape[-1] ** -0.5 if weight.ndim > 1 else noise / 5 + is_gain
        weight.copy_(scaled.bfloat16())
    model.save_pretrained(folder)
    return model


def write_modules(folder, pooling, *later):
    kinds = ["Transformer", "Pooling", *later]
    modules = [
        dict(path=f"{index}_{kind}" if index else "", type=f"sentence_transformers.models.{kind}")
        for index, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling/config.json", pooling)


def tokenizer_of(folder):
    return tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")


def ragged_ids():
    """More tokens than one step takes, and ids that pad."""
    rng = random.Random(0)
    return [rng.choices(range(60), k=count) for count in (17, 1, CONTEXT - 2, 64, 2, 1, 130, 65)]


def states_of(model, ids):
    return model(torch.tensor([ids])).last_hidden_state[0]


def embed(running, given, **fields):
    reply = running.reply("/v1/embeddings", input=given, **fields)
    assert [item["index"] for item in reply["data"]] == list(range(len(reply["data"])))
    return torch.tensor([item["embedding"] for item in reply["data"]])


def assert_close(got, expected, target=FLOAT32):
    """Each row, relative to the typical length of one."""
    got, expected = torch.as_tensor(got), torch.stack(list(expected))
    assert got.shape == expected.shape
    errors = (got - expected).norm(dim=1) / expected.norm(dim=1).mean()
    assert errors.max() < (1e-4 if target[1] == "float32" else 0.03), errors


def unit(vector):
    return vector / vector.norm()


@oracle.on(TARGETS)
@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "mistral"])
def test_every_pooling_matches_on_a_ragged_batch(tmp_path, family, target):
    model = make(tmp_path, family)
    write_modules(tmp_path, dict(pooling_mode=list(POOLINGS)))
    batch = ragged_ids()
    with oracle.launch(tmp_path, target, "--chunked-prefill-size", 100) as running:
        parts = embed(running, batch).chunk(len(POOLINGS), dim=1)
    states = [states_of(model, ids) for ids in batch]
    for part, pool in zip(parts, POOLINGS.values(), strict=True):
        assert_close(part, map(pool, states), target)


@oracle.on([FLOAT32, *oracle.ROUNDED])
@pytest.mark.parametrize("kind", [transformers.AutoModel, transformers.AutoModelForCausalLM])
def test_a_decoder_embeds_its_last_token_in_chunks_and_from_the_cache(tmp_path, kind, target):
    model = make(tmp_path, "qwen3", kind).base_model
    batch = ragged_ids()
    with oracle.launch(
        tmp_path, target, "--is-embedding", "--chunked-prefill-size", 100
    ) as running:
        for _ in range(2):
            expected = (unit(states_of(model, ids)[-1]) for ids in batch)
            assert_close(embed(running, batch), expected, target)
        assert running.reply("/encode", input_ids=batch[2])["meta_info"]["cached_tokens"] > 0


def test_dense_modules_and_the_norm_follow_the_pooling(tmp_path):
    model = make(tmp_path, "bert", hidden_act="gelu_new")
    flags = dict(pooling_mode_mean_tokens=True, pooling_mode_cls_token=True)
    write_modules(tmp_path, flags, "Dense", "Normalize")
    dense = torch.nn.Linear(256, 24).requires_grad_(False)
    write_json(tmp_path / "2_Dense/config.json", dict(in_features=256, out_features=24))
    tensors = {f"linear.{name}": value for name, value in dense.state_dict().items()}
    checkpoints.write_tensors(tmp_path / "2_Dense", tensors)
    states = [states_of(model, tokenizer_of(tmp_path).encode(text).ids) for text in TEXTS]
    outputs = [dense(torch.cat([each[0], each.mean(0)])).tanh() for each in states]
    with oracle.launch(tmp_path, FLOAT32) as running:
        assert_close(embed(running, TEXTS), map(unit, outputs))
        assert_close(embed(running, TEXTS, dimensions=7), (unit(each[:7]) for each in outputs))


@oracle.on([FLOAT32, *oracle.ROUNDED])
@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "llama"])
def test_a_classifier_gives_its_logits_and_labels(tmp_path, family, target):
    labels = ["low", "middle", "high"]
    kind = transformers.AutoModelForSequenceClassification
    model = make(tmp_path, family, kind, id2label=dict(enumerate(labels)))
    batch = [tokenizer_of(tmp_path).encode(text).ids for text in TEXTS]
    logits = [model(torch.tensor([ids])).logits[0] for ids in batch]
    with oracle.launch(tmp_path, target) as running:
        got = [item["embedding"] for item in running.reply("/classify", text=TEXTS)]
        classes = running.reply("/v1/classify", input=TEXTS)["data"]
        scores = running.reply("/v1/score", query="", items=TEXTS)["scores"]
        assert running.post("/v1/rerank", query="a", documents=TEXTS).status_code == 400
    assert_close(got, logits, target)
    assert_close(scores, logits, target)
    shares = (each.softmax(0) for each in logits)
    assert_close([item["probs"] for item in classes], shares, target)
    assert [item["label"] for item in classes] == [labels[np.argmax(c["probs"])] for c in classes]


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_a_reranker_reads_pairs_cut_as_hugging_face_cuts_them(tmp_path, family):
    kind = transformers.AutoModelForSequenceClassification
    activation = dict(activation_fn="torch.nn.modules.activation.Sigmoid")
    model = make(tmp_path, family, kind, num_labels=1, sentence_transformers=activation)
    tokenizer = tokenizer_of(tmp_path)
    tokenizer.enable_truncation(40)
    flags = "--allow-auto-truncate", "--context-length", 40
    with oracle.launch(tmp_path, FLOAT32, *flags) as running:
        for query in ["which tree", TEXTS[1], TEXTS[1] + " and more", TEXTS[1][:70]]:
            ranked = running.reply("/v1/rerank", query=query, documents=TEXTS)
            for item in ranked:
                pair = tokenizer.encode(query, item["document"])
                types = torch.tensor([pair.type_ids])
                logit = model(torch.tensor([pair.ids]), token_type_ids=types).logits
                assert item["score"] == pytest.approx(logit.sigmoid().item(), abs=1e-5)
                assert item["document"] == TEXTS[item["index"]]
            assert ranked == sorted(ranked, key=lambda item: -item["score"])
        fields = dict(query=query, documents=TEXTS, top_n=1, return_documents=False)
        (best,) = running.reply("/v1/rerank", **fields)
        assert best["index"] == ranked[0]["index"] and "document" not in best


def test_a_language_model_scores_labels_and_reranks_by_yes_or_no(tmp_path):
    model = make(tmp_path, "qwen3", transformers.AutoModelForCausalLM, vocab_size=400)
    tokenizer = tokenizer_of(tmp_path)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    template = '{{ instruct | default("Say") }} "yes" or "no": {{ messages[0].content }}, '
    (tmp_path / "chat_template.jinja").write_text(template + "{{ messages[1].content }}")
    labels = [tokenizer.token_to_id(word) for word in ("yes", "no")]

    def logprobs(text):
        return (
            model(torch.tensor([tokenizer.encode(text).ids])).logits[0, -1].log_softmax(0)[labels]
        )

    with oracle.launch(tmp_path, FLOAT32) as running:
        fields = dict(query="a te", items=TEXTS, label_token_ids=labels)
        scores = running.reply("/v1/score", **fields)["scores"]
        assert_close(scores, (logprobs("a te" + text).exp() for text in TEXTS))
        fields |= dict(item_first=True, apply_softmax=True, temperature=2)
        scores = running.reply("/v1/score", **fields)["scores"]
        assert_close(scores, ((logprobs(text + "a te") / 2).softmax(0) for text in TEXTS))
        by_ids = running.reply("/v1/score", query=[5, 6], items=[[7]], label_token_ids=[9])
        whole = model(torch.tensor([[5, 6, 7]])).logits[0, -1].softmax(0)
        assert_close(by_ids["scores"], [whole[9:10]])
        for item in running.reply("/v1/rerank", query="Q", documents=TEXTS, instruct="Tell"):
            share = logprobs(f'Tell "yes" or "no": Q, {item["document"]}').softmax(0)[0]
            assert item["score"] == pytest.approx(share.item(), abs=1e-4)
        assert "--is-embedding" in running.post("/v1/embeddings", input="a").json()["message"]
        assert (
            running.post("/v1/score", query="a", items=["b"]).json()["param"] == "label_token_ids"
        )


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    model = make(folder, "bert")
    with oracle.launch(folder, FLOAT32) as running:
        yield running, model, tokenizer_of(folder)


def test_all_forms_of_an_input_give_the_same_vector(plain):
    running, model, tokenizer = plain
    batch = [tokenizer.encode(text).ids for text in TEXTS]
    expected = [unit(states_of(model, ids)[0]) for ids in batch]
    for given in [TEXTS, batch, [{"text": text} for text in TEXTS]]:
        assert_close(embed(running, given), expected)
    for given in [TEXTS[0], batch[0]]:
        assert_close(embed(running, given), expected[:1])
    assert_close([running.reply("/encode", text=TEXTS[0])["embedding"]], expected[:1])
    reply = running.reply("/v1/embeddings", input=TEXTS, encoding_format="base64")
    decoded = [np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in reply["data"]]
    assert (np.stack(decoded) == embed(running, TEXTS).numpy()).all()
    assert reply["usage"]["total_tokens"] == sum(map(len, batch))
    assert running.get("/health_generate").status_code == 200
    assert running.get("/model_info").json()["is_generation"] is False


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/embeddings", {}, "input"),
        ("/v1/embeddings", {"input": []}, "empty"),
        ("/v1/embeddings", {"input": [[5], []]}, "empty"),
        ("/v1/embeddings", {"input": ["a", 5]}, "input"),
        ("/v1/embeddings", {"input": [64]}, "input"),
        ("/v1/embeddings", {"input": "a " * CONTEXT}, str(CONTEXT)),
        ("/v1/embeddings", {"input": "a", "dimensions": 129}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("/v1/embeddings", {"input": [{"text": "a", "image": "data:,"}]}, "image"),
        ("/encode", {"text": "a", "input_ids": [5]}, "input_ids"),
        ("/v1/classify", {"input": "a"}, "no classes"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "no reranker"),
        ("/v1/score", {"query": "a", "items": ["b"], "label_token_ids": [1]}, "embeds"),
        ("/v1/completions", {"prompt": "a"}, "generates no text"),
    ],
)
def test_a_bad_request_is_a_400_that_says_why(plain, path, body, words):
    response = plain[0].post(path, **body)
    assert response.status_code == 400 and words in response.json()["message"]


def test_an_encoder_pauses_and_continues(plain):
    running = plain[0]
    for mode in ["abort", "retract", "in_place"]:
        running.reply("/pause_generation", mode=mode)
        assert running.post("/flush_cache").status_code == 200
        running.reply("/continue_generation")
        assert len(embed(running, TEXTS)) == len(TEXTS)


def test_an_aborted_request_is_a_503(plain):
    running = plain[0]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        reply = pool.submit(running.post, "/v1/embeddings", input=[[5] * 256] * 2048, rid="long")
        server.eventually(lambda: running.load()["num_waiting_reqs"] > 0)
        assert running.post("/abort_request", rid="long").status_code == 200
        assert reply.result().status_code == 503
        assert "aborted" in reply.result().json()["message"]
    assert len(embed(running, TEXTS)) == len(TEXTS)


def test_what_cannot_be_followed_is_refused_at_start_up(tmp_path):
    make(tmp_path, "bert")
    for key, value in dict(
        position_embedding_type="relative_key",
        hidden_act="mish",
        architectures=["BertForTokenClassification"],
    ).items():
        printed = server.refusal(tmp_path, "--json-model-override-args", json.dumps({key: value}))
        assert "".join(value) in printed
    write_modules(tmp_path, {}, "LayerNorm")
    assert "LayerNorm" in server.refusal(tmp_path)


def test_a_published_embedder_is_fetched_with_its_modules():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        files = ["config.json", "tokenizer.json", "model.safetensors"]
        folder = huggingface_hub.snapshot_download(name, allow_patterns=files)
    except huggingface_hub.errors.LocalEntryNotFoundError:
        pytest.skip(f"{name} is not cached and cannot be downloaded")
    model = transformers.AutoModel.from_pretrained(folder).requires_grad_(False)
    tokenizer = tokenizer_of(folder)
    tokenizer.no_padding()
    expected = [unit(states_of(model, tokenizer.encode(text).ids).mean(0)) for text in TEXTS]
    for target in [FLOAT32, ("cpu", "bfloat16")]:
        with oracle.launch(name, target) as running:
            assert_close(embed(running, TEXTS), expected, target)
