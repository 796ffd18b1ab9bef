"""The back ends that keep files: the stored format, the cap, crashes and full disks."""

import os
import random
import shutil
import time
from pathlib import Path

import pytest
from store_client import Refused, connect, make_pages, sealed
from support.server import eventually
from support.stores import FOLDER_BACKENDS, FOLDER_VARIABLE, in_namespace, rerun_isolated

every_backend = pytest.mark.parametrize("backend", FOLDER_BACKENDS)
only_file = pytest.mark.parametrize("backend", ["file"])
PAGE = 16384 - 64  # four blocks with its seal


def root(site):
    return Path(site.settings["file_storage_path"]) / "sapwood-v1"


def path_of(site, key):
    return root(site) / key.hex()[:2] / key.hex()


def used_bytes(site):
    return sum(path.stat().st_size for path in root(site).glob("*/*"))


def test_the_back_ends_that_need_a_network_namespace():
    rerun_isolated(__file__)


@every_backend
def test_version_1_of_the_stored_format_never_changes(site):
    key, page = bytes(range(32)), b"sapwood page"
    name = "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f"
    seal = f"5341505750414745 01000000 40000000 {name} 0c00000000000000 94e7d99b9efd9fa8"
    golden = page + bytes.fromhex(seal)
    assert sealed(key, page) == golden
    with connect(site) as client:
        assert client.set({key: page}, cuts=2) == [True]
        assert (root(site) / "00" / name).read_bytes() == golden
        assert (root(site) / "usage").read_bytes().hex() == "0010000000000000ffefffffffffffff"


@every_backend
def test_the_cap_evicts_what_was_used_least_recently(site):
    old, new = make_pages(18, PAGE), make_pages(6, PAGE, seed=1)
    keys = list(old)
    with connect(site, max_size="320KiB") as client:  # 20 pages
        assert all(client.set(old))
        for age, key in enumerate(reversed(keys)):
            os.utime(path_of(site, key), (time.time() - 3600 - age,) * 2)
        assert client.get({keys[0]: old[keys[0]]}) + client.exists(keys[1:2]) == [True, True]
        assert all(client.set(new) + client.get(new))
        assert client.get(old) == [True] * 2 + [False] * 6 + [True] * 10


@only_file
def test_a_batch_beyond_the_cap_keeps_its_leading_pages(site):
    with connect(site, max_size=5 * 16384) as client:
        pages = make_pages(8, PAGE)
        assert client.set(pages) == client.get(pages) == [True] * 5 + [False] * 3
        assert client.set(make_pages(1, 6 * 16384, seed=1)) == [False]
        assert client.get(pages) == [True] * 5 + [False] * 3


@only_file
def test_processes_share_one_cap(site):
    cap = 50 * 16384
    with connect(site, max_size=cap) as one, connect(site, max_size=cap) as two:
        for turn in range(30):
            for seed, client in enumerate((one, two)):
                client.send(client.request("set", make_pages(7, PAGE, (turn, seed))))
            assert all(one.receive() + two.receive())
            assert min(turn * 14 * 16384, cap * 0.8) <= used_bytes(site) <= cap


@only_file
@pytest.mark.parametrize("usage", [b"", bytes(16), b"\xff" * 16, b"short"])
def test_a_damaged_count_is_made_again(site, usage):
    with connect(site, max_size=10 * 16384) as client:
        assert all(client.set(make_pages(10, PAGE)))
        (root(site) / "usage").write_bytes(usage)
        assert all(client.set(make_pages(3, PAGE, seed=1)))
        assert 6 * 16384 <= used_bytes(site) <= 10 * 16384


@every_backend
def test_kill_9_during_writes_leaves_whole_pages_and_a_store_that_opens(site):
    pages = make_pages(200, 300_000)  # too large for packs
    for attempt in range(2):
        with connect(site) as client:
            assert client.clear() is None
            client.send(client.request("set", pages))
            watched = path_of(site, random.Random(attempt).choice(list(pages)[:50]))
            while not watched.exists():
                assert client.process.poll() is None
            client.process.kill()
            client.process.wait()
        with connect(site) as client:
            held = client.exists(pages)
            assert any(held) and client.get(pages) == held
            assert all(client.set(pages) + client.get(pages))
            assert client.clear() is None
            assert list(root(site).glob("*/*")) == []  # drafts too


@every_backend
def test_a_full_disk_costs_only_the_pages_that_do_not_fit(site, tmp_path):
    disk = tmp_path / "pages"
    disk.mkdir()
    wrapper = in_namespace(["--mount"], f"mount -t tmpfs -o size=1m none {disk}")
    with connect(site, wrapper=wrapper) as client:
        for seed in range(10):  # far more than the disk holds, so the store evicts
            pages = make_pages(20, PAGE, seed)
            assert all(client.set(pages) + client.get(pages))
        assert client.clear() is None
        filler = Path(f"/proc/{client.process.pid}/root{disk}/filler")
        with filler.open("wb", buffering=0) as file:
            assert file.write(bytes(2 << 20)) < 2 << 20
        assert not any(client.set(pages) + client.get(pages))
        filler.unlink()
        eventually(lambda: all(client.set(pages)))
        assert all(client.get(pages))


@every_backend
def test_a_write_that_fails_midway_leaves_nothing(site):
    small, large = make_pages(1, 1000), make_pages(1, 1 << 20, seed=1)
    limit = ["sh", "-c", 'trap "" XFSZ; ulimit -f 100; exec "$@"', "sh"]
    with connect(site, wrapper=limit) as client:
        assert client.set(large) + client.set(small) == [False, True]
        assert list(root(site).glob("*/*")) == [path_of(site, *small)]


@only_file
def test_the_folder_may_be_removed_under_a_running_store(site):
    pages = make_pages(3, 100)
    with connect(site) as client:
        assert all(client.set(pages))
        shutil.rmtree(root(site).parent)
        assert not any(client.get(pages))
        assert all(client.set(pages) + client.get(pages))


@only_file
def test_clearing_leaves_other_files_and_other_users_get_no_access(site):
    pages = make_pages(1, 100)
    with connect(site) as client:
        client.set(pages)
        page = path_of(site, *pages)
        assert all(path.stat().st_mode & 7 == 0 for path in (page, page.parent, root(site)))
        others = [root(site).parent / page.name, page.with_name("notes.txt")]
        for path in others:
            path.write_text("not a page")
        assert client.clear() is None
        assert [path.exists() for path in [page, *others]] == [False, True, True]


@only_file
def test_the_variable_wins_over_the_setting(site, tmp_path):
    with connect(site, env={FOLDER_VARIABLE: str(tmp_path / "other")}) as client:
        assert client.set(make_pages(1, 10)) == [True]
    assert (tmp_path / "other/sapwood-v1/usage").exists() and not root(site).exists()


@only_file
@pytest.mark.parametrize(
    "settings",
    [
        *({"max_size": size} for size in ("10 parsecs", "G", "nan", -1, 0, 1e30, True)),
        {"min_free_space": "1x"},
        {"threads": 0},
        {"pack_size": "2GiB"},
        {"file_storage_path": 7},
        {"file_storage_path": ""},
    ],
)
def test_a_bad_setting_is_refused_by_name(site, settings):
    with pytest.raises(Refused, match=next(iter(settings))), connect(site, **settings):
        pass


@only_file
def test_a_folder_that_cannot_be_made_is_refused(site):
    root(site).parent.write_text("a file")
    with pytest.raises(Refused, match="cannot use the folder"), connect(site):
        pass
