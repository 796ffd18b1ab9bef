"""Speaks to the server, on whichever event loop calls it.

A request is HTTP/1.0 on a connection of its own. A reply then needs no framing, and closing the
connection aborts the request.
"""

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Container
from typing import Any

from sapwood._payload import Body, encode
from sapwood.errors import SHUT_DOWN, EngineError, RequestError

OBITUARY_SECONDS = 5


def _refusal(status: int, reply: bytes) -> RequestError:
    try:
        return RequestError(json.loads(reply)["message"], status)
    except (ValueError, KeyError):
        return RequestError(reply.decode(errors="replace"), status)


async def _read_line(reader: asyncio.StreamReader) -> bytes:
    """Of any length. The reader's limit stays small, so a slow caller gets fewer, larger events."""
    start = b""
    while True:
        try:
            return start + await reader.readuntil(b"\n")
        except asyncio.LimitOverrunError as overrun:
            start += await reader.readexactly(overrun.consumed)


class Client:
    def __init__(self, address: tuple[str, int], key: str, obituary: Callable[[float], str]):
        self._address = address
        self._key = key
        self._obituary = obituary
        self._owner = os.getpid()
        self._open_sockets: set[socket.socket] = set()
        self._is_closed = False

    def check(self) -> None:
        if self._is_closed:
            raise EngineError(SHUT_DOWN)
        if os.getpid() != self._owner:
            raise EngineError("an engine works only in the process that made it")
        if obituary := self._obituary(0):  # by now its port may be another program's
            raise EngineError(obituary)

    def close(self) -> None:
        """Aborts the open requests of all threads."""
        self._is_closed = True
        for connection in self._open_sockets.copy():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    async def call(self, path: str, body: Body | None, accepted: Container[int] = (200,)) -> Any:
        """The reply's JSON, or else its text. With no body the request is a GET."""
        async with self._exchange(path, body) as (status, headers, reader):
            length = headers.get("content-length")
            reply = await (reader.readexactly(int(length)) if length else reader.read())
            if status not in accepted:
                raise _refusal(status, reply)
            is_json = "json" in headers.get("content-type", "")
            return json.loads(reply) if is_json else reply.decode()

    async def stream(self, path: str, body: Body) -> AsyncGenerator[Any, None]:
        async with self._exchange(path, body) as (status, _, reader):
            if status != 200:
                raise _refusal(status, await reader.read())
            while (event := await _read_line(reader)) != b"data: [DONE]\n":
                self.check()
                if event.startswith(b"data: "):
                    reply = json.loads(event.removeprefix(b"data: "))
                    if reply.get("object") == "error":  # it came after the status
                        raise RequestError(reply["message"], reply["code"])
                    yield reply

    @contextlib.asynccontextmanager
    async def _exchange(
        self, path: str, body: Body | None
    ) -> AsyncIterator[tuple[int, dict[str, str], asyncio.StreamReader]]:
        content = b"" if body is None else encode(body)
        head = (
            f"{'GET' if body is None else 'POST'} {path} HTTP/1.0\r\nHost: localhost\r\n"
            f"Authorization: Bearer {self._key}\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(content)}\r\n\r\n"
        )
        self.check()
        try:
            async with self._connect() as (reader, writer):
                writer.write(head.encode() + content)
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().splitlines()
                headers = dict(line.partition(": ")[::2] for line in lines)
                yield int(first.split()[1]), headers, reader
        except (OSError, EOFError, json.JSONDecodeError) as error:
            if not self._is_closed:
                await asyncio.to_thread(self._obituary, OBITUARY_SECONDS)
            self.check()
            raise EngineError(f"the connection to the server failed: {error}") from error

    @contextlib.asynccontextmanager
    async def _connect(self) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
        reader, writer = await asyncio.open_connection(*self._address)
        connection = writer.get_extra_info("socket")
        self._open_sockets.add(connection)
        try:
            self.check()
            yield reader, writer
        finally:
            self._open_sockets.discard(connection)
            with contextlib.suppress(OSError):  # a forked process may hold a copy
                connection.shutdown(socket.SHUT_RDWR)
            writer.transport.abort()
