"""Runs Mooncake's client, which exists only in Python, for the server that started this process.

Requests and replies are lines of JSON on descriptor 3. Pages lie in regions of shared memory, which
are descriptors 4 and up, and a range is [region, offset, bytes]. The server embeds this file.
"""

import ctypes
import importlib
import json
import mmap
import os
import socket
from typing import Any, TypedDict

SOCKET = 3
FIRST_REGION = 4
MISSED, DONE, DAMAGED = range(3)
# Mooncake's codes.
INVALID_PARAMETERS = -600
NOT_READY = -703
NOT_FOUND = -704
ALREADY_EXISTS = -705
TRANSFER_FAILED = -800


class Reply(TypedDict, total=False):
    outcomes: list[int]
    error: str


class Region:
    def __init__(self, descriptor: int, size: int) -> None:
        self.size = size
        self.memory = mmap.mmap(descriptor, size)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))


def reply_with(outcomes: list[int], codes: list[int]) -> Reply:
    usual = (NOT_READY, NOT_FOUND, ALREADY_EXISTS)
    for outcome, code in zip(outcomes, codes, strict=True):
        if outcome == MISSED and code < 0 and code not in usual:
            return {"outcomes": outcomes, "error": f"Mooncake gave error {code}"}
    return {"outcomes": outcomes}


class Bridge:
    """Each public method is a request."""

    def __init__(self) -> None:
        self._store: Any = None
        self._regions: dict[int, Region] = {}

    def open(self, setup: list[str | int]) -> Reply:
        self._store = importlib.import_module("mooncake.store").MooncakeDistributedStore()
        if code := self._store.setup(*setup):
            return {"error": f"cannot join the master at {setup[-1]}: error {code}"}
        return {}

    def close(self) -> Reply:
        self._store.close()
        return {}

    def find(self, keys: list[str]) -> Reply:
        codes = self._store.batch_is_exist(keys)
        return reply_with([DONE if code == 1 else MISSED for code in codes], codes)

    def read(self, keys: list[str], pages: list[list[list[int]]], regions: list[int]) -> Reply:
        addresses, sizes = self._locate(pages, regions)
        codes = self._store.batch_get_into_multi_buffers(keys, addresses, sizes)
        outcomes = []
        for key, ranges, code in zip(keys, sizes, codes, strict=True):
            if code >= 0:
                outcomes.append(DONE if code == sum(ranges) else DAMAGED)
            elif code in (INVALID_PARAMETERS, TRANSFER_FAILED):  # as for a long or a short object
                size = self._store.get_size(key)
                outcomes.append(DAMAGED if size > 0 and size != sum(ranges) else MISSED)
            else:
                outcomes.append(MISSED)
        return reply_with(outcomes, codes)

    def write(self, keys: list[str], pages: list[list[list[int]]], regions: list[int]) -> Reply:
        codes = self._store.batch_put_from_multi_buffers(keys, *self._locate(pages, regions))
        return reply_with([DONE if code == 0 else MISSED for code in codes], codes)

    def erase(self, keys: list[str]) -> Reply:
        for key in keys:
            self._store.remove(key, force=True)  # reading it has just taken a lease
        return {}

    def clear(self, pattern: str) -> Reply:
        code = self._store.remove_by_regex(pattern, force=True)
        return {"error": f"Mooncake gave error {code}"} if code < 0 else {}

    def _locate(
        self, pages: list[list[list[int]]], regions: list[int]
    ) -> tuple[list[list[int]], list[list[int]]]:
        """The addresses and sizes of the pages' ranges. `regions` has each region's size now."""
        for index, size in enumerate(regions):
            self._map(index, size)
        addresses = [
            [self._regions[region].address + offset for region, offset, _ in page] for page in pages
        ]
        return addresses, [[size for _, _, size in page] for page in pages]

    def _map(self, index: int, size: int) -> None:
        if old := self._regions.get(index):
            if old.size == size:
                return
            self._store.unregister_buffer(self._regions.pop(index).address)
        region = Region(FIRST_REGION + index, size)
        if code := self._store.register_buffer(region.address, size):
            raise RuntimeError(f"cannot register {size} bytes: error {code}")
        self._regions[index] = region


def main() -> None:
    bridge = Bridge()
    with socket.socket(fileno=SOCKET) as server, server.makefile("rb") as lines:
        for line in lines:
            arguments = json.loads(line)
            try:
                reply = getattr(bridge, arguments.pop("request"))(**arguments)
            except Exception as error:
                reply = {"error": f"{type(error).__name__}: {error}"}
            server.sendall(json.dumps(reply).encode() + b"\n")


if __name__ == "__main__":
    try:
        main()
    finally:
        os._exit(0)  # the server has gone, and Mooncake's threads must not keep this alive
