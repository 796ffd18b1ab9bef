"""The back ends that depend on another program, which may be absent, slow, dead or back again."""

import os
import select
import signal
import subprocess
from pathlib import Path

import pytest
from store_client import Refused, connect, make_pages, sealed
from support.server import eventually
from support.stores import MOONCAKE, NIXL, Site, build_plugin, redis_server, rerun_isolated

servers = pytest.mark.parametrize("backend", ["redis", MOONCAKE])
only_redis = pytest.mark.parametrize("backend", ["redis"])
only_mooncake = pytest.mark.parametrize("backend", [MOONCAKE])
PAGES = make_pages(8, 300_000)


def redis(site, *words):
    words = ["redis-cli", "-h", "127.0.0.1", "-p", str(site.daemon.port), *words]
    return subprocess.run(words, capture_output=True, check=True).stdout.removesuffix(b"\n")


def side_process(client):
    tasks = Path(f"/proc/{client.process.pid}/task")
    (child,) = " ".join(path.read_text() for path in tasks.glob("*/children")).split()
    return int(child)


def recovers(client):
    return eventually(lambda: all(client.set(PAGES) + client.get(PAGES)))


def test_the_back_ends_that_need_a_network_namespace():
    rerun_isolated(__file__)


@servers
def test_a_server_may_die_and_come_back(site):
    with connect(site, timeout=1) as client:
        assert recovers(client)
        site.daemon.kill()
        assert not any(client.get(PAGES) + client.exists(PAGES) + client.set(PAGES))
        site.daemon.start()
        assert recovers(client)


@servers
def test_a_server_that_hangs_gives_misses_and_its_late_answers_go_nowhere(site):
    with connect(site, timeout=1) as client:
        assert recovers(client)
        site.daemon.process.send_signal(signal.SIGSTOP)
        os.waitpid(site.daemon.process.pid, os.WUNTRACED)
        assert not any(client.get(PAGES))
        blank = bytes(3_000_000)
        client.pool[: len(blank)] = blank
        site.daemon.process.send_signal(signal.SIGCONT)
        eventually(lambda: client.clear() is None)
        untouched = client.pool[: len(blank)] == blank
        assert untouched and recovers(client)


@servers
def test_an_absent_server_is_refused(site):
    site.daemon.kill()
    limit = {"start_timeout": 2} if site.backend == "mooncake" else {}
    reason = f"127.0.0.1:{site.daemon.port}|did not answer"
    with pytest.raises(Refused, match=reason), connect(site, **limit):
        pass


@servers
def test_clearing_keeps_to_its_key_prefix(site):
    with connect(site, key_prefix="a:") as one, connect(site) as two:
        assert all(one.set(PAGES)) and not any(two.exists(PAGES))
        assert two.clear() is None
        assert all(one.get(PAGES))
    with pytest.raises(Refused, match="key_prefix"), connect(site, key_prefix="*"):
        pass


@only_redis
def test_redis_holds_version_1_under_its_documented_name(site):
    ((key, page),) = make_pages(1, 500).items()
    name = f"sapwood-v1:{key.hex()}"
    with connect(site, db=3, ttl=1000) as client:
        assert client.set({key: page}) == [True]
        assert redis(site, "-n", "3", "GET", name) == sealed(key, page)
        assert 0 < int(redis(site, "-n", "3", "TTL", name)) <= 1000
        redis(site, "-n", "3", "DEL", name)
        redis(site, "-n", "3", "LPUSH", name, "a list")
        assert client.get({key: page}) + client.set({key: page}) == [False, True]
        assert client.get({key: page}) == [True]


@only_redis
def test_a_full_redis_still_serves_what_it_has(site):
    with connect(site) as client:
        assert all(client.set(PAGES))
        redis(site, "CONFIG", "SET", "maxmemory", "1mb")
        assert client.set(make_pages(2, 1000, seed=1)) == [False, False]
        assert all(client.get(PAGES))


def test_redis_takes_a_password_and_a_socket(tmp_path):
    with redis_server(tmp_path, "--requirepass", "secret", "--unixsocket", "socket"):
        site = Site("redis", {"socket_path": str(tmp_path / "socket"), "timeout": 60})
        for user in ("", "default"):
            with connect(site, username=user, password="secret") as client:
                assert all(client.set(PAGES) + client.get(PAGES))
        for password, reason in (("", "NOAUTH"), ("wrong", "WRONGPASS")):
            with pytest.raises(Refused, match=reason), connect(site, password=password):
                pass


@only_mooncake
def test_the_side_process_maps_the_pool_is_restarted_and_ends_with_its_server(site):
    with connect(site) as lender, connect(site, global_segment_size=0) as client:
        assert all(lender.set(PAGES) + client.get(PAGES))
        first = side_process(client)
        assert "memfd:pool" in Path(f"/proc/{first}/maps").read_text()
        os.kill(first, signal.SIGKILL)
        eventually(lambda: all(client.get(PAGES)) and side_process(client) != first)
        second = os.pidfd_open(side_process(client))
        client.process.kill()
        client.process.wait()
        assert select.select([second], [], [], 120)[0]
        os.close(second)


@pytest.mark.parametrize("backend", ["dynamic", NIXL, MOONCAKE])
def test_a_missing_library_or_interpreter_is_named(site, tmp_path):
    setting = "python" if site.backend == "mooncake" else "library"
    with pytest.raises(Refused, match="absent"), connect(site, **{setting: f"{tmp_path}/absent"}):
        pass


@pytest.mark.parametrize("backend", [NIXL])
def test_nixl_refuses_a_plugin_that_is_not_for_files(site):
    with pytest.raises(Refused, match="not UCX"), connect(site, plugin="UCX"):
        pass


@pytest.mark.parametrize(
    ("fields", "reason"),
    [(".version = 2", "version 2 of the interface"), (".version = 1", "null"), (None, "symbol")],
)
def test_a_library_with_another_interface_is_refused(tmp_path, fields, reason):
    source = tmp_path / "other.c"
    entry = f"""const sapwood_store_interface* sapwood_store(void) {{
      static const sapwood_store_interface functions = {{{fields}}};
      return &functions;
    }}"""
    source.write_text('#include "plugin.h"\n' + (entry if fields else ""))
    site = Site("dynamic", {"library": build_plugin(tmp_path, source)})
    with pytest.raises(Refused, match=reason), connect(site):
        pass


@pytest.mark.parametrize("backend", ["dynamic"])
def test_a_librarys_own_error_reaches_the_user(site):
    with pytest.raises(Refused, match="options must be"), connect(site, options={}):
        pass
