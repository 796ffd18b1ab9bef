"""Finds the native program, and turns this process into it."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from sapwood.errors import EngineError

PACKAGE = Path(__file__).resolve().parent
CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
CERTIFICATE_FILES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian's, where a wheel's libcurl looks
    "/etc/pki/tls/certs/ca-bundle.crt",  # Fedora's
    "/etc/ssl/ca-bundle.pem",  # SUSE's
)


def find_binary() -> Path:
    """The installed one. A checkout has none, and uses SAPWOOD or its own build."""
    installed = PACKAGE / "bin/sapwood"
    built = Path(os.environ.get("SAPWOOD") or PACKAGE.parents[1] / "build/sapwood")
    for path in installed, built:
        if path.is_file():
            return path.resolve()
    raise EngineError(f"there is neither {installed} nor {built}; run scripts/build")


def environment() -> dict[str, str]:
    """Ours, with the way to pip's cuBLAS and NCCL, and to this system's certificates."""
    variables = dict(os.environ)
    for libraries in (PACKAGE.parent / "nvidia" / name / "lib" for name in ("cu13", "nccl")):
        if libraries.is_dir():
            folders = [variables.get("LD_LIBRARY_PATH"), str(libraries)]
            variables["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    certificates = next(filter(os.path.exists, CERTIFICATE_FILES), CERTIFICATE_FILES[0])
    if certificates != CERTIFICATE_FILES[0] and not any(map(variables.get, CERTIFICATE_VARIABLES)):
        variables["SSL_CERT_FILE"] = certificates
    return variables


def main(*first_words: str) -> NoReturn:
    """The `sapwood` command. No Python stays between the program and its signals."""
    try:
        binary = find_binary()
    except EngineError as error:
        sys.exit(f"sapwood: {error}")
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    os.execve(binary, [str(binary), *first_words, *sys.argv[1:]], environment())
