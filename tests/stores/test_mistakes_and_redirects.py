"""A mistyped URL is written nowhere, and a credential goes to its own origin alone."""

import http.server
from pathlib import Path

import pytest

import pulse_cli
from pulse_cli import InputError
from pulse_cli.engines.client import Client, RequestError
from pulse_cli.stores.http import _origin
from pulse_cli.stores.opening import open_store
from pulse_cli.stores.urls import check_is_plain
from tests.support.files import contents
from tests.support.servers import http_server

MISTYPED = ["s3:/b/run", Path("s3://b/run"), "r2:b", "me@host:run", "my-remote:b", "s3//b", " s3://b", "out/s3:/b"]


@pytest.mark.parametrize("place", MISTYPED)
def test_a_mistyped_url_is_refused(place):
    with pytest.raises(InputError, match="neither a URL"):
        check_is_plain(place)


@pytest.mark.parametrize("place", ["./r2:x", "runs/a:b", "run-12:30", "2026-01-01T12:30:00/run"])
def test_a_local_path_may_have_a_colon(steps, place):
    url = pulse_cli.push(steps[0], f"{place}/stream").url
    pulse_cli.pull(url, f"{place}/dest")
    assert contents(f"{place}/dest") == contents(steps[0])


def test_no_verb_writes_to_a_mistyped_url(steps):
    pulse_cli.push(steps[0], "stream")
    pulse_cli.diff(steps[0], steps[1], "patch")
    pulse_cli.loco_init(steps[0], "run", trainers=["a"])
    for verb in (
        lambda place: pulse_cli.push(steps[0], place),
        lambda place: pulse_cli.diff(steps[0], steps[1], place),
        lambda place: pulse_cli.apply(steps[0], "patch", place),
        lambda place: pulse_cli.pull("stream", place),
        lambda place: pulse_cli.mirror("stream", place),
        lambda place: pulse_cli.loco_pull("run", place),
        lambda place: pulse_cli.loco_pull("run", "dest", trainer="a", state=place),
        lambda place: pulse_cli.stats(steps[:2], plot=place),
    ):
        with pytest.raises(InputError, match="neither a URL"):
            verb("r2:bucket/x.png")
    with pytest.raises(InputError, match="a local path is needed"):
        pulse_cli.loco_pull("run", "memory://dest")
    assert not list(Path().glob("*:*"))


def recording(seen, redirects):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen[self.path] = {name for name in ("Authorization", "X-Api-Key") if name in self.headers}
            self.send_response(302 if self.path in redirects else 200)
            self.send_header("Location", redirects.get(self.path, ""))
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(b"{}")

    return Handler


def test_no_credential_leaves_its_origin(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("PULSE_ENGINE_KEY", "made-up")
    seen, redirects = {}, {"/first": "/moved"}
    with http_server(recording(seen, redirects)) as own, http_server(recording(seen, redirects)) as other:
        redirects |= {"/moved": f"http://127.0.0.1:{other}/away", "/away": "/last"}
        with open_store(f"http://me:made-up@127.0.0.1:{own}", {"headers": {"X-Api-Key": "made-up"}}) as store:
            assert b"".join(store.chunks("first")) == b"{}"
        both = {"Authorization", "X-Api-Key"}
        assert seen == {"/first": both, "/moved": both, "/away": set(), "/last": set()}

        seen.clear()
        with pytest.raises(RequestError, match="302"):
            Client(f"http://127.0.0.1:{own}").get("/moved")
        assert seen == {"/moved": {"Authorization"}}


def test_the_scheme_is_part_of_the_origin():
    assert _origin("https://127.0.0.1/a") == _origin("https://127.0.0.1:443/b") != _origin("http://127.0.0.1:443/a")
