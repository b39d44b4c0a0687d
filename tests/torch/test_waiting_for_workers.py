"""A wait that must not end is given no time, so it looks once and says what it lacks."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pulse_cli
from pulse_cli import ConflictError, InputError, TimedOutError
from pulse_cli.replicas.version_writer import VersionWriter
from pulse_cli.torch import Publisher


def weights(value):
    return {"weight": torch.full((64, 64), float(value))}


def serve(name, **options):
    pulse_cli.pull("stream", name, report=name, **options)


def assert_waits(publisher, reason, *step, **options):
    with pytest.raises(TimedOutError, match=reason):
        publisher.wait_until_served(*step, timeout=0, **options)


@pytest.fixture
def publisher():
    with Publisher("stream", timeout=60) as publisher:
        publisher.publish(weights(1), 1).result()
        yield publisher


@pytest.fixture
def uploads(publisher, monkeypatch):
    """Uploads go on only while it is set."""
    allowed, publish = threading.Event(), VersionWriter.publish
    monkeypatch.setattr(VersionWriter, "publish", lambda *given: allowed.wait(60) and publish(*given))
    yield allowed
    allowed.set()


def test_it_needs_enough_workers_and_all_of_them_on_the_step(publisher):
    assert_waits(publisher, "no worker reports", 1)
    serve("a")
    assert_waits(publisher, "only 1 of 2 workers: a", 1, workers=2)
    assert pulse_cli.workers("stream", count=2).reason == "only 1 of 2 workers: a"
    serve("b")
    assert pulse_cli.workers("stream", count=2).ready
    publisher.publish(weights(2), 2).result()
    serve("a")
    assert_waits(publisher, "not serving step 2: b")
    serve("b")
    pulse_cli.tag("stream", "stable", step=1)
    serve("c", tag="stable")
    assert [worker.step for worker in publisher.wait_until_served(2, workers=2).workers] == [2, 2]


@pytest.mark.parametrize("max_lag", [0, 3])
def test_the_same_step_of_an_abandoned_run_does_not_count(publisher, uploads, max_lag):
    serve("a")
    upload = publisher.publish(weights(9), 1, rewind=True)
    assert_waits(publisher, "the upload", 1, max_lag=max_lag)
    uploads.set()
    upload.result()
    assert_waits(publisher, ": a", 1, max_lag=max_lag)
    serve("a")
    assert publisher.wait_until_served(1, max_lag=max_lag).head == 2


def test_the_same_step_of_another_publisher_does_not_count(publisher):
    with Publisher("stream") as other:
        other.publish(weights(9), 1, rewind=True)
    serve("a")
    assert_waits(publisher, "another publisher has replaced step 1", 1)


def test_a_lag_counts_steps_and_waits_for_no_later_upload(publisher, uploads):
    serve("a")
    upload = publisher.publish(weights(2), 4)
    assert publisher.wait_until_served(4, max_lag=3).head_step == 1
    uploads.set()
    upload.result()
    assert_waits(publisher, "not serving a step from 2 to 4: a", 4, max_lag=2)


@pytest.mark.parametrize("keep_going", [False, True])
def test_a_refused_step_is_raised_and_not_waited_for(keep_going):
    with Publisher("stream", keep_going=keep_going, timeout=60) as publisher:
        with pytest.raises(InputError, match="has not published"):
            publisher.wait_until_served(1)
        publisher.publish(weights(1), 1)
        publisher.publish(weights("nan"), 2)
        with pytest.raises(InputError, match="NaN"):
            publisher.wait_until_served(2)
        publisher.publish(weights(3), 3)


@pytest.mark.parametrize("step", [None, 1])
def test_the_version_before_never_passes_for_one_that_failed(publisher, step):
    serve("a")
    publisher.publish(weights(2), 1)
    for _ in range(2):
        with pytest.raises(ConflictError):
            publisher.wait_until_served(step)
    publisher.publish(weights(2), 2).result()
    serve("a")
    assert publisher.wait_until_served().head_step == 2


def test_max_lag_holds_a_trainer_back(publisher):
    serve("a")
    with Publisher("stream", max_lag=1, timeout=60) as trainer, ThreadPoolExecutor(1) as pool:
        trainer.publish(weights(2), 2)
        held = pool.submit(trainer.publish, weights(3), 3)
        pulse_cli.pull("stream", "elsewhere", step=3, wait=60)
        with pytest.raises(TimeoutError):
            held.result(0.3)
        serve("a", step=2)
        assert held.result().result().step == 3


@pytest.mark.parametrize("option", [{"workers": 0}, {"max_lag": -1}, {"timeout": float("nan")}])
def test_bad_options_are_refused(publisher, option):
    with pytest.raises(InputError, match=next(iter(option))):
        Publisher("stream", **option)
    with pytest.raises(InputError, match=next(iter(option))):
        publisher.wait_until_served(1, **option)
