"""A store call that never returns holds up no request, no detach and no shutdown."""

from pathlib import Path

import pytest
from support import server
from support.stores import Site, build_plugin
from test_store_sharing import STEM, ask, replica

STORAGE = "/hicache/storage-backend"


@pytest.fixture
def site(tmp_path):
    library = build_plugin(tmp_path, Path(__file__).with_name("stalling_store.c"))
    return Site("dynamic", {"library": library, "options": {"folder": str(tmp_path)}})


def host_tokens(running):
    lines = running.get("/metrics").text.splitlines()
    return next(float(line.split()[-1]) for line in lines if "host_used_tokens{" in line)


def test_a_stalled_read_is_given_up_and_its_pages_are_kept_aside_until_it_returns(site, tmp_path):
    with replica(site, "--enable-metrics", call_timeout=1) as running:
        cold = ask(running, "salt")
        warm = ask(running, "salt")
        server.eventually(lambda: len([*tmp_path.glob("sapwood-*")]) >= STEM // 16)
        running.flush()
        (tmp_path / "read").touch()
        assert ask(running, "salt") == cold
        assert "gave up a call" in running.log()
        running.flush()
        server.eventually(lambda: host_tokens(running) == STEM)

        (tmp_path / "read").unlink()
        server.eventually(lambda: host_tokens(running) == 0)
        assert ask(running, "salt") == ({"storage": STEM}, *warm[1:])

        (tmp_path / "clear").touch()
        assert running.post(f"{STORAGE}/clear").status_code == 503


def test_a_store_with_a_stalled_write_is_detached_and_the_server_ends(site, tmp_path):
    (tmp_path / "write").touch()
    with replica(site, call_timeout=3600) as running:
        ask(running, "salt")
        server.eventually((tmp_path / "stalled").exists)
        assert running.http.delete(STORAGE).status_code == 200
        assert ask(running, "salt")[0] == {"device": STEM}


def test_a_server_ends_during_a_stalled_write(site, tmp_path):
    (tmp_path / "write").touch()
    with replica(site, call_timeout=3600) as running:
        ask(running, "salt")
        server.eventually((tmp_path / "stalled").exists)
