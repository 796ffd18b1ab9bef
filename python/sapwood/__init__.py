"""Sapwood from Python: `sapwood.Engine(model_path=...)`, shaped like SGLang's offline engine."""

from typing import TYPE_CHECKING, Any

from sapwood.errors import EngineError, RequestError

if TYPE_CHECKING:
    from sapwood.engine import Engine

    __version__: str

__all__ = ["Engine", "EngineError", "RequestError"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """These take long to import, and the `sapwood` command needs neither."""
        if name == "Engine":
            from sapwood.engine import Engine

            return Engine
        if name == "__version__":
            from importlib.metadata import version

            return version("sapwood")
        raise AttributeError(f"module 'sapwood' has no attribute {name!r}")
