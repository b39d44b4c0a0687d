"""What each kind of service does in its own way."""

import base64
import re
import uuid
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import fsspec
import pytest
from google.oauth2.credentials import Credentials

import pulse_cli
from pulse_cli import InputError, StoreError
from pulse_cli.formats.stream import Version
from pulse_cli.ledger.ledger import Ledger
from pulse_cli.stores.opening import open_store
from tests.support.files import contents
from tests.support.link import link_to
from tests.support.proxy import Reply, proxy_to
from tests.support.servers import free_port


@pytest.fixture(autouse=True)
def no_way_out(monkeypatch):
    """Whatever a library asks of its cloud ends at a closed port."""
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{free_port()}")


@pytest.fixture
def gcs(gcs_options):
    with proxy_to(urlsplit(gcs_options["endpoint_url"]).port) as traffic:
        traffic.root = f"gs://bucket/{uuid.uuid4().hex}"
        traffic.options = gcs_options | {"endpoint_url": traffic.url}
        yield traffic


@pytest.fixture
def set_proxy(monkeypatch):
    for name in ("no_proxy", "NO_PROXY", "HTTP_PROXY"):
        monkeypatch.delenv(name, raising=False)
    return lambda proxy: monkeypatch.setenv("http_proxy", proxy)


def refusal(request, match):
    """It is of the public class, and so not retried as an outage."""
    with pytest.raises(StoreError, match=match) as raised:
        request()
    assert type(raised.value) is StoreError


def google(status, message):
    return Reply(status, {"error": {"code": status, "message": message}})


@pytest.mark.parametrize(("status", "code"), [(403, "InvalidAccessKeyId"), (400, "ExpiredToken")])
def test_s3_keys_are_read_anew_after_a_refusal(status, code, web, monkeypatch):
    def rotate_to(key):
        Path("keys").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=dummy\n")
        denial = Reply(status, f"<Error><Code>{code}</Code></Error>")
        web.fault = lambda *_: Reply(200, "value") if f"={key}/" in web.headers["Authorization"] else denial

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "keys")
    rotate_to("first")
    with open_store("s3://bucket", {"endpoint_url": web.url, "requester_pays": True}) as store:
        assert store.get("key") == b"value"
        rotate_to("second")
        assert store.size("key") == 5
        rotate_to("third")
        assert store.get("key") == b"value"
        assert web.headers["x-amz-request-payer"] == "requester"


def test_a_small_put_to_s3_takes_one_round_trip(s3, s3_port):
    with link_to(s3_port, 0) as link, open_store(s3, {"endpoint_url": f"http://127.0.0.1:{link.port}"}) as store:
        store.put("key", b"value")
        assert link.round_trips == 1


def test_gcs_credentials_are_read_anew_after_a_refusal(web, monkeypatch):
    def log_in(holder, method=None):  # gcsfs would take any real kind of credential to Google
        holder.credentials = Credentials(Path("token").read_text())

    def rotate_to(token):
        Path("token").write_text(token)
        web.fault = lambda *_: Reply(200, "value") if token in web.headers["Authorization"] else google(401, "expired")

    monkeypatch.setattr("gcsfs.credentials.GoogleCredentials.connect", log_in)
    rotate_to("first")
    with open_store("gs://bucket", {"endpoint_url": web.url, "token": "anon"}) as store:
        assert store.get("key") == b"value"
        rotate_to("second")
        assert store.get("key") == b"value"


def test_gcs_readers_never_list(gcs, steps):
    pulse_cli.push(steps[0], gcs.root, storage_options=gcs.options)
    gcs.requests.clear()
    pulse_cli.pull(gcs.root, "dest", storage_options=gcs.options)
    with pytest.raises(InputError, match="no stream"):
        pulse_cli.pull(f"{gcs.root}/absent", "other", storage_options=gcs.options)
    assert contents("dest") == contents(steps[0])
    assert not [path for _, path, _ in gcs.requests if re.search(r"/o/?(\?|$)", path)]


def test_gcs_names_a_policy_and_a_missing_bucket(gcs):
    with open_store(gcs.root, gcs.options) as store:
        gcs.fault = lambda *_: google(412, "Request violates constraint 'constraints/gcp.restrictNonCmekServices'")
        refusal(lambda: store.put("key", b""), "restrictNonCmek")
        refusal(lambda: store.create("key", b""), "restrictNonCmek")
        gcs.fault = lambda *_: Reply(404, "The specified bucket does not exist.")
        refusal(lambda: store.get("key"), "bucket does not exist")


def test_the_hint_gets_one_attempt(gcs):
    gcs.fault = lambda *_: google(429, "one write a second")
    with open_store(gcs.root, gcs.options) as store:
        Ledger(store, "versions", Version).hint(3)
    assert len(gcs.requests) == 1


def test_gcs_goes_through_a_proxy(gcs, set_proxy):
    set_proxy(gcs.url)
    with open_store(gcs.root, gcs.options | {"endpoint_url": f"http://127.0.0.1:{free_port()}"}) as store:
        assert store.get("key") is None
    assert gcs.requests


