"""Runs clang-tidy on C++ files in parallel, leaving out those that it has found clean before.

A clean result is stored under a hash of all that could change it: the tool, its rules, the flags,
and the file with its headers included. The checkout's own path is no part of that, so clones share
their results.

Most of a file's time would go into the standard library, so that is precompiled once. From release
22 on, clang-tidy also keeps its checks out of system headers.
"""

import argparse
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sapwood/tidy"
RELEASE = 22 if shutil.which("clang-tidy-22") else 19
TIDY = f"clang-tidy-{RELEASE}"
PRECOMPILED = """
    algorithm array atomic bit charconv chrono cmath condition_variable cstring deque filesystem
    functional future map memory mutex numeric optional random span string thread unordered_map
    variant vector
"""


def read_commands(build: Path) -> dict[Path, list[str]]:
    """The compiler and its flags for each C++ file of the build."""
    commands = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if entry["file"].endswith(".cpp"):
            words = shlex.split(entry["command"])
            commands[Path(entry["file"]).resolve()] = words[: words.index("-o")]
    return commands


def command_for(source: Path, commands: dict[Path, list[str]]) -> list[str] | None:
    """A file that this configuration does not build borrows the flags of a neighbour."""
    neighbours = (command for path, command in commands.items() if path.parent == source.parent)
    return commands.get(source) or next(neighbours, None)


def result_key(source: Path, command: list[str], rules: bytes) -> str | None:
    """None if a header is missing. Macros and comments are kept, since checks read them too."""
    expanded = subprocess.run(
        [*command, "-E", "-fdirectives-only", "-dI", source], capture_output=True, check=False
    )
    if expanded.returncode != 0:
        return None
    content = rules + " ".join(command).encode() + expanded.stdout
    return hashlib.sha256(content.replace(bytes(ROOT), b"")).hexdigest()


def precompile(header: Path, includes: list[str]) -> Path:
    header.write_text("".join(f"#include <{name}>\n" for name in includes))
    output = header.with_suffix(".pch")
    flags = ["-std=c++20", "-DNDEBUG", "-w", "-fpch-instantiate-templates", "-x", "c++-header"]
    subprocess.run([f"clang++-{RELEASE}", *flags, header, "-o", output], check=True)
    return output


def check(source: Path, commands: dict[Path, list[str]], rules: bytes, header: Path) -> str:
    """Prints any findings, and returns the outcome in a word."""
    command = command_for(source, commands)
    key = command and result_key(source, command, rules)
    if not command or (not key and source not in commands):
        print(f"skipped {source.relative_to(ROOT)}: this build cannot compile it", flush=True)
        return "skipped"
    if key and (CACHE / key).exists():
        return "unchanged"
    flags = [flag for flag in command[1:] if not flag.startswith("-O")]  # as the header has none
    flags += ["-w", "-include-pch", str(header)]
    run = subprocess.run([TIDY, "--quiet", source, "--", *flags], capture_output=True, check=False)
    if run.returncode != 0:
        print((run.stdout + run.stderr).decode(errors="replace"), flush=True)
        return "faulty"
    if key:
        (CACHE / key).touch()
    return "clean"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a folder that CMake has configured")
    parser.add_argument("folders", type=Path, nargs="*", help="default: src, tests and bench")
    arguments = parser.parse_args()
    folders = arguments.folders or [ROOT / name for name in ("src", "tests", "bench")]
    sources = sorted(path.resolve() for folder in folders for path in folder.rglob("*.cpp"))

    commands = read_commands(arguments.build)
    version = subprocess.check_output([TIDY, "--version"])
    settings = [ROOT / ".clang-tidy", *sorted(ROOT.glob("[a-z]*/**/.clang-tidy"))]
    rules = version + b"".join(path.read_bytes() for path in settings)
    CACHE.mkdir(parents=True, exist_ok=True)
    cores = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(cores) as pool:
        standard = precompile(Path(folder, "standard.h"), PRECOMPILED.split())
        testing = precompile(Path(folder, "testing.h"), [*PRECOMPILED.split(), "gtest/gtest.h"])
        headers = {path: testing if path.stem.endswith("_test") else standard for path in sources}
        outcomes = Counter(
            pool.map(lambda source: check(source, commands, rules, headers[source]), sources)
        )
    print("clang-tidy:", ", ".join(f"{count} {word}" for word, count in sorted(outcomes.items())))
    return 1 if outcomes["faulty"] else 0


if __name__ == "__main__":
    sys.exit(main())
