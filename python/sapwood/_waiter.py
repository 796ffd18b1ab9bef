"""Runs coroutines for callers that block, on a thread of its own.

So the blocking methods share the code of the others, and also work inside a running event loop,
such as a notebook's.
"""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from sapwood.errors import SHUT_DOWN, EngineError

T = TypeVar("T")


class Waiter:
    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._lock = threading.RLock()  # so that nothing is queued behind the loop's end
        self._is_closed = False
        threading.Thread(target=self._serve, name="sapwood client", daemon=True).start()

    def _serve(self) -> None:
        with self._runner:  # which at its end cancels what is left
            self._loop.run_forever()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._loop.call_soon_threadsafe(self._loop.stop)

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        """Ctrl-C cancels the work, even if it comes while the work is being handed over."""
        abandoned: Future[None] = Future()

        async def run() -> T:
            task = asyncio.ensure_future(work)
            abandoned.add_done_callback(lambda _: self._soon(task.cancel))
            return await task

        try:
            with self._lock:
                if self._is_closed:
                    work.close()
                    raise EngineError(SHUT_DOWN)
                outcome = asyncio.run_coroutine_threadsafe(run(), self._loop)
            return outcome.result()
        except CancelledError:
            raise EngineError(SHUT_DOWN) from None
        except BaseException:
            abandoned.set_result(None)
            raise

    def discard(self, items: AsyncGenerator[Any, None]) -> None:
        """Does not wait, since the garbage collector may call it on the loop's own thread."""

        async def close() -> None:
            with contextlib.suppress(RuntimeError):  # it still runs, and is being cancelled
                await items.aclose()

        self._soon(lambda: self._loop.create_task(close()))

    def _soon(self, call: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(call)
