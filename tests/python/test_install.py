"""Each way of installing gives a `sapwood` that answers, far from the checkout and from PyTorch.

The builds repeat that of the binary under test, so they must come from the compiler's cache.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import checkpoints, server

ROOT = Path(__file__).parents[2]
BUILD = server.BINARY.parent
DOC = "share/doc/sapwood"
PARAMS = dict(temperature=0, max_new_tokens=8, ignore_eos=True)
# What the manylinux standard lets a wheel take from the system, as far as we use it.
SYSTEM = {
    "libc",
    "libdl",
    "libm",
    "libpthread",
    "libresolv",
    "librt",
    "libgcc_s",
    "libstdc++",
    "libz",
}

ASK = f"""
import importlib.util, json, sys, sapwood
assert importlib.util.find_spec("torch") is None
with sapwood.Engine(model_path=sys.argv[1], device="cpu", dtype="float32") as engine:
    reply = engine.generate("An oak", {PARAMS})
print(json.dumps([sapwood.__version__, reply["output_ids"]]))
"""

# ccache puts this before the compiler, and so runs it only after a miss.
ON_A_MISS = """#!/bin/sh
case "$*" in */absent.cpp*) exec "$@" ;; esac
echo "not in ccache, so run scripts/build first: $*" >&2
exit 1
"""


def run(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout


@pytest.fixture(scope="module")
def settings():
    """Those of the build under test."""
    cache = BUILD / "CMakeCache.txt"
    if not cache.exists():
        pytest.skip("SAPWOOD is not in a build folder")
    return dict(re.findall(r"^(\w+):\w+=(.*)$", cache.read_text(), re.MULTILINE))


@pytest.fixture
def build_environment(settings, tmp_path):
    if settings["SAPWOOD_CCACHE"].endswith("NOTFOUND"):
        pytest.skip("the build used no ccache")
    guard = tmp_path / "on-a-miss"
    guard.write_text(ON_A_MISS)
    guard.chmod(0o755)

    def environment(**changes):
        names = "CMAKE_CXX_COMPILER", "CMAKE_CUDA_COMPILER", "CMAKE_BUILD_TYPE", "CMAKE_CXX_FLAGS"
        names += "SAPWOOD_CCACHE", "SAPWOOD_CUDA", "SAPWOOD_CUDA_ARCHITECTURES"
        chosen = {name: settings[name] for name in names if name in settings} | changes
        words = " ".join(f'"-D{name}={value}"' for name, value in chosen.items())
        words += " " + os.environ.get("CMAKE_ARGS", "")
        return os.environ | dict(CMAKE_ARGS=words, CCACHE_PREFIX=str(guard))

    return environment


@pytest.fixture(scope="module")
def answer():
    with server.launch(checkpoints.shared(), "--device", "cpu", "--dtype", "float32") as running:
        return running.generate(text="An oak", sampling_params=PARAMS)["output_ids"]


def check_pip_install(requirement, folder, answer, environment=None):
    """Returns the folder of the package."""
    venv = folder / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = sys.executable, "-m", "pip", "--python", venv / "bin/python"
    run(*pip, "install", "--no-compile", requirement, env=environment)
    assert len(list(venv.glob("lib/*/site-packages/*.dist-info"))) == 1

    bare = dict(cwd=folder, env=dict(HOME=str(folder)))
    version, ids = json.loads(run(venv / "bin/python", "-c", ASK, checkpoints.shared(), **bare))
    assert ids == answer
    assert run(venv / "bin/sapwood", "--version", **bare) == f"sapwood {version}\n"
    (package,) = venv.glob("lib/*/site-packages/sapwood")
    assert (package / "py.typed").exists()
    return package


def test_a_wheel_carries_its_libraries_and_their_licenses(build_environment, answer, tmp_path):
    run(sys.executable, ROOT / "packaging/make_wheel.py", tmp_path, env=build_environment())
    (wheel,) = tmp_path.glob("*.whl")
    assert re.fullmatch(r"sapwood-[\d.]+-py3-none-manylinux_2_\d+_x86_64\.whl", wheel.name)
    assert wheel.stat().st_size < 100e6
    with zipfile.ZipFile(wheel) as archive:
        (record,) = [name for name in archive.namelist() if name.endswith("/RECORD")]
        recorded = [row.split(",")[0] for row in archive.read(record).decode().splitlines()]
        assert sorted(recorded) == sorted(archive.namelist())

    package = check_pip_install(wheel, tmp_path, answer)
    loaded = re.findall(r"(\S+?)\.so\S* => (\S+)", run("ldd", package / "bin/sapwood"))
    assert {name for name, path in loaded if "/sapwood.libs/" not in path} <= SYSTEM

    licenses = package / DOC / "licenses"
    bundled = re.findall(
        r"^(\S+) .* source package (\S+)", (licenses / "bundled.txt").read_text(), re.M
    )
    assert "curl" in dict(bundled).values()
    assert all((licenses / f"{name}.txt").stat().st_size > 0 for name, _ in bundled)
    assert (licenses / "common-licenses/LGPL-3").exists()


def test_a_git_url_installs_with_no_setup_of_its_own(build_environment, answer, tmp_path):
    """The repository holds the working tree, so XGrammar has to be fetched."""
    repository = tmp_path / "repository"
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard", "-z", cwd=ROOT)
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    git = "git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost"
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message", "The working tree")
    # The wheel covers CUDA, whose compiler may lie in the checkout and so elsewhere for a clone.
    environment = build_environment(SAPWOOD_CUDA="OFF")
    check_pip_install(f"git+{repository.as_uri()}", tmp_path, answer, environment)


def test_cmake_installs_the_binary_with_the_license_of_each_archive(settings, tmp_path):
    run("cmake", "--install", BUILD, "--prefix", tmp_path)
    reply = run(
        tmp_path / "bin/sapwood", "chat", checkpoints.shared(), "--max-tokens", 4, input="Hi"
    )
    assert reply.endswith("\n")

    texts = {path.stem: path.read_bytes() for path in (tmp_path / DOC / "licenses").iterdir()}
    notices = (tmp_path / DOC / "THIRD_PARTY.md").read_text()
    assert [name for name in texts if f"`{name}.txt`" not in notices] == []
    archives = [path for path in settings.values() if re.fullmatch(r"/usr/lib/.*\.a", path)]
    assert archives
    for line in run("dpkg-query", "--search", *archives).splitlines():
        copyright = Path("/usr/share/doc", line.split(":")[0], "copyright")
        assert copyright.read_bytes() in texts.values(), f"add {line} to cmake/install.cmake"
