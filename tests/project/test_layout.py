"""Includes go only down the order of folders, and only the CUDA back end sees CUDA."""

import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "src"

# What each folder may include directly; it may also include all that those may.
BELOW = {
    "base": [],
    "format": ["base"],
    "step": ["format"],
    "sched": ["step"],
    "ops": ["step"],
    "backend/ref": ["ops"],
    "backend/cpu": ["backend/ref"],
    "backend/cuda": ["ops"],
    "checkpoint": ["format"],
    "layers": ["ops", "checkpoint"],
    "models": ["layers"],
    "exec": ["layers"],
    "tiers/store": ["base"],  # before any row for its parent folder
    "tiers": ["tiers/store", "ops", "checkpoint"],
    "text": ["base"],
    "grammar": ["base"],
    "media": ["step", "checkpoint"],
    "engine": [
        "sched",
        "backend/cpu",
        "backend/cuda",
        "models",
        "exec",
        "tiers",
        "text",
        "grammar",
        "media",
    ],
    "server": ["engine"],
    "cli": ["server"],
}
CUDA_HEADER = re.compile(r"cuda|cublas|cub/|cute/|cutlass/|thrust/|nccl|nv|cooperative_groups|mma")
INCLUDE = re.compile(r'^\s*#\s*include\s*([<"])([^>"]+)', re.MULTILINE)
# The scheduler is a pure state machine: no thread, clock or I/O.
IMPURE_HEADERS = {
    *("atomic", "condition_variable", "future", "mutex", "thread", "chrono", "ctime"),
    *("cstdio", "filesystem", "fstream", "iostream", "unistd.h", "base/log.h", "base/text_file.h"),
}


def folder_of(path):
    return next((folder for folder in BELOW if path.startswith(f"{folder}/")), None)


def is_cuda_internal(path):
    public = "backend/cuda/backend.h", "backend/cuda/links.h"
    return folder_of(path) == "backend/cuda" and path not in public


def visible_from(folder):
    return {folder}.union(*map(visible_from, BELOW[folder]))


def is_allowed(path, bracket, header):
    folder, target = folder_of(path), folder_of(header)
    if folder == "sched" and header in IMPURE_HEADERS:
        return False
    if bracket == "<" and not target:
        return not CUDA_HEADER.match(header) or is_cuda_internal(path)
    if is_cuda_internal(header):
        return is_cuda_internal(path)
    return target in visible_from(folder) and ".." not in header


def faults(path, text):
    """The includes in `text` that the file at src/`path` may not have."""
    includes = INCLUDE.findall(text)
    return [header for bracket, header in includes if not is_allowed(path, bracket, header)]


def sources():
    suffixes = (".h", ".cpp", ".cu", ".cuh", ".inc")
    return [str(path.relative_to(SOURCE)) for path in SOURCE.rglob("*") if path.suffix in suffixes]


def test_the_table_names_exactly_the_folders_that_exist():
    assert {folder_of(path) or path for path in sources()} == set(BELOW)


def test_every_include_is_allowed():
    found = [
        f"{path} includes {header}"
        for path in sources()
        for header in faults(path, (SOURCE / path).read_text())
    ]
    assert found == []


@pytest.mark.parametrize(
    ("path", "include"),
    [
        ("base/json.h", '"format/dtype.h"'),
        ("base/json.h", "<format/dtype.h>"),
        ("base/json.h", '"base/../format/dtype.h"'),
        ("base/json.h", '"strings.h"'),
        ("exec/executor.cpp", '"models/registry.h"'),
        ("backend/ref/backend.cpp", '"backend/cpu/backend.h"'),
        ("sched/scheduler.cpp", "<chrono>"),
        ("engine/engine.cpp", "<cuda_runtime.h>"),
        ("engine/engine.cpp", '"backend/cuda/blas.h"'),
        ("backend/cuda/backend.h", "<cublasLt.h>"),
    ],
)
def test_a_forbidden_include_is_noticed(path, include):
    assert faults(path, f"#include <vector>\n#include {include}\n") == [include[1:-1]]
