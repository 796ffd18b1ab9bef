"""The requests of the soak, each a function of the seed and its number, and what their replies say.

Words, images and grammars come from finite sets, so that the server's bounded caches are full
early on, and any later growth of its memory is a leak.
"""

import json
import random
import re
import string
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import tiny_model

CHAT, TEXT, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
ADAPTERS = {"oak": 4, "elm": 8, "ash": 16}  # and their ranks
_NATIVE_NAMES = {"max_tokens": "max_new_tokens", "seed": "sampling_seed"}
_LETTERS = string.ascii_letters + ".é樹"

# What becomes of a request, and how often.
_FATES = {
    "answered": 810,
    "left while sending": 20,
    "left while waiting": 60,
    "left while reading": 50,
    "aborted": 20,
    "refused": 30,
    "answered by a passing adapter": 8,
    "paused": 2,
}


@dataclass
class Request:
    path: str
    text: str
    settings: dict[str, Any]
    fate: str = "answered"
    stream: bool = False
    logprobs: bool = False
    image: str | None = None
    adapter: str | None = None
    pattern: str | None = None  # what its grammar allows
    fields: dict[str, Any] = field(default_factory=dict)  # that must not change the answer

    def body(self) -> dict[str, Any]:
        body = self.fields | dict(stream=self.stream, lora_path=self.adapter)
        if self.path == GENERATE:
            params = {_NATIVE_NAMES.get(name, name): value for name, value in self.settings.items()}
            text = self.text + (tiny_model.IMAGE_MARKER if self.image else "")
            return body | dict(
                text=text,
                image_data=self.image,
                sampling_params=params,
                return_logprob=self.logprobs,
            )
        if self.path == TEXT:
            logprobs = 1 if self.logprobs else None
            return body | self.settings | dict(prompt=self.text, logprobs=logprobs)
        parts: list[object] = [dict(type="text", text=self.text)]
        if self.image:
            parts.insert(0, dict(type="image_url", image_url=dict(url=self.image)))
        messages = [dict(role="user", content=parts)]
        return body | self.settings | dict(messages=messages, logprobs=self.logprobs)


@dataclass
class Choice:
    text: str = ""
    logprobs: list[float] = field(default_factory=list)
    finishes: list[str] = field(default_factory=list)
    retractions: int = field(default=0, compare=False)


def _grammars() -> list[tuple[dict[str, object], str]]:
    """Each with a pattern for all the texts that it allows."""
    grammars: list[tuple[dict[str, object], str]] = []
    for size in range(2, 8):
        regex = f"[a-f]{{{size}}}-[0-9]{{1,3}}"
        ebnf = f'root ::= "<" ("yes" | "no") [0-{size}]+ ">"'
        schema = dict(type="object", properties={"k" * size: dict(type="boolean")})
        grammars += [
            (dict(regex=regex), regex),
            (dict(ebnf=ebnf), f"<(yes|no)[0-{size}]+>"),
            (dict(json_schema=schema), rf'\{{\s*("k{{{size}}}"\s*:\s*(true|false)\s*)?\}}'),
        ]
    return grammars


