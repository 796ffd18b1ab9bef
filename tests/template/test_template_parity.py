"""`sapwood render` prints the bytes that transformers renders, and fails where it fails."""

import json
import os
import random
import subprocess
import unicodedata

import pytest
import template_cases as cases
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

BINARY = os.environ.get("SAPWOOD", "build/sapwood")
SEED = int(os.environ.get("SAPWOOD_SEED", "1"))
SEPARATOR = "<<next>>"
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": 'Is it 5 °C in "Zürich"? 天気\n'},
    {"role": "assistant", "content": "It's colder. ", "reasoning": "Hm.", "name": None},
    {"content": "Thanks.", "role": "user"},
]
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"minimum": 1e-7}}}


class Model:
    """A folder without weights, rendered by both programs."""

    def __init__(self, folder, **files):
        self.folder = folder
        vocabulary = models.WordLevel({"<unk>": 0}, unk_token="<unk>")
        Tokenizer(vocabulary).save(str(folder / "tokenizer.json"))
        for name, content in ({"tokenizer_config.json": {"bos_token": "<s>"}} | files).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)

    def expected(self, source, messages=MESSAGES, chat_template_kwargs=None, **fields):
        fields.setdefault("add_generation_prompt", not fields.get("continue_final_message"))
        fields |= chat_template_kwargs or {}
        return self.tokenizer.apply_chat_template(
            messages, chat_template=source, tokenize=False, **fields
        )

    def run(self, source, messages=MESSAGES, **fields):
        command = [BINARY, "render", "--model-path", self.folder]
        if source is not None:
            (self.folder / "given.jinja").write_bytes(source.encode())
            command += ["--chat-template", self.folder / "given.jinja"]
        request = json.dumps({"messages": messages, **fields}).encode()
        return subprocess.run(command, input=request, capture_output=True, timeout=60, check=False)

    def actual(self, source, **request):
        done = self.run(source, **request)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    def assert_same(self, source, **request):
        assert self.actual(source, **request) == self.expected(source, **request), source

    def assert_fails(self, source):
        done = self.run(source)
        assert (done.returncode, done.stdout) == (1, b""), source
        assert b"line 1" in done.stderr


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("name", cases.STATEMENTS)
def test_statements(model, name):
    model.assert_same(cases.STATEMENTS[name])


@pytest.mark.parametrize("source", cases.FAILURES)
def test_what_fails_in_transformers_fails_here(model, source):
    with pytest.raises(Exception):  # noqa: B017 (Python's own errors come through unwrapped)
        model.expected(source)
    model.assert_fails(source)


@pytest.mark.parametrize("kind", cases.CHOICES)
def test_random_expressions(model, kind):
    rng, expected = random.Random(f"{SEED} {kind}"), {}
    for pattern in cases.CHOICES[kind]:
        for depth in (0, 0, 0, 1, 1, 2):
            source = "{{ [" + cases.fill(rng, pattern, depth) + "] }}"
            try:
                expected[source] = model.expected(source)
            except Exception:
                model.assert_fails(source)
    assert len(expected) > 3 * len(cases.CHOICES[kind])
    actual = model.actual((SEPARATOR + "\n").join(expected)).split(SEPARATOR + "\n")
    assert dict(zip(expected, actual, strict=True)) == expected


def test_random_whitespace_control(model):
    rng = random.Random(SEED)
    for _ in range(60):
        model.assert_same(cases.layout(rng))


def test_floats_print_as_in_python(model):
    rng = random.Random(SEED)
    numbers = [rng.uniform(-9, 9) * 10.0 ** rng.randint(-20, 20) for _ in range(500)]
    numbers += [float(f"1e{power}") for power in range(-8, 24)] + [-0.0, 5e-324, 1.7e308]
    model.assert_same("{{ x }}{{ x | tojson }}", chat_template_kwargs={"x": numbers})


def test_every_character_prints_and_changes_case_as_in_python(model):
    # Python and utf8proc may know different versions of Unicode, so newer characters stay out.
    known = [chr(code) for code in range(0x11000)]
    known = [c for c in known if unicodedata.ucd_3_2_0.category(c) not in ("Cn", "Cs", "Co", "Lo")]
    source = (
        "{% for c in x %}{{ [c, c.upper(), c.lower(), c.title(), c.casefold(), c.isspace(),"
        " c.isalpha(), c.isdecimal(), c.splitlines(), c | tojson(true)] }}\n{% endfor %}"
    )
    request = {"chat_template_kwargs": {"x": known}}
    actual, expected = model.actual(source, **request), model.expected(source, **request)
    pairs = zip(actual.split("\n"), expected.split("\n"), strict=True)
    assert [pair for pair in pairs if pair[0] != pair[1]] == []


def test_variables_are_those_of_transformers(model):
    source = "{{ messages, tools, documents, add_generation_prompt, bos_token, eos_token, own }}"
    model.assert_same(source)
    model.assert_same(source, tools=[TOOL], documents=[{"text": "a"}], add_generation_prompt=False)
    model.assert_same(source, chat_template_kwargs={"own": None, "bos_token": "[B]"})


@pytest.mark.parametrize("content", ["m.content", "m.content | trim"])
@pytest.mark.parametrize("text", ["It is ", "", " a\n\n"])
def test_continuing_the_final_message(model, content, text):
    source = "{% for m in messages %}<{{ m.role }}> {{ " + content + " }}</end>{% endfor %}"
    messages = [*MESSAGES, {"role": "assistant", "content": text}]
    model.assert_same(source, messages=messages, continue_final_message=True)


TOKENS = " {{ bos_token }} {{ eos_token }} {{ image_token }} {{ audio_token }}"
NAMED = [{"name": name, "template": name} for name in ("rag", "tool_use", "default")]
OLD_MAP = {"bos_token": {"content": "<old>"}, "eos_token": "</old>"}
LAYOUTS = {
    "named list": {"tokenizer_config.json": {"chat_template": NAMED}},
    "file hides the list": {
        "tokenizer_config.json": {"chat_template": NAMED},
        "chat_template.jinja": "file",
    },
    "named files": {
        "chat_template.jinja": "file",
        "additional_chat_templates/tool_use.jinja": "file for tools",
    },
    "own tokens": {
        "tokenizer_config.json": {
            "chat_template": TOKENS,
            "bos_token": None,
            "add_bos_token": True,
            "eos_token": {"__type": "AddedToken", "content": "</s>"},
            "image_token": "<image>",
            "extra_special_tokens": {"audio_token": "<audio>"},
        }
    },
    "old token map": {"chat_template.jinja": TOKENS, "special_tokens_map.json": OLD_MAP},
    "ignored token map": {
        "chat_template.jinja": TOKENS,
        "special_tokens_map.json": OLD_MAP,
        "tokenizer_config.json": {"bos_token": "<s>", "added_tokens_decoder": {}},
    },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_checkpoints_files_take_the_same_precedence(tmp_path, name):
    model = Model(tmp_path, **LAYOUTS[name])
    model.assert_same(None)
    model.assert_same(None, tools=[TOOL])
