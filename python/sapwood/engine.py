"""A model in a child process, with the methods of SGLang's offline engine."""

import asyncio
import contextlib
import os
import resource
import secrets
import weakref
from collections.abc import AsyncGenerator, Coroutine, Generator, Iterable, Mapping, Sequence
from typing import Any, Literal, Self, TypeVar, Unpack, overload

from sapwood._client import Client
from sapwood._payload import Body, make_body, split_batch
from sapwood._process import ServerProcess
from sapwood._waiter import Waiter
from sapwood.errors import RequestError
from sapwood.typedefs import (
    AdapterUpdate,
    CacheFlush,
    EncodeOptions,
    GenerateOptions,
    Prompts,
    Reply,
    SamplingParams,
    ScoreOptions,
    Scores,
    TokenIds,
    WeightUpdate,
)

T = TypeVar("T")
FilePath = str | os.PathLike[str]
OUTCOMES = (200, 400)  # of routes whose reply says whether they succeeded


def _body(known: type, options: Mapping[str, Any], **fields: Any) -> Body:
    """The server ignores fields that it does not know, so a mistake must be caught here."""
    for name, value in options.items():
        if name not in known.__annotations__ and value is not None and value is not False:
            raise TypeError(f"the argument {name!r} is unknown or not supported")
    return make_body({**options, **fields})


