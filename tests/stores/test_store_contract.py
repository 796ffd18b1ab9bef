"""What every back end must do, each against the real thing."""

import pytest
from store_client import Refused, connect, key_of, make_pages, sealed
from support.stores import BACKENDS, open_site, rerun_isolated


@pytest.fixture(scope="module", params=BACKENDS)
def site(request, tmp_path_factory):
    with open_site(request.param, tmp_path_factory.mktemp(request.param)) as opened:
        yield opened


@pytest.fixture(scope="module")
def first_client(site):
    with connect(site) as opened:
        yield opened


@pytest.fixture
def client(first_client):
    yield first_client
    assert first_client.clear() is None


def test_the_back_ends_that_need_a_network_namespace():
    rerun_isolated(__file__)


@pytest.mark.parametrize(
    ("count", "size", "cuts_in", "cuts_out"),
    [
        (600, 1, 1, 3),  # some ranges are empty
        (40, 656 * 16 + 132, 5, 2),
        (9, 1 << 20, 2, 4),
        (2, 3000, 1500, 1100),  # more ranges than one system call takes
        (1, (17 << 20) + 3, 1, 2),
    ],
)
def test_pages_come_back_exactly_however_they_are_cut(client, count, size, cuts_in, cuts_out):
    pages = make_pages(count, size)
    assert not any(client.exists(pages) + client.get(pages))
    assert all(client.set(pages, cuts_in))
    assert all(client.exists(pages) + client.get(pages, cuts_out))


def test_each_page_of_a_batch_has_its_own_answer(client):
    pages = make_pages(3, 100) | make_pages(3, 70_000, seed=1)
    assert all(client.set(dict(list(pages.items())[::2])))
    assert client.exists(pages) == client.get(pages) == [True, False] * 3
    assert all(client.set(pages) + client.get(pages))
    assert client.exists({}) == client.get({}) == client.set({}) == []


def test_a_page_that_is_held_is_not_written_again(client):
    key = key_of("page")
    assert client.set({key: b"first"}) == client.set({key: b"later"}) == [True]
    assert client.get({key: b"first"}) == [True]


def test_another_process_shares_the_pages_and_can_clear_them(site, client):
    ours, theirs = make_pages(20, 50_000), make_pages(20, 90_000, seed=1)
    assert all(client.set(ours))
    with connect(site, shared=False) as other:
        assert all(other.get(ours, cuts=3) + other.set(theirs, cuts=2))
        assert all(client.get(theirs))
        assert other.clear() is None
        assert not any(client.exists(ours | theirs) + client.get(ours | theirs))
    assert all(client.set(ours) + client.get(ours))


def flip(raw, index):
    damaged = bytearray(raw)
    damaged[index] ^= 0x10
    return bytes(damaged)


def test_a_damaged_or_foreign_page_is_a_miss_and_can_be_stored_again(client):
    pages = make_pages(3, 8192)
    key, page = list(pages.items())[1]
    sound = sealed(key, page)
    assert all(client.set(pages))
    client.plant(key, sound)
    assert all(client.get(pages))
    damage = {
        "short": sound[:-1],
        "unsealed": page,
        "long": sound + b"\0",
        "torn": sound[:4096] + bytes(4096) + sound[8192:],
        "zeros": bytes(len(sound)),
        "another key's": sealed(key_of("another"), page),
        "another size": sealed(key, page[:4096]),
        "another version": sealed(key, page, version=2),
    }
    damage |= {f"flipped at {at}": flip(sound, at) for at in (0, 8191, -64, -56, -52, -48, -16, -1)}
    for name, raw in damage.items():
        client.plant(key, raw)
        assert client.get(pages) == [True, False, True], name
        assert all(client.set(pages) + client.get(pages)), name


def test_threads_may_write_and_read_the_same_pages_at_once(client):
    pages = make_pages(60, 40_000)
    requests = [client.request(call, pages) for call in ("set", "get") * 4]
    replies = client.call({"call": "together", "requests": requests})
    for request, hits in zip(requests[1::2], replies[1::2], strict=True):
        client.checked(request, hits, pages)
    assert all(client.get(pages))


def test_an_unknown_setting_is_refused_by_name(site):
    with pytest.raises(Refused, match="no setting colour"), connect(site, colour="red"):
        pass
