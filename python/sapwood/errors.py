"""The two ways in which a call can fail."""

SHUT_DOWN = "the engine has been shut down"


class RequestError(ValueError):
    """The server refused a request. The engine is as usable as before."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class EngineError(RuntimeError):
    """The server did not start, has died, or was shut down."""