async def _gather(calls: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """The first failure aborts the other calls."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _shut_down(owner: int, client: Client, waiter: Waiter, process: ServerProcess) -> None:
    if os.getpid() == owner:  # and not a fork of it
        client.close()
        waiter.close()
        process.stop()


class Engine:
    """Takes the flags of `sapwood serve`, with underscores, and returns once the model has loaded.

    Any thread or event loop may call it, and calls that overlap are batched together. It shuts
    down when it is dropped, and at the latest when Python ends.
    """

    def __init__(self, model_path: FilePath, *, log_level: str = "warning", **flags: Any) -> None:
        if "config" in flags:
            raise TypeError("an engine takes no config file; pass its keys as arguments")
        flags = {name: value for name, value in flags.items() if value is not None}
        flags = {"model_path": model_path, "port": 0, "api_key": secrets.token_hex(16), **flags}
        # Each open request holds a connection.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

        self._process = ServerProcess(flags, log_level)
        key = flags.get("admin_api_key") or flags["api_key"]
        self._client = Client(self._process.start(), key, self._process.obituary)
        self._waiter = Waiter()
        self._finalize = weakref.finalize(
            self, _shut_down, os.getpid(), self._client, self._waiter, self._process
        )

    def shutdown(self) -> None:
        """Aborts the open requests, and returns once the server has ended."""
        self._finalize()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def get_all_child_pids(self) -> list[int]:
        return [pid] if (pid := self._process.pid) else []

    # Generation

    @overload
    def generate(
        self,
        prompt: Prompts | None = None,
        sampling_params: SamplingParams | None = None,
        input_ids: TokenIds | None = None,
        image_data: object = None,
        *,
        stream: Literal[True],
        **options: Unpack[GenerateOptions],
    ) -> Generator[Reply, None, None]: ...

    @overload
    def generate(
        self,
        prompt: Prompts | None = None,
        sampling_params: SamplingParams | None = None,
        input_ids: TokenIds | None = None,
        image_data: object = None,
        *,
        stream: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> Any: ...

    def generate(self, *arguments: Any, stream: bool = False, **options: Any) -> Any:
        """A reply of /generate, a list of them for a batch or for `n` samples, or its events."""
        result = self._wait(self.async_generate(*arguments, stream=stream, **options))
        return self._iterate(result) if stream else result

    async def async_generate(
        self,
        prompt: Prompts | None = None,
        sampling_params: SamplingParams | None = None,
        input_ids: TokenIds | None = None,
        image_data: object = None,
        *,
        stream: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> Any:
        """As `generate`. Awaiting a stream gives an asynchronous iterator."""
        body = _body(
            GenerateOptions,
            options,
            text=prompt,
            sampling_params=sampling_params,
            input_ids=input_ids,
            image_data=image_data,
            stream=stream,
        )
        return self._stream(body) if stream else await self._batch("/generate", body)

    def abort_request(self, rid: str = "", abort_all: bool = False) -> None:
        self._call("/abort_request", dict(rid=rid, abort_all=abort_all))

    # Embeddings and scores

    def encode(
        self,
        prompt: Prompts | None = None,
        image_data: object = None,
        **options: Unpack[EncodeOptions],
    ) -> Any:
        """`{"embedding", "meta_info"}`, or a list of them for a batch."""
        return self._wait(self.async_encode(prompt, image_data, **options))

    async def async_encode(
        self,
        prompt: Prompts | None = None,
        image_data: object = None,
        **options: Unpack[EncodeOptions],
    ) -> Any:
        body = _body(EncodeOptions, options, text=prompt, image_data=image_data)
        return await self._batch("/encode", body)

    def rerank(self, prompt: Sequence[Sequence[str]]) -> list[Reply]:
        """For each pair of a query and a document, its score as `embedding`."""

        async def rate(query: str, document: str) -> Reply:
            body = dict(query=query, documents=[document], return_documents=False)
            (reply,) = await self._client.call("/v1/rerank", body)
            return dict(embedding=reply["score"], meta_info=reply["meta_info"])

        return self._wait(_gather(rate(*pair) for pair in prompt))

    def score(
        self,
        query: str | Sequence[int],
        items: Prompts | TokenIds,
        label_token_ids: TokenIds | None = None,
        apply_softmax: bool = False,
        item_first: bool = False,
        **options: Unpack[ScoreOptions],
    ) -> Scores:
        """For each item, the probability of each label after it, or a classifier's logits."""
        return self._wait(
            self.async_score(query, items, label_token_ids, apply_softmax, item_first, **options)
        )

    async def async_score(
        self,
        query: str | Sequence[int],
        items: Prompts | TokenIds,
        label_token_ids: TokenIds | None = None,
        apply_softmax: bool = False,
        item_first: bool = False,
        **options: Unpack[ScoreOptions],
    ) -> Scores:
        body = _body(
            ScoreOptions,
            options,
            query=query,
            items=items,
            label_token_ids=label_token_ids,
            apply_softmax=apply_softmax,
            item_first=item_first,
        )
        reply = await self._client.call("/v1/score", body)
        return Scores(reply["scores"], reply["usage"]["prompt_tokens"])

    # Control

    def get_server_info(self) -> Reply:
        return dict(self._call("/server_info", None))

    def get_model_info(self) -> Reply:
        return dict(self._call("/model_info", None))

    def flush_cache(self) -> CacheFlush:
        """It fails while requests are open."""
        try:
            self._call("/flush_cache", {})
        except RequestError:
            return CacheFlush(False)
        return CacheFlush(True)

    def pause_generation(self, mode: Literal["abort", "retract", "in_place"] = "abort") -> None:
        self._call("/pause_generation", dict(mode=mode))

    def continue_generation(self) -> None:
        self._call("/continue_generation", {})

    def update_weights_from_disk(
        self,
        model_path: FilePath,
        load_format: str | None = None,
        *,
        weight_version: str | None = None,
    ) -> WeightUpdate:
        body = dict(model_path=model_path, load_format=load_format, weight_version=weight_version)
        reply = self._wait(self._client.call("/update_weights_from_disk", body, OUTCOMES))
        return WeightUpdate(*(reply[name] for name in WeightUpdate._fields))

    def release_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        self._call("/release_memory_occupation", dict(tags=tags))

    def resume_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        self._call("/resume_memory_occupation", dict(tags=tags))

    def load_lora_adapter(
        self, lora_name: str, lora_path: FilePath, pinned: bool = False
    ) -> AdapterUpdate:
        return self._wait(self.async_load_lora_adapter(lora_name, lora_path, pinned))

    async def async_load_lora_adapter(
        self, lora_name: str, lora_path: FilePath, pinned: bool = False
    ) -> AdapterUpdate:
        body = dict(lora_name=lora_name, lora_path=lora_path, pinned=pinned)
        return await self._change_adapters("/load_lora_adapter", body)

    def unload_lora_adapter(self, lora_name: str) -> AdapterUpdate:
        return self._wait(self.async_unload_lora_adapter(lora_name))

    async def async_unload_lora_adapter(self, lora_name: str) -> AdapterUpdate:
        return await self._change_adapters("/unload_lora_adapter", dict(lora_name=lora_name))

    def start_profile(self, **fields: Any) -> None:
        """Takes the fields of /start_profile."""
        self._call("/start_profile", fields)

    def stop_profile(self) -> str:
        """Returns the path of the trace."""
        return str(self._call("/stop_profile", {})).splitlines()[1]

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            self._client.check()  # in a forked process, no thread would ever run the work
        except BaseException:
            work.close()
            raise
        return self._waiter.wait(work)

    def _call(self, path: str, body: Body | None) -> Any:
        return self._wait(self._client.call(path, body))

    async def _batch(self, path: str, body: Body) -> Any:
        replies = await _gather(self._client.call(path, part) for part in split_batch(body))
        return replies[0] if len(replies) == 1 else [reply for part in replies for reply in part]

    # These two keep the engine alive for as long as one of its streams is read.

    async def _stream(self, body: Body) -> AsyncGenerator[Reply, None]:
        async with contextlib.aclosing(self._client.stream("/generate", body)) as events:
            async for event in events:
                yield event

    def _iterate(self, events: AsyncGenerator[Reply, None]) -> Generator[Reply, None, None]:
        async def take() -> Reply | None:
            return await anext(events, None)

        try:
            while (event := self._wait(take())) is not None:
                yield event
        finally:
            self._waiter.discard(events)

    async def _change_adapters(self, path: str, body: Body) -> AdapterUpdate:
        reply = await self._client.call(path, body, OUTCOMES)
        return AdapterUpdate(*(reply[name] for name in AdapterUpdate._fields))
