"""Reports, metrics and local status, with real followers."""

import os
import shutil
import time
from pathlib import Path

import pytest
import urllib3
from prometheus_client.parser import text_string_to_metric_families

import pulse_cli
from tests.support.cli import eventually, pulse, pulse_json, running
from tests.support.dead_end import DEAD_END
from tests.support.files import contents, flip
from tests.support.servers import free_port, http_server, static_files


def get(port, route):
    try:
        return urllib3.request("GET", f"http://127.0.0.1:{port}/{route}", retries=False)
    except urllib3.exceptions.HTTPError:
        return None


def figures(port):
    families = text_string_to_metric_families(eventually(lambda: get(port, "metrics")).data.decode())
    return {" ".join([s.name, *s.labels.values()]): s.value for family in families for s in family.samples}


def by_name(url):
    return {worker.name: worker for worker in pulse_cli.workers(url).workers}


def test_a_trainer_bounds_the_staleness_of_its_workers(s3, steps):
    pulse_cli.push(steps[0], s3)
    assert "no worker reports" in pulse("workers", s3, "--max-lag", 0, code=1).stdout
    pulse_cli.tag(s3, "stable")
    follow = ["--follow", "--interval", "100ms"]
    hook = ["--on-update", "while test -e hold; do sleep 0.05; done"]
    with (
        running("pull", s3, "a", *follow, "--report", "a", *hook),
        running("pull", s3, "b", *follow, "--report", "b", "--tag", "stable") as second,
    ):
        eventually(lambda: len(by_name(s3)) == 2 and pulse_cli.workers(s3, max_lag=0).ready)
        Path("hold").touch()
        pulse_cli.push(steps[1], s3)
        eventually(lambda: by_name(s3)["a"].version == 2)
        assert "not within 0 versions: a" in pulse("workers", s3, "--wait", "1s", code=7).stderr
        a, b = pulse_json("workers", s3, "--max-lag", 1)["workers"]
        assert (a["name"], a["version"], a["step"], a["lag"], a["engines"][0]["version"]) == ("a", 2, 1, 1, 1)
        assert (b["version"], b["lag"], b["tag"], a["lag_seconds"] > 1) == (1, 0, "stable", True)
        assert pulse_cli.status(s3, "a", local=True).ready
        Path("hold").unlink()
        assert pulse_cli.workers(s3, max_lag=0, wait=60).ready

        second.kill()
        pulse_cli.tag(s3, "stable")
        eventually(lambda: by_name(s3)["b"].silent, pause=0.3)
        assert not by_name(s3)["a"].silent
        assert "silent" in pulse("workers", s3, "--max-lag", 0, code=1).stdout
        pulse("workers", s3, "--max-lag", 0, "--ignore-silent")


def test_reports_that_are_damaged_or_of_another_history_count_as_behind_until_they_expire(steps):
    pulse_cli.push(steps[0], "stream")
    for name in ("a", "b"):
        pulse_cli.pull("stream", name, report=name)
    flip("stream/workers/a.json")
    shutil.rmtree("stream/versions")
    pulse_cli.push(steps[1], "stream")
    assert [worker.lag for worker in pulse_cli.workers("stream").workers] == [None, None]
    assert not pulse_cli.workers("stream", max_lag=9).ready
    os.utime("stream/workers/a.json", (time.time() - 8 * 86400,) * 2)
    pulse_cli.prune("stream", keep_last=1)
    assert list(by_name("stream")) == ["b"]
    pulse("pull", "stream", "a", "--report", "../x", code=2)


def test_a_failed_report_stops_nothing(steps, tmp_path, caplog):
    pulse_cli.push(steps[0], "stream")
    with http_server(static_files(tmp_path)) as port:
        url = f"http://127.0.0.1:{port}/stream"
        pulse_cli.pull(url, "once", report="a")
        follower = pulse_cli.follow(url, "dest", report="b", interval=0.01)
        next(follower)
        eventually(lambda: "the report of b was not written" in caplog.text)
        pulse_cli.push(steps[1], "stream")
        assert next(follower).version == 2
        follower.close()
        pulse("workers", url, code=2)
    assert caplog.text.count("was not written") == 2


