"""sapwood.Engine answers as the server does, and its process never outlives it."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy
import pytest
import sapwood
import tokenizers
import torch
import transformers
from sapwood import _payload
from support import adapters, checkpoints, images, server, vision
from support.server import eventually

FLAGS = dict(device="cpu", dtype="float32", max_total_tokens=2**17, threads=1)
GREEDY = dict(temperature=0, max_new_tokens=6, ignore_eos=True)
ENDLESS = dict(max_new_tokens=100_000, ignore_eos=True)
PACKAGE_PATH = dict(PYTHONPATH=str(Path(sapwood.__file__).parents[1]))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a model, é 🌳: #1")
    return checkpoints.make("llama", folder, max_position_embeddings=2**17)


@pytest.fixture(scope="module")
def judge(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


@pytest.fixture(scope="module")
def engine(model):
    with sapwood.Engine(model_path=model, **FLAGS, enable_lora=True, log_requests=False) as engine:
        yield engine


def is_busy(engine):
    return not engine.flush_cache().success


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_generation_agrees_with_transformers(engine, judge):
    ids = numpy.arange(10, 20)
    reply = engine.generate(input_ids=ids, sampling_params=GREEDY, return_logprob=True)
    with torch.no_grad():
        logits = judge(torch.tensor([[*ids, *reply["output_ids"]]])).logits[0, 9:-1]
    assert reply["output_ids"] == logits.argmax(-1).tolist()
    logprobs = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
    assert logprobs == pytest.approx(logits.log_softmax(-1).amax(-1).tolist(), abs=1e-3)
    scores = engine.score(ids[:5], [ids[5:]], reply["output_ids"][:1])
    assert scores == ([[pytest.approx(numpy.exp(logprobs[0]), rel=1e-3)]], 10)


def test_every_way_of_asking_gives_the_same_text(engine):
    prompts = ["An oak", "A birch é"]
    expected = [engine.generate(prompt, GREEDY)["text"] for prompt in prompts]
    assert [reply["text"] for reply in engine.generate(prompts, [GREEDY, GREEDY])] == expected
    assert list(engine.generate(prompts[0], GREEDY, stream=True))[-1]["text"] == expected[0]

    async def ask():
        replies = await asyncio.gather(*(engine.async_generate(each, GREEDY) for each in prompts))
        stream = await engine.async_generate(prompts, GREEDY, stream=True)
        streamed = {event["index"]: event["text"] async for event in stream}
        blocking = engine.generate(prompts[0], GREEDY)  # as in a notebook
        return [reply["text"] for reply in replies], streamed, blocking["text"]

    assert asyncio.run(ask()) == (expected, dict(enumerate(expected)), expected[0])


def test_an_event_may_be_longer_than_any_buffer(engine):
    ask = dict(input_ids=[7] * 300, return_logprob=True, logprob_start_len=0, top_logprobs_num=64)
    *_, last = engine.generate(sampling_params=GREEDY, stream=True, **ask)
    assert [len(top) for top in last["meta_info"]["input_top_logprobs"][1:]] == [64] * 299


def test_a_batch_may_exceed_the_limits_of_one_request(engine):
    count = 4200
    ids = [[5 + index % 300] for index in range(count)]
    names = [str(index) for index in range(count)]
    replies = engine.generate(input_ids=ids, sampling_params=dict(max_new_tokens=0), rid=names)
    assert [reply["meta_info"]["id"] for reply in replies] == names


def test_batches_are_cut_by_choices_and_by_bytes():
    def sizes(**body):
        parts = list(_payload.split_batch(body))
        assert all(part.get("token_ids_logprob") == body.get("token_ids_logprob") for part in parts)
        return [len(part["text"]) for part in parts]

    assert sizes(text=["a"] * 5, sampling_params=dict(n=2048)) == [2, 2, 1]
    assert sizes(text=["a"] * 3, sampling_params=[dict(n=4096), {}, {}]) == [1, 2]
    assert sizes(text=["a" * 2**14] * 3, sampling_params=dict(n=1000)) == [2, 1]
    assert sizes(text=["a"] * 2, sampling_params=dict(n=4000), token_ids_logprob=[7, 8]) == [1, 1]


def test_a_bad_call_says_why_and_harms_nothing(engine):
    with pytest.raises(ValueError, match="top_p"):
        engine.generate("a", dict(top_p=7))
    with pytest.raises(sapwood.RequestError, match="top_p"):
        next(engine.generate("a", dict(top_p=7), stream=True))
    with pytest.raises(sapwood.RequestError, match="sampling_params"):
        engine.generate(["a", "b"], [GREEDY])
    with pytest.raises(TypeError, match="return_logprobs"):
        engine.generate("a", return_logprobs=True)
    assert engine.generate("a", GREEDY, video_data=None)["output_ids"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (dict(page_sise=4), "^unknown flag --page-sise; did you mean --page-size"),
        (dict(disable_radix_cach3=False), "unknown flag"),
        (dict(model_path="/no/such/model"), "/no/such/model"),
        (dict(log_level="loud"), "log_level"),
    ],
)
def test_a_failed_start_says_why(model, flags, words):
    with pytest.raises(sapwood.EngineError, match=words):
        sapwood.Engine(**dict(model_path=model) | flags)


def test_others_cannot_use_the_server(engine):
    (pid,) = engine.get_all_child_pids()
    assert "key" not in Path(f"/proc/{pid}/cmdline").read_text()
    info = engine.get_server_info()
    url = f"http://{info['host']}:{engine._client._address[1]}/model_info"
    assert info["host"] == "127.0.0.1" and httpx.get(url, trust_env=False).status_code == 401


def test_a_dropped_stream_and_a_cancelled_task_abort_their_requests(engine):
    stream = engine.generate("a", ENDLESS, stream=True)
    next(stream)
    assert is_busy(engine)
    del stream
    eventually(lambda: not is_busy(engine))

    async def cancel():
        task = asyncio.create_task(engine.async_generate("a", ENDLESS))
        await asyncio.to_thread(eventually, lambda: is_busy(engine))
        task.cancel()
        await asyncio.to_thread(eventually, lambda: not is_busy(engine))

    asyncio.run(cancel())


def test_adapters_weights_and_profiles(engine, model, tmp_path):
    def answer(**options):
        return engine.generate("An oak", GREEDY, **options)["output_ids"]

    plain = answer()
    adapter = adapters.make(model, tmp_path / "adapter")
    assert engine.load_lora_adapter("a", adapter) == (True, "", dict(a=str(adapter)))
    assert answer(lora_path="a") != plain
    assert engine.unload_lora_adapter("a").success and not engine.unload_lora_adapter("a").success
    assert not engine.update_weights_from_disk(tmp_path).success
    assert engine.update_weights_from_disk(model, weight_version="2").success
    assert engine.get_model_info()["weight_version"] == "2"
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    engine.pause_generation()
    engine.continue_generation()
    engine.start_profile(output_dir=tmp_path)
    assert answer() == plain
    assert '"decode step"' in Path(engine.stop_profile()).read_text()


def test_embeddings_agree_with_transformers(model, judge):
    ids = transformers.AutoTokenizer.from_pretrained(model)("An oak").input_ids
    with torch.no_grad():
        state = judge.model(torch.tensor([ids])).last_hidden_state[0, -1]
    expected = pytest.approx((state / state.norm()).tolist(), abs=1e-4)
    with sapwood.Engine(model, **FLAGS, is_embedding=True) as engine:
        assert engine.encode("An oak")["embedding"] == expected
        assert asyncio.run(engine.async_encode(["A birch", "An oak"]))[1]["embedding"] == expected


def test_pairs_are_ranked_in_their_order(tmp_path):
    model = checkpoints.make("llama", tmp_path, vocab_size=400)
    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save(str(model / "tokenizer.json"))
    template = tmp_path / "template.jinja"
    template.write_text('{% for m in messages %}{{ m.content }} {% endfor %}"yes" or "no"?')
    pairs = [("oak", "a tree"), ("car", "no tree")]
    with sapwood.Engine(model, **FLAGS, chat_template=template) as engine:
        scores = [reply["embedding"] for reply in engine.rerank(pairs)]
        alone = [engine.rerank([pair])[0]["embedding"] for pair in pairs]
    assert scores == pytest.approx(alone, rel=1e-3) and scores[0] != scores[1]


def test_an_image_may_be_a_file_bytes_or_pillows(tmp_path):
    image, file = images.noise(60, 60), tmp_path / "image.png"
    image.save(file)
    forms = [images.data_url(image), image, file, str(file), file.read_bytes()]
    with sapwood.Engine(vision.shared("qwen2_vl"), device="cpu", dtype="float32") as engine:
        replies = engine.generate([vision.QWEN_IMAGE] * 5, GREEDY, image_data=forms)
    assert len({tuple(reply["output_ids"]) for reply in replies}) == 1


@pytest.mark.parametrize("end", ["shutdown", "kill"])
def test_calls_fail_once_the_server_has_ended(model, end):
    engine = sapwood.Engine(model, **FLAGS)
    (pid,) = engine.get_all_child_pids()
    words = dict(shutdown="shut down", kill="killed by signal 9")[end]
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(engine.generate, "a", ENDLESS)
        eventually(lambda: is_busy(engine))
        unread = engine.generate("a", ENDLESS, stream=True)
        next(unread)
        engine.shutdown() if end == "shutdown" else os.kill(pid, signal.SIGKILL)
        for call in waiting.result, lambda: list(unread), engine.get_model_info:
            with pytest.raises(sapwood.EngineError, match=words):
                call()
    engine.shutdown()
    assert not is_alive(pid)


def test_a_stream_that_fails_midway_raises_the_cause(model):
    port = server.free_port()
    mesh = dict(tp_size=2, nnodes=2, dist_init_addr=f"127.0.0.1:{port}")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (FLAGS | mesh).items()]
    with (
        server.spawn(model, [*flags, "--node-rank", 1, "--api-key", "oak"]) as other,
        sapwood.Engine(model, **FLAGS, **mesh, api_key="oak") as engine,
    ):
        events = engine.generate("a", ENDLESS, stream=True)
        next(events)
        other.process.kill()
        with pytest.raises(sapwood.RequestError, match="node 1 has died"):
            list(events)


def test_the_server_outlives_the_thread_that_made_it_but_not_the_engine(model):
    made = []
    thread = threading.Thread(target=lambda: made.append(sapwood.Engine(model, **FLAGS)))
    thread.start()
    thread.join()
    (pid,) = made[0].get_all_child_pids()
    assert made[0].generate("a", GREEDY)["output_ids"]
    made.clear()
    gc.collect()
    eventually(lambda: not is_alive(pid))


SCRIPT = f"""
import gc, os, signal, sys, time, sapwood
gc.disable()  # nothing may depend on it
signal.alarm({server.PATIENCE_SECONDS})
signal.signal(signal.SIGINT, signal.default_int_handler)
engine = sapwood.Engine(sys.argv[1], **{FLAGS})
if os.fork() == 0:
    try:
        engine.generate("a")
    except sapwood.EngineError:
        sys.exit(0)
    sys.exit(1)
