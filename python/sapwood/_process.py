"""The server behind an Engine: a child process that never outlives this one."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Mapping

from sapwood._payload import plain
from sapwood.binary import PACKAGE, environment, find_binary
from sapwood.errors import EngineError

STOP_SECONDS = 30
LOG_LINE = re.compile(r"\[[\d:.]+\] (?:(debug|warning|error): )?")
READY_LINE = re.compile(r"\[[\d:.]+\] serving .* at http://\[?(.+?)\]?:(\d+)$")
LEVELS = dict(debug=0, info=1, warning=2, warn=2, error=3, critical=3)
CONFIG_PLACE = re.compile(r"/proc/self/fd/\d+, line \d+: ")


def _config_text(flags: Mapping[str, object]) -> bytes:
    """JSON values are YAML too."""
    lines = (
        f"{name}: {json.dumps(value, ensure_ascii=False, default=plain)}\n"
        for name, value in flags.items()
    )
    return "".join(lines).encode()


class ServerProcess:
    """Runs `sapwood serve`, and passes its log on to sys.stderr."""

    def __init__(self, flags: Mapping[str, object], log_level: str) -> None:
        if log_level not in LEVELS:
            raise EngineError(f"log_level must be one of {', '.join(LEVELS)}, not {log_level!r}")
        self._lowest_level = LEVELS[log_level]
        # The line that gives the port is logged at info.
        self._config = _config_text(
            {**flags, "log_level": "info" if LEVELS[log_level] else "debug"}
        )
        self._command = [sys.executable, "-I", "-S", str(PACKAGE / "_tether.py"), str(os.getpid())]
        self._command += [str(find_binary()), "serve", "--config"]
        self._child: subprocess.Popen[str] | None = None
        self._address: tuple[str, int] | None = None
        self._last_error = ""
        self._spawned = threading.Event()
        self._settled = threading.Event()  # it serves, or has ended
        self._ended = threading.Event()

    @property
    def pid(self) -> int | None:
        return self._child.pid if self._child and not self._ended.is_set() else None

    def start(self) -> tuple[str, int]:
        """Returns the server's address once the model has loaded."""
        # Linux ties the child to the thread that starts it, so that thread lasts as long as it.
        threading.Thread(target=self._supervise, name="sapwood server", daemon=True).start()
        try:
            self._settled.wait()
        except BaseException:
            self.stop()
            raise
        if self._address is None:
            raise EngineError(self._last_error or self.obituary())
        return self._address

    def stop(self) -> None:
        self._spawned.wait()
        if self._child is None:
            return
        self._child.terminate()
        try:
            self._ended.wait(STOP_SECONDS)
        finally:
            self._child.kill()
            self._child.wait()
            self._ended.set()

    def obituary(self, patience_seconds: float = 0) -> str:
        """How the server ended, or nothing if it still runs."""
        if self._child is None or not self._ended.wait(patience_seconds):
            return ""
        code = self._child.returncode
        how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return ": ".join(filter(None, [f"the server {how}", self._last_error]))

    def _supervise(self) -> None:
        try:
            with self._spawn() as child:
                self._child = child
                self._spawned.set()
                for line in child.stderr or ():
                    self._read_log(line.rstrip("\n"))
        except OSError as error:
            self._last_error = f"cannot start the server: {error}"
        finally:
            for event in self._spawned, self._ended, self._settled:
                event.set()

    def _spawn(self) -> subprocess.Popen[str]:
        # The flags hold a key, which other users could read in a command line.
        with open(os.memfd_create("flags"), "wb") as config:
            config.write(self._config)
            config.flush()
            return subprocess.Popen(
                [*self._command, f"/proc/self/fd/{config.fileno()}"],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[config.fileno()],
                env=environment(),
                start_new_session=True,  # Ctrl-C is for Python, which may well go on
                encoding="utf-8",
                errors="replace",
            )

    def _read_log(self, line: str) -> None:
        if self._address is None and (ready := READY_LINE.match(line)):
            self._address = ready[1], int(ready[2])
            self._settled.set()
        if self._address is None and line.startswith("sapwood: "):  # `start` raises it
            self._last_error = CONFIG_PLACE.sub("", line.removeprefix("sapwood: "))
            return
        prefix = LOG_LINE.match(line)
        level = LEVELS[prefix[1] or "info"] if prefix else LEVELS["error"]
        if level == LEVELS["error"]:
            self._last_error = line[prefix.end() :] if prefix else line
        if level >= self._lowest_level:
            # A closed stream must not end the server.
            with contextlib.suppress(OSError, ValueError):
                print(line, file=sys.stderr)