class Traffic:
    def __init__(self, seed: int) -> None:
        rng = random.Random(seed)
        self._seed = seed
        # With ever new words, the tokenizer's caches would still be filling at the end.
        self._words = [" " + "".join(rng.choices(_LETTERS, k=rng.randint(1, 7))) for _ in range(99)]
        self._stems = ["".join(rng.choices(self._words, k=rng.randint(1, 30))) for _ in range(300)]
        sides = [(rng.randint(20, 120), rng.randint(20, 120)) for _ in range(40)]
        self.images = [tiny_model.image_url(*pair, index) for index, pair in enumerate(sides)]
        self._grammars = _grammars()

    def request(self, number: int) -> Request:
        rng = random.Random(self._seed << 32 | number)
        # A few stems stay on the device, more on the host, and the rest only in the store.
        stem = self._stems[int(len(self._stems) ** rng.random()) - 1]
        request = Request(
            path=rng.choice([CHAT, TEXT, GENERATE]),
            text=stem + "".join(rng.choices(self._words, k=rng.randint(0, 3))),
            settings=self._settings(rng),
            fate=rng.choices(list(_FATES), list(_FATES.values()))[0],
            stream=rng.random() < 0.5,
            logprobs=rng.random() < 0.5,
            adapter=rng.choice(list(ADAPTERS)) if rng.random() < 0.2 else None,
            fields=dict(rid=f"soak {number}"),
        )
        if request.path != TEXT and rng.random() < 0.15:
            request.image = rng.choice(self.images)
        if rng.random() < 0.15:
            grammar, request.pattern = rng.choice(self._grammars)
            request.settings |= grammar | dict(stop=None, max_tokens=32)
        if rng.random() < 0.05:
            request.fields["priority"] = rng.choice([-20, 20])
        if rng.random() < 0.03:
            request.fields["cache_salt"] = str(number)
        self._suit_fate(request, rng)
        return request

    @staticmethod
    def _settings(rng: random.Random) -> dict[str, Any]:
        settings: dict[str, Any] = dict(
            max_tokens=rng.randint(1, 12) if rng.random() < 0.95 else rng.randint(30, 100),
            temperature=rng.choice([0, 0.7, 1.2]),
            seed=rng.getrandbits(32),
        )
        extras: list[dict[str, Any]] = [
            dict(n=rng.randint(2, 4)),
            dict(top_k=20, top_p=0.9, min_p=0.02),
            dict(frequency_penalty=0.5, repetition_penalty=1.3),
            dict(logit_bias={str(rng.randrange(256)): 4}),
            dict(stop=rng.sample(string.ascii_letters, 8)),
        ]
        for extra in extras:
            settings |= extra if rng.random() < 0.1 else {}
        return settings

    @staticmethod
    def _suit_fate(request: Request, rng: random.Random) -> None:
        if request.fate.startswith("left") or request.fate == "aborted":
            request.settings["max_tokens"] = 200
            request.stream |= request.fate in ("left while reading", "aborted")
        elif request.fate == "answered by a passing adapter":
            request.adapter = rng.choice(list(ADAPTERS))
        elif request.fate == "refused":
            mistake = rng.choice(["prompt", "adapter", "grammar", "image"])
            if mistake == "prompt":
                request.text += "x" * 2000
            elif mistake == "adapter":
                request.adapter = "absent"
            elif mistake == "grammar":
                request.settings["regex"] = "(a"
            else:
                request.path, request.image = CHAT, tiny_model.image_url(30, 30, 0)[:200]


def read_choices(request: Request, content: bytes) -> list[Choice]:
    """Folds a reply, streamed or whole, and checks what holds for any request."""
    if request.stream:
        *events, done, rest = content.decode().split("\n\n")
        assert (done, rest) == ("data: [DONE]", ""), "the stream has no end"
        documents = [json.loads(event.removeprefix("data: ")) for event in events]
    else:
        whole = json.loads(content.decode())
        documents = whole if isinstance(whole, list) else [whole]
    choices: dict[int, Choice] = defaultdict(Choice)
    for place, document in enumerate(documents):
        if request.path == GENERATE:
            _add_native(choices[document.get("index", 0) if request.stream else place], document)
        else:
            for part in document["choices"]:
                _add_openai(choices[part["index"]], part)
    assert sorted(choices) == list(range(request.settings.get("n", 1))), "a choice is missing"
    for choice in choices.values():
        assert len(choice.finishes) == 1, f"a choice ends with {choice.finishes}"
        if request.pattern and choice.finishes == ["stop"]:
            assert re.fullmatch(request.pattern, choice.text), f"{choice.text!r} breaks its grammar"
    return [choices[index] for index in sorted(choices)]


def _add_native(choice: Choice, event: dict[str, Any]) -> None:
    info = event["meta_info"]
    choice.text = event["text"]
    choice.logprobs = [entry[0] for entry in info.get("output_token_logprobs", [])]
    choice.finishes += [info["finish_reason"]["type"]] if info["finish_reason"] else []
    choice.retractions = info["num_retractions"]


def _add_openai(choice: Choice, part: dict[str, Any]) -> None:
    message = part.get("delta") or part.get("message") or {}
    scores = part.get("logprobs") or {}
    choice.text += part.get("text") or message.get("content") or ""
    choice.logprobs += scores.get("token_logprobs", [])
    choice.logprobs += [entry["logprob"] for entry in scores.get("content", [])]
    choice.finishes += [part["finish_reason"]] if part.get("finish_reason") else []
    choice.retractions = max(choice.retractions, part.get("num_retractions", 0))
