import pytest
from support.stores import open_site

pytest.register_assert_rewrite("store_client")


@pytest.fixture
def site(backend, tmp_path):
    with open_site(backend, tmp_path) as opened:
        yield opened
