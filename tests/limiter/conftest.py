import pytest

from support.limiter import avoid_window_boundary, create_certificate
from support.redis_server import RedisServer


@pytest.fixture(autouse=True)
def _stay_in_one_window():
    avoid_window_boundary()


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    return create_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server
