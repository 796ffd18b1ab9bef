"""Builds a wheel that other machines can install, in dist/ or the folder given.

pip builds it, auditwheel adds the shared libraries and finds the manylinux tag, and this adds those
libraries' licences. It needs Debian or Ubuntu, and `scripts/setup --test`.
"""

import argparse
import base64
import copy
import hashlib
import os
import platform
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
LIBRARIES = "sapwood.libs/"
LICENSES = "sapwood/share/doc/sapwood/licenses/"
COMMON_LICENSES = Path("/usr/share/common-licenses")


def output_of(*words: str) -> str:
    return subprocess.check_output(words, text=True)


def build(scratch: Path) -> Path:
    def run(*words: str | Path) -> None:
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # which has patchelf
        env = {"CXX": "c++", **os.environ, "PATH": path}  # ccache tells compilers apart by name
        subprocess.run([sys.executable, "-m", *words], check=True, env=env)

    run("pip", "wheel", "--no-deps", "--wheel-dir", scratch / "plain", CHECKOUT)
    (plain,) = (scratch / "plain").iterdir()
    run("auditwheel", "repair", "--zip-compression-level=0", "--wheel-dir", scratch / "full", plain)
    (full,) = (scratch / "full").iterdir()
    return full


def licenses_of(libraries: list[str]) -> dict[str, bytes]:
    """The copyright file of each one's package, and a list by which to find their sources."""
    patterns = ["*/" + re.sub(r"-[0-9a-f]{8}\.", ".", name, count=1) for name in libraries]
    owners = output_of("dpkg-query", "--search", *patterns).splitlines()
    packages = sorted({line.partition(": ")[0] for line in owners})
    row = "${Package} ${Version}, from the source package ${source:Package} ${source:Version}\n"
    rows = output_of("dpkg-query", "--show", "--showformat", row, *packages)
    system = platform.freedesktop_os_release()["PRETTY_NAME"]
    texts = {"bundled.txt": f"{LIBRARIES} is from these packages of {system}:\n\n{rows}".encode()}
    for package in packages:
        name = package.partition(":")[0]
        texts[f"{name}.txt"] = Path("/usr/share/doc", name, "copyright").read_bytes()
    return texts


def cited_licenses(texts: list[bytes]) -> dict[str, bytes]:
    """Debian's copyright files leave the longer licences to a shared folder."""
    names = {name for text in texts for name in re.findall(rb"common-licenses/([\w.-]*\w)", text)}
    paths = (COMMON_LICENSES / name.decode() for name in sorted(names))
    return {f"common-licenses/{path.name}": path.read_bytes() for path in paths if path.is_file()}


def record_row(name: str, content: bytes) -> bytes:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(content)}\n".encode()


def add_licenses(source: Path, target: Path) -> None:
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        files = [entry for entry in old.infolist() if not entry.is_dir()]
        names = [entry.filename for entry in files]
        texts = licenses_of([Path(name).name for name in names if name.startswith(LIBRARIES)])
        built_in = [old.read(name) for name in names if name.startswith(LICENSES)]
        texts |= cited_licenses([*texts.values(), *built_in])
        rows = b""
        for name, text in texts.items():
            entry = copy.copy(old.getinfo(LICENSES + "xgrammar.txt"))  # for its mode and time
            entry.filename = LICENSES + name
            new.writestr(entry, text, zipfile.ZIP_DEFLATED)
            rows += record_row(LICENSES + name, text)
        for entry in files:
            is_record = entry.filename.endswith(".dist-info/RECORD")
            new.writestr(
                entry, (rows if is_record else b"") + old.read(entry), zipfile.ZIP_DEFLATED
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=CHECKOUT / "dist")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        wheel = build(Path(scratch))
        add_licenses(wheel, folder / wheel.name)
    print(folder / wheel.name)


if __name__ == "__main__":
    main()
