"""Requests that several test files send, and a client that speaks HTTP byte by byte."""

import http.client
import json
import socket
from contextlib import contextmanager

from support.server import PATIENCE_SECONDS, eventually

CHAT, TEXT, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
PATHS = CHAT, TEXT, GENERATE
ENDLESS = 100_000
NATIVE_NAMES = {"max_tokens": "max_new_tokens", "seed": "sampling_seed"}


def user(content):
    return {"role": "user", "content": content}


def body_for(path, text="Once upon a time", **settings):
    """The same request in the words of each route."""
    settings = {"max_tokens": 8, "temperature": 0, "ignore_eos": True} | settings
    if path == GENERATE:
        params = {NATIVE_NAMES.get(name, name): value for name, value in settings.items()}
        return {"text": text, "sampling_params": params}
    return settings | ({"messages": [user(text)]} if path == CHAT else {"prompt": text})


def texts_of(path, reply):
    if path == GENERATE:
        return [item["text"] for item in (reply if isinstance(reply, list) else [reply])]
    return [c["message"]["content"] if path == CHAT else c["text"] for c in reply["choices"]]


def post_bytes(path, body, *headers):
    content = json.dumps(body).encode()
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", f"Content-Length: {len(content)}"]
    return "\r\n".join([*lines, *headers, "", ""]).encode() + content


class Link:
    def __init__(self, connection):
        self.socket = connection
        self.file = connection.makefile("rb")

    def send(self, data):
        self.socket.sendall(data)

    def response(self, method="GET"):
        """The status, headers and body of the next response, and not a byte more."""
        response = http.client.HTTPResponse(self, method=method)
        response.begin()
        return response.status, response.headers, response.read()

    def is_closed(self):
        return self.file.read() == b""

    # HTTPResponse takes this object first for a socket, and then for a file that it may close.
    def makefile(self, _mode):
        return self

    def close(self):
        pass

    def __getattr__(self, name):
        return getattr(self.file, name)


@contextmanager
def connect(running, first_bytes=b""):
    with socket.create_connection(("127.0.0.1", running.port), PATIENCE_SECONDS) as connection:
        link = Link(connection)
        with link.file:
            link.send(first_bytes)
            yield link


def wait_for_requests(running, count):
    """Until the engine has exactly this many, running or waiting."""

    def total():
        load = running.load()
        return load["num_running_reqs"] + load["num_waiting_reqs"]

    eventually(lambda: total() == count)