assert os.wait()[1] == 0
for attempt in range(2):
    try:
        stream = engine.generate("a", {ENDLESS}, stream=True)
        next(stream)
        print(*engine.get_all_child_pids(), flush=True)
        engine.generate("a", {ENDLESS})
    except KeyboardInterrupt:
        stream.close()
        while not engine.flush_cache().success:
            time.sleep(0.02)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_signal_to_python_leaves_a_server(model, number):
    """After a fork has come and gone, and a Ctrl-C has been survived."""
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT, model],
        stdout=subprocess.PIPE,
        env=os.environ | PACKAGE_PATH,
        start_new_session=True,
    ) as python:
        try:
            pid = int(python.stdout.readline())
            os.killpg(python.pid, signal.SIGINT)  # as a terminal does
            assert int(python.stdout.readline()) == pid
            python.send_signal(number)
            status = python.wait(server.PATIENCE_SECONDS)
        finally:
            python.kill()
    assert status == (0 if number == signal.SIGINT else -number)
    eventually(lambda: not is_alive(pid))


def test_launch_server_becomes_the_server(model):
    words = [sys.executable, "-m", "sapwood.launch_server", "--model-path", model, "--port", "0"]
    words += ["--device", "cpu"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, env=os.environ | PACKAGE_PATH) as running:
        try:
            assert any(b"] serving " in line for line in running.stderr)
            assert Path(f"/proc/{running.pid}/exe").resolve() == server.BINARY
            running.send_signal(signal.SIGINT)
            assert running.wait(server.PATIENCE_SECONDS) == 0
        finally:
            running.kill()
