"""The types of an Engine's arguments and results."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypedDict

Prompts: TypeAlias = str | Sequence[str]
TokenIds: TypeAlias = Sequence[int] | Sequence[Sequence[int]]
SamplingParams: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]]
Reply: TypeAlias = dict[str, Any]


class RequestOptions(TypedDict, total=False):
    """In a batch, a list holds one value for each prompt."""

    rid: str | Sequence[str] | None
    priority: int | None
    cache_salt: str | Sequence[str] | None
    extra_key: str | Sequence[str] | None


class EncodeOptions(RequestOptions, total=False):
    input_ids: TokenIds | None
    dimensions: int | None


class GenerateOptions(RequestOptions, total=False):
    return_logprob: bool | Sequence[bool] | None
    logprob_start_len: int | Sequence[int] | None
    top_logprobs_num: int | Sequence[int] | None
    token_ids_logprob: TokenIds | None
    return_text_in_logprobs: bool | None
    return_prompt_token_ids: bool | None
    return_hidden_states: bool | None
    lora_path: str | Sequence[str | None] | None
    routed_dp_rank: int | None
    data_parallel_rank: int | None
    bootstrap_host: str | Sequence[str] | None
    bootstrap_port: int | Sequence[int] | None
    bootstrap_room: int | Sequence[int] | None


class ScoreOptions(RequestOptions, total=False):
    temperature: float | None


class Scores(NamedTuple):
    scores: list[list[float]]
    prompt_tokens: int


class CacheFlush(NamedTuple):
    success: bool


class WeightUpdate(NamedTuple):
    success: bool
    message: str
    num_paused_requests: int


class AdapterUpdate(NamedTuple):
    success: bool
    error_message: str
    loaded_adapters: dict[str, str]
