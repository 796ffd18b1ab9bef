"""Puts this folder on the import path, and shows a server's log next to a test that fails."""

import pytest

pytest.register_assert_rewrite("support")

from support.server import Server  # noqa: E402
from support.stores import is_isolated  # noqa: E402


def pytest_collection_modifyitems(items):
    """Tests marked `isolated` run only where `rerun_isolated` has made them a network namespace."""
    items[:] = [item for item in items if is_isolated() or not item.get_closest_marker("isolated")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and report.when == "call":
        for value in getattr(item, "funcargs", {}).values():
            if isinstance(value, Server):
                report.sections.append(("server log", value.log()[-4000:]))
    return report
