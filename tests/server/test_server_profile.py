"""/start_profile and /stop_profile, read as the Trace Event format prescribes."""

from collections import Counter, defaultdict
from pathlib import Path

import pytest
from support import server

PROMPT = list(range(10, 50))


def generate(running, tokens=5, prompt=PROMPT):
    params = dict(max_new_tokens=tokens, ignore_eos=True, temperature=0)
    return running.generate(input_ids=prompt, sampling_params=params)


def path_in(response):
    assert response.status_code == 200, response.text
    return Path(response.text.splitlines()[1])


class Trace:
    """`spans` of threads, and `tasks` by kind, each with its `phases`. Both must nest."""

    def __init__(self, path):
        events = server.strict_json(path.read_text())["traceEvents"]
        self.threads = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
        self.points = [event["args"] for event in events if event["ph"] == "C"]
        self.spans = [event for event in events if event["ph"] == "X"]
        self.tasks = defaultdict(list)
        self._nest_tasks(event for event in events if event["ph"] in "be")
        self._nest_spans()

    def _nest_tasks(self, events):
        stacks = defaultdict(list)
        for event in events:
            stack = stacks[event["cat"], event["id2"]["local"]]
            if event["ph"] == "b":
                stack.append(event | dict(phases=[]))
                continue
            task = stack.pop()
            assert task["name"] == event["name"] and 0 <= task["ts"] <= event["ts"]
            if stack:
                stack[-1]["phases"].append(task["name"])
            else:
                self.tasks[task["name"]].append(task["args"] | event["args"] | task)
        assert not any(stacks.values())

    def _nest_spans(self):
        ends = defaultdict(list)
        for span in sorted(self.spans, key=lambda span: (span["ts"], -span["dur"])):
            start, end = round(1000 * span["ts"]), round(1000 * (span["ts"] + span["dur"]))
            around = ends[span["tid"]] = [other for other in ends[span["tid"]] if other > start]
            assert start >= 0 and all(end <= other for other in around)
            around.append(end)


def test_a_profile_shows_each_request_step_and_transfer(launch, tmp_path):
    flags = "--chunked-prefill-size", 32, "--max-total-tokens", 512, "--enable-hierarchical-cache"
    with launch(*flags) as running:
        started = running.post("/start_profile", output_dir=f"{tmp_path}/new", profile_prefix="a")
        generate(running)
        server.eventually(lambda: running.load()["num_running_reqs"] == 0)
        path = path_in(running.get("/stop_profile"))
    assert path == path_in(started) and path.match(f"{tmp_path}/new/a-*.trace.json")
    trace = Trace(path)
    (request,) = trace.tasks["request"]
    assert request["phases"] == ["queued", "prefill", "decode"]
    assert (request["prompt_tokens"], request["aborted"]) == (40, 0)
    steps = trace.tasks["step"]
    assert [step["prefill_tokens"] for step in steps] == [32, 8, 0, 0, 0, 0]
    assert [step["sampled_tokens"] for step in steps] == [0, 1, 1, 1, 1, 1]
    assert [step["phases"] for step in steps[1:3]] == [["prefill step"], ["decode step"]]
    backups = [task for task in trace.tasks["transfer"] if task["phases"] == ["device to host"]]
    assert sum(task["pages"] for task in backups) == 2
    spans = Counter(span["name"] for span in trace.spans)
    assert (spans["launch"], spans["forward"], spans["sample"]) == (6, 6, 5)
    assert spans["schedule"] >= 6
    assert {trace.threads[span["tid"]] for span in trace.spans} == {"engine"}
    assert [point["running_requests"] for point in trace.points] == [1] * 6


def test_a_window_of_steps_ends_by_itself(served, tmp_path):
    served.flush()
    path = path_in(
        served.post("/start_profile", output_dir=str(tmp_path), start_step=3, num_steps=4)
    )
    generate(served, 12)
    server.eventually(lambda: path.read_text().endswith("]}\n"))
    trace = Trace(path)
    assert [step["decoding_rows"] for step in trace.tasks["step"]] == [1] * 4
    (request,) = trace.tasks["request"]
    assert (request["phases"], request["unfinished"]) == (["decode"], 1)
    assert path_in(served.post("/stop_profile")) == path


def test_a_server_that_stops_writes_its_profile(launch, tmp_path):
    with launch("--dp-size", 2, "--load-balance-method", "round_robin") as running:
        path = path_in(running.post("/start_profile", output_dir=str(tmp_path)))
        generate(running), generate(running)
    assert len({request["tid"] for request in Trace(path).tasks["request"]}) == 2


def test_one_profile_runs_at_a_time(served, tmp_path):
    assert "no profile" in served.post("/stop_profile").text
    path = path_in(served.post("/start_profile", output_dir=str(tmp_path), start_step=1000))
    again = served.post("/start_profile", output_dir=str(tmp_path))
    assert again.status_code == 400 and "already" in again.text
    assert path_in(served.post("/stop_profile")) == path
    assert list(tmp_path.iterdir()) == [path] and not Trace(path).spans


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (dict(output_dir=__file__), "cannot create"),
        (dict(profile_prefix="../a"), "profile_prefix"),
        (dict(num_steps=0), "num_steps"),
        (dict(activities=["CPU", "MEM"]), "activities"),
        (dict(profile_by_stage=True), "profile_by_stage"),
    ],
)
def test_a_bad_request_starts_nothing(served, body, words):
    response = served.post("/start_profile", **body)
    assert response.status_code == 400 and words in response.text
    assert served.post("/stop_profile").status_code == 400


def test_profiles_need_admin_access(served):
    for path in "/start_profile", "/stop_profile":
        assert served.http.get(path, headers={"X-Forwarded-For": "192.0.2.1"}).status_code == 403
