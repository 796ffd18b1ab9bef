"""The servers that these tests share. All run one tiny random model in float32."""

import openai
import pytest
import transformers
from support import checkpoints, server

NAME = "org/tiny"


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Its context is so long that a request can outlast any test."""
    return checkpoints.make(
        "llama", tmp_path_factory.mktemp("model"), max_position_embeddings=2**17
    )


@pytest.fixture(scope="session")
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


@pytest.fixture(scope="session")
def launch(model):
    def launch(*flags, path=model, **options):
        usual = "--dtype", "float32", "--served-model-name", NAME, "--max-total-tokens", 2**19
        return server.launch(path, *usual, "--max-running-requests", 4, *flags, **options)

    return launch


@pytest.fixture(scope="session")
def served(launch):
    with launch() as running:
        yield running


@pytest.fixture(scope="session")
def coarse(launch):
    """Groups tokens differently, streams deltas on /generate, and has a short context."""
    flags = "--stream-interval", 5, "--incremental-streaming-output", "--context-length", 128
    with launch(*flags) as running:
        yield running


@pytest.fixture(scope="session")
def client(served):
    direct = openai.DefaultHttpxClient(trust_env=False)
    url = f"{served.url}/v1"
    with openai.OpenAI(base_url=url, api_key="unused", max_retries=0, http_client=direct) as client:
        yield client
