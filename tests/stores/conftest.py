import pytest

from tests.support.proxy import proxy_to
from tests.support.servers import http_server, static_files


@pytest.fixture
def web(tmp_path):
    """The test's folder on a web server, behind a proxy that misbehaves on demand."""
    with http_server(static_files(tmp_path)) as port, proxy_to(port) as traffic:
        yield traffic
