"""Small pages that share a file: the format, damage, the cap, crashes and older folders."""

import os
import struct
import time

import pytest
import xxhash
from store_client import connect, make_pages, sealed
from support.stores import Site
from test_store_folders import path_of, root, used_bytes

pytestmark = pytest.mark.parametrize("backend", ["file"])
PAGE = 4096 - 64


def packs(site):
    return sorted(root(site).glob("packs-v1/*"), key=lambda path: path.stat().st_mtime_ns)


def index_of(site):
    return root(site) / "packs-v1.index"


def checked(entry):
    return entry + struct.pack("<Q", xxhash.xxh3_64_intdigest(entry))


def test_version_1_of_packs_never_changes(site):
    pages = make_pages(3, 100)
    with connect(site) as client:
        assert all(client.set(pages, cuts=2))
    [pack] = packs(site)
    assert pack.read_bytes() == b"".join(sealed(*item) for item in pages.items())
    index = index_of(site).read_bytes()
    expected = checked(struct.pack("<8sII", b"SAPWPACK", 1, 32) + index[16:24])
    for place, key in enumerate(pages):
        fields = xxhash.xxh3_64_intdigest(key), int(pack.name, 16), 164 * place, 164
        expected += checked(struct.pack("<QQII", *fields))
    assert index == expected
    assert all(path.stat().st_mode & 7 == 0 for path in (pack, pack.parent, index_of(site)))


def test_a_folder_with_a_file_for_each_page_opens_whole_and_mixes_with_packs(site):
    old, new = make_pages(40, PAGE), make_pages(40, PAGE, seed=1)
    for key, page in old.items():
        path_of(site, key).parent.mkdir(parents=True, exist_ok=True)
        path_of(site, key).write_bytes(sealed(key, page))
    mixed = dict(sorted((old | new).items()))
    with connect(site) as client:
        assert client.exists(mixed) == client.get(mixed) == [key in old for key in mixed]
        assert all(client.set(mixed) + client.get(mixed) + client.get(old | new, cuts=3))
        assert [pack.stat().st_size for pack in packs(site)] == [40 * 4096]
    with connect(Site("hf3fs", site.settings)) as other:
        assert all(other.get(mixed))


def test_no_pack_is_written_with_a_pack_size_of_0(site):
    pages = make_pages(5, PAGE)
    with connect(site, pack_size=0) as client:
        assert all(client.set(pages))
    assert not packs(site) and all(path_of(site, key).exists() for key in pages)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "a page": (lambda site: flip(packs(site)[0], 5000), [True, False, True, True]),
    "a short pack": (lambda site: os.truncate(packs(site)[0], 9000), [True, True, False, False]),
    "no pack": (lambda site: packs(site)[0].unlink(), [False] * 4),
    "a record": (lambda site: flip(index_of(site), 3 * 32 + 17), [True, True, False, True]),
    "a torn record": (lambda site: os.truncate(index_of(site), 150), [True, True, True, False]),
    "the head": (lambda site: flip(index_of(site), 16), [False] * 4),
    "no index": (lambda site: index_of(site).unlink(), [False] * 4),
}


def test_damage_costs_only_its_pages_and_they_can_be_stored_again(site):
    pages = make_pages(4, PAGE)
    with connect(site) as writer:
        for name, (damage, hits) in DAMAGE.items():
            assert writer.clear() is None
            assert all(writer.set(pages))
            damage(site)
            with connect(site) as reader:
                assert reader.get(pages) == reader.exists(pages) == hits, name
                assert all(reader.set(pages) + reader.get(pages) + writer.get(pages)), name


def test_a_page_of_another_size_is_a_miss(site):
    pages = make_pages(3, PAGE)
    key = list(pages)[1]
    with connect(site) as client:
        assert all(client.set(pages))
        assert client.get(pages | {key: pages[key][:100]}) == [True, False, True]


def test_processes_share_one_cap_and_keep_the_packs_in_use(site):
    cap = 8 << 20  # packs of 8 pages
    used, unused = make_pages(8, PAGE, "used"), make_pages(8, PAGE, "unused")
    with connect(site, max_size=cap) as one, connect(site, max_size=cap) as two:
        assert all(one.set(used | unused))
        for turn in range(6):
            for pack in packs(site):
                os.utime(pack, (pack.stat().st_mtime - 3600,) * 2)
            assert all(two.get(used))
            batches = [make_pages(256, PAGE, (turn, seed)) for seed in range(2)]
            for client, batch in zip((one, two), batches, strict=True):
                client.send(client.request("set", batch))
            assert all(one.receive() + two.receive() + one.get(batches[1]) + two.get(batches[0]))
            assert used_bytes(site) <= cap
        assert one.get(used | unused) == [True] * 8 + [False] * 8
        assert index_of(site).stat().st_size <= 32 * (1 + cap // 4096)
        assert one.clear() is None
        assert not any(two.exists(used)) and not packs(site) and not index_of(site).exists()


def test_kill_9_during_writes_leaves_whole_pages(site):
    pages = make_pages(2000, 20_000)
    with connect(site, pack_size="256KiB") as client:
        client.send(client.request("set", pages))
        while not index_of(site).exists() or index_of(site).stat().st_size <= 32:
            assert client.process.poll() is None
            time.sleep(0.001)
        client.process.kill()
        client.process.wait()
    with connect(site) as client:
        held = client.exists(pages)
        assert any(held) and client.get(pages) == held
        assert all(client.set(pages) + client.get(pages))
        assert client.clear() is None
        assert list(root(site).glob("*/*")) == []
