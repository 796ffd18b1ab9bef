"""Calls a store through `store_driver`, and seals pages as docs/stores.md says."""

import hashlib
import json
import mmap
import os
import random
import struct
import subprocess
from contextlib import contextmanager

import xxhash
from support.server import BINARY

POOL_BYTES = 256 << 20
GUARD = b"\xa5" * 8  # follows every range


def key_of(name):
    return hashlib.sha256(str(name).encode()).digest()


def make_pages(count, size, seed=0):
    return {key_of((seed, n)): random.Random(f"{seed} {n}").randbytes(size) for n in range(count)}


def sealed(key, page, version=1):
    body = page + struct.pack("<8sII32sQ", b"SAPWPAGE", version, 64, key, len(page))
    return body + struct.pack("<Q", xxhash.xxh3_64_intdigest(body))


class Refused(Exception):
    pass


class Client:
    """Pages are dictionaries from key to bytes. `cuts` is how many ranges each page lies in."""

    def __init__(self, process, pool):
        self.process, self.pool = process, pool
        self._used = 0

    def exists(self, keys):
        return self.call(
            {"call": "exists", "pages": [{"key": k.hex(), "ranges": []} for k in keys]}
        )

    def set(self, pages, cuts=1):
        return self.call(self.request("set", pages, cuts))

    def get(self, pages, cuts=1):
        """Tells which pages hit, and demands that each hit has the right bytes."""
        request = self.request("get", pages, cuts)
        return self.checked(request, self.call(request), pages)

    def plant(self, key, raw):
        assert self.call(self.request("plant", {key: raw}))

    def clear(self):
        """Gives an error, or None."""
        return self.call({"call": "clear"})

    def request(self, call, pages, cuts=1):
        items = []
        for key, page in pages.items():
            ranges = []
            for cut in range(cuts):
                part = page[len(page) * cut // cuts : len(page) * (cut + 1) // cuts]
                ranges.append(self._place(bytes(len(part)) if call == "get" else part))
            items.append({"key": key.hex(), "ranges": ranges})
        return {"call": call, "pages": items}

    def checked(self, request, hits, pages):
        for item, hit, page in zip(request["pages"], hits, pages.values(), strict=True):
            parts = [self.pool[at : at + size + len(GUARD)] for at, size in item["ranges"]]
            assert all(part.endswith(GUARD) for part in parts), "a read passed its range"
            right = b"".join(part[: -len(GUARD)] for part in parts) == page
            assert right or not hit, "a hit has the wrong bytes"
        return hits

    def call(self, request):
        self.send(request)
        return self.receive()

    def send(self, request):
        self.process.stdin.write(json.dumps(request) + "\n")
        self.process.stdin.flush()

    def receive(self):
        self._used = 0
        return json.loads(self.process.stdout.readline())

    def _place(self, part):
        """Ranges of whole blocks are aligned, as direct reads want them."""
        if len(part) % 4096 == 0:
            self._used += -self._used % 4096
        at = self._used
        self._used += len(part) + len(GUARD)
        self.pool[at : self._used] = part + GUARD
        return [at, len(part)]


@contextmanager
def connect(site, *, shared=True, wrapper=(), env=None, **settings):
    """Yields a Client in a process of its own. `shared` offers its memory to the store."""
    with open(os.memfd_create("pool"), "r+b") as file:
        file.truncate(POOL_BYTES)
        words = [*wrapper, BINARY.with_name("store_driver"), site.backend]
        words += [json.dumps(site.settings | settings), str(file.fileno())]
        process = subprocess.Popen(
            [*words, "shared" if shared else "private"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            pass_fds=[file.fileno()],
            env=os.environ | (env or {}),
        )
        with process, mmap.mmap(file.fileno(), POOL_BYTES) as pool:
            client = Client(process, pool)
            try:
                if error := client.receive():
                    raise Refused(error)
                yield client
                if process.returncode is None:  # else the test has killed it
                    process.stdin.close()
                    assert process.wait(120) == 0
            finally:
                process.kill()