def test_a_followers_metrics_and_readiness_outlast_the_store(steps):
    port, check = free_port(), ["--check", "test $PULSE_STEP != 1", "--on-update", "test ! -e broken"]
    with running("pull", "stream", "dest", "--follow", "--interval", "50ms", "--metrics", f"127.0.0.1:{port}", *check):
        assert eventually(lambda: get(port, "healthz")).status == 200
        assert get(port, "readyz").status == 503
        eventually(lambda: figures(port)["pulse_failures_total missing"])
        size = pulse_cli.push(steps[0], "stream").anchor_bytes
        eventually(lambda: figures(port)["pulse_updates_total"] == 1)
        found = figures(port)
        assert (found["pulse_bytes_total"], found["pulse_lag_versions"], found["pulse_lag_seconds"]) == (size, 0, 0)
        assert found["pulse_phase_seconds_count download"] == 1

        pulse_cli.push(steps[1], "stream")
        eventually(lambda: figures(port)["pulse_failures_total check"] == 1)
        found, status = figures(port), pulse_cli.status("stream", "dest")
        assert (found["pulse_version"], found["pulse_lag_versions"], status.lag) == (1, 1, 1)
        assert min(found["pulse_lag_seconds"], status.lag_seconds) > 0
        Path("stream").rename("away")
        assert get(port, "readyz").status == 200
        assert pulse_json("status", "stream", "dest", "--local")["version"] == 1
        Path("away").rename("stream")

        Path("broken").touch()
        pulse_cli.push(steps[2], "stream")
        eventually(lambda: figures(port)["pulse_failures_total hook"])
        assert eventually(lambda: b"on-update failed" in get(port, "readyz").data)
        assert "in use" in pulse("pull", "stream", "x", "--follow", "--metrics", f"127.0.0.1:{port}", code=2).stderr


def test_a_watchers_metrics_show_a_save_that_waits(steps):
    port = free_port()
    (steps[4] / "model-00001-of-00002.safetensors").unlink()
    with running(
        "push", "ckpt", "stream", "--watch", "--interval", "50ms", "--settle", "0", "--metrics", f"127.0.0.1:{port}"
    ):
        eventually(lambda: figures(port)["pulse_step"] == 3)
        eventually(lambda: get(port, "readyz").status == 200)
        found = figures(port)
    assert (found["pulse_updates_total"], found["pulse_lag_versions"]) == (4, 1)
    assert found["pulse_bytes_total"] == sum(map(len, contents("stream/objects").values()))


def test_four_flags_can_come_from_variables(s3, s3_port, steps):
    trust, other = pulse_cli.keygen("my key").public_key_file, pulse_cli.keygen("other").public_key
    options = f'endpoint_url=http://127.0.0.1:{s3_port} \'config_kwargs={{"user_agent_extra": "a b"}}\''
    env = {"AWS_ENDPOINT_URL": f"http://{DEAD_END}", "PULSE_STORE_RETRIES": "0", "PULSE_STORAGE_OPTION": options}
    env |= {"PULSE_SIGN_KEY": Path("my key").read_text(), "PULSE_TRUST": f"'{trust}'", "PULSE_THREADS": "1"}
    env |= {"PULSE_STEP": "7", "PULSE_VERSION": "7", "PULSE_URL": "x"}  # as a hook has them
    assert pulse_json("push", steps[0], s3, env=env)["step"] == 0
    pulse("pull", s3, "dest", "--storage-option", "anon=false", env=env)
    pulse("pull", s3, "dest", env=env | {"PULSE_TRUST": other}, code=4)
    pulse("pull", s3, "dest", "--trust", other, env=env, code=4)
    assert not pulse("diff", *steps[:2], "-o", "1.pulse", env=env).stderr.count("warning")
    pulse("verify", "1.pulse", env=env)


@pytest.mark.parametrize(
    "env",
    [{"PULSE_THREADS": "none"}, {"PULSE_STORAGE_OPTION": "secret='hunter2"}, {"PULSE_SIGN_KEY": "-----BEGIN hunter2"}],
)
def test_a_bad_variable_is_refused_and_no_secret_is_shown(steps, env):
    assert "hunter2" not in pulse("push", steps[0], "stream", env=env, code=2).stderr