@pytest.mark.parametrize("scheme", ["", "http://"])
def test_an_http_proxy_gets_its_login(scheme, web, set_proxy):
    Path("key").write_text("value")
    set_proxy(web.url.replace("http://", f"{scheme}me:hunter%4022@"))
    with open_store(f"http://127.0.0.1:{free_port()}") as store:
        assert store.get("key") == b"value"
        assert web.headers["Proxy-Authorization"] == "Basic " + base64.b64encode(b"me:hunter@22").decode()
        web.fault = lambda *_: 407
        refusal(lambda: store.get("key"), "access denied")


def test_the_url_of_a_patch_is_sent_as_it_is_written(web, steps):
    Path("a").mkdir()
    written = pulse_cli.diff(steps[0], steps[1], "a/b+c d.pulse")
    assert pulse_cli.inspect(f"{web.url}/a%2Fb+c%20d.pulse?alt=media") == written
    assert {path for _, path, _ in web.requests} == {"/a%2Fb+c%20d.pulse?alt=media"}


@pytest.mark.parametrize("status", [412, 501])
@pytest.mark.parametrize("kind", ["http", "s3"])
def test_no_answer_escapes_as_a_private_exception(kind, status, web):
    web.fault = lambda *_: status
    with open_store(*((web.url,) if kind == "http" else ("s3://bucket", {"endpoint_url": web.url}))) as store:
        refusal(lambda: store.get("key"), "cannot use")
        refusal(lambda: store.size("key"), "cannot use")
        refusal(lambda: list(store.chunks("key")), "cannot use")
        if kind == "s3":
            refusal(lambda: store.put("key", b""), "cannot use")
            refusal(lambda: store.delete("key"), "cannot use")
            refusal(store.folders, "cannot use")


def test_a_bad_header_is_bad_input_and_is_not_shown(web):
    with pytest.raises(InputError) as raised:
        pulse_cli.log(web.url, storage_options={"headers": {"Authorization": "Bearer hunter22\n"}})
    assert "hunter22" not in str(raised.value)


def test_a_reader_of_the_hub_sees_new_versions(web, steps):
    pytest.importorskip("huggingface_hub")

    def hub(_, url):
        path = unquote(urlsplit(url).path)
        if "/absent" in path:
            return Reply(404, X_Error_Code="RepoNotFound")
        if "/resolve/main/" in path:
            first, last = map(int, re.findall(r"\d+", web.headers["Range"]))
            return Reply(206, Path("repo", path.partition("/main/")[2]).read_bytes()[first : last + 1])
        if "/paths-info/main" in path:  # older clients ask this before they read
            files = Path("repo").glob(parse_qs(web.body.decode())["paths"][0])
        elif "/tree/main" in path:
            files = Path("repo", path.partition("/main")[2].lstrip("/")).glob("*")
        else:
            return Reply(200, {"id": "team/model"})
        entries = [
            {"type": "file", "path": str(file.relative_to("repo")), "size": file.stat().st_size, "oid": "0"}
            for file in files
        ]
        return Reply(200, entries) if entries else Reply(404, X_Error_Code="EntryNotFound")

    web.fault, options = hub, {"endpoint": web.url, "token": False}
    follower = pulse_cli.follow("hf://team/model", "dest", storage_options=options)
    with open_store("hf://team/model", options) as store:
        for number, step in enumerate(steps[:2], 1):
            assert store.get(key := f"versions/{number:010}.json") is None
            pulse_cli.push(step, "repo")
            assert store.get(key) == Path("repo", key).read_bytes()
            assert next(follower).version == number
    assert contents("dest") == contents(steps[1])
    refusal(lambda: pulse_cli.log("hf://team/absent", storage_options=options), "does not exist")


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [(403, "AuthorizationFailure", "access denied"), (404, "ContainerNotFound", "does not exist"), (404, "Blob", None)],
)
def test_errors_in_the_shape_of_azures(status, code, message):
    class Blobs(fsspec.AbstractFileSystem):
        def cat_file(self, *_, **__):
            answer = type("HttpResponseError", (Exception,), {"status_code": status, "error_code": code})()
            if status == 404:
                raise FileNotFoundError from answer
            raise answer

    fsspec.register_implementation("blobs", Blobs, clobber=True)
    with open_store("blobs://container") as store:
        if message:
            refusal(lambda: store.get("key"), message)
        else:
            assert store.get("key") is None


@pytest.mark.parametrize("size", [0, 128 << 10, (128 << 10) + 1])
def test_an_object_that_ends_with_a_range(size, gcs):
    def past_the_end(*_):
        return Reply(416) if int(re.search(r"\d+", gcs.headers["Range"])[0]) >= size else None

    with open_store(gcs.root, gcs.options) as store:
        store.put("key", b"x" * size)
        gcs.fault = past_the_end
        assert store.get("key", size) == b"x" * size
