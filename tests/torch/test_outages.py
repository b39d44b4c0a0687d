"""Training goes on, whatever the store does."""

import multiprocessing
import signal
import threading
import tracemalloc

import pytest
import torch

import pulse_cli
from pulse_cli import ConflictError, PulseError, StoreError
from pulse_cli.stores.store import Store
from pulse_cli.torch import Publisher, Subscriber, outbox
from pulse_cli.weights.loading import Loader
from tests.support.cli import eventually
from tests.support.models import bits, nudge, tiny_llama
from tests.support.proxy import proxy_to


@pytest.fixture
def traffic(s3, s3_port, monkeypatch):
    monkeypatch.setenv("PULSE_STORE_RETRIES", "0")
    with proxy_to(s3_port) as traffic:
        monkeypatch.setenv("AWS_ENDPOINT_URL", traffic.url)
        yield traffic


def gate_puts(monkeypatch, is_gated):
    gate, put = threading.Event(), Store.put
    monkeypatch.setattr(
        Store, "put", lambda store, key, data: (not is_gated(key) or gate.wait(60)) and put(store, key, data)
    )
    return gate


def served_by(url, **which):
    with Subscriber(url) as reader:
        reader.sync(served := tiny_llama(1, torch.bfloat16), **which)
    return bits(served)


def test_the_newest_weights_follow_an_outage_without_another_call(s3, traffic, caplog):
    trainer = tiny_llama()
    with Publisher(s3, keep_going=True) as publisher:
        publisher.publish(trainer, 5).result()
        traffic.fault = lambda *_: 403
        futures = [publisher.publish(nudge(trainer), step, rewind=step == 1) for step in range(1, 5)]
        eventually(lambda: "trying again" in caplog.text)
        traffic.fault = lambda *_: None
        assert futures[-1].result(60).step == 4
        assert all(future.result(60).step >= step for step, future in enumerate(futures, 1))
    assert served_by(s3) == bits(trainer, cast=True)


def test_only_the_last_version_or_a_conflict_is_raised(s3, traffic):
    trainer = tiny_llama()
    with Publisher(s3, keep_going=True) as publisher:
        traffic.fault = lambda *_: 403
        for step in range(5):
            publisher.publish(nudge(trainer), step)
        with pytest.raises(StoreError):
            publisher.flush()
        traffic.fault = lambda *_: None
        publisher.publish(nudge(trainer), 5).result(60)
        assert served_by(s3) == bits(trainer, cast=True)
        publisher.publish(nudge(trainer), 3)
        with pytest.raises(ConflictError):
            publisher.flush()


def test_a_hundred_pending_steps_neither_wait_nor_pile_up(monkeypatch):
    weights = {"w": torch.randn(1 << 20).bfloat16()}
    with Publisher("stream", keep_going=True) as publisher:
        publisher.publish(weights, 0).result()
        gate = gate_puts(monkeypatch, lambda key: "patch" in key)
        tracemalloc.start()
        for step in range(1, 101):
            weights["w"][torch.randint(1 << 20, (20_000,))] *= -1
            publisher.publish(weights, step)
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        gate.set()
    assert held < 4 * weights["w"].nbytes + (8 << 20)  # the encoder's buffers aside; unmerged, they take 20 MB more
    assert pulse_cli.log("stream").versions[-1].step == 100
    Subscriber("stream").sync(served := {"w": torch.zeros(1 << 20).bfloat16()})
    assert bits(served) == bits(weights)


def test_the_trainers_callback_outlives_an_outage(s3, traffic):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from pulse_cli.torch import PublishCallback

    class Outage(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            traffic.fault = lambda *_: 503 if state.global_step < 6 else None

    model, rows = tiny_llama(), [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
    arguments = TrainingArguments("out", max_steps=6, use_cpu=True, report_to="none", save_strategy="no")
    traffic.fault = lambda *_: 503
    Trainer(model, arguments, train_dataset=rows, callbacks=[Outage(), PublishCallback(s3)]).train()
    assert served_by(s3, step=6) == bits(model, cast=True)


def test_an_anchor_delays_neither_publish_nor_the_next_version(monkeypatch):
    trainer, expected = tiny_llama(), []
    with Publisher("stream", anchor_every=2, max_pending=1) as publisher:
        publisher.publish(trainer, 1).result()
        gate, futures = gate_puts(monkeypatch, lambda key: "anchor" in key), []
        for step in range(2, 13):
            futures.append(publisher.publish(nudge(trainer), step))
            expected.append(bits(trainer, cast=True))
        eventually(lambda: pulse_cli.log("stream").versions[-1].step == 12)
        assert served_by("stream") == expected[-1]
        gate.set()
        publisher.flush()
        assert publisher.publish(nudge(trainer), 13).result().anchor_bytes  # the one that was owed
    assert [future.result().step for future in futures if future.result().anchor_bytes] == [3, 5, 7]
    assert pulse_cli.verify("stream", deep=True).head == 13


def test_an_anchor_that_fails_after_later_versions_is_made_up_for(monkeypatch):
    gate, put = threading.Event(), Store.put

    def fail_late(store, key, data):
        if "0004-anchor" in key and gate.wait(60):
            raise StoreError("down")
        put(store, key, data)

    monkeypatch.setattr(Store, "put", fail_late)
    trainer = tiny_llama()
    with Publisher("stream", anchor_every=3, keep_going=True) as publisher:
        for step in range(1, 6):
            future = publisher.publish(nudge(trainer), step)
            eventually(lambda step=step: step == 1 or pulse_cli.log("stream").versions[-1].step == step)
            if step != 4:
                future.result()
        gate.set()
        publisher.flush()
        assert publisher.publish(nudge(trainer), 6).result().anchor_bytes


def test_damage_to_the_hosts_copy_is_never_published():
    trainer = tiny_llama()
    with Publisher("stream") as publisher:
        publisher.publish(trainer, 0).result()
        publisher._sender._lanes.whole.base.committed.tensors()["model.norm.weight"].content.data[0] ^= 1
        publisher.publish(nudge(trainer), 1)
        with pytest.raises(PulseError, match="damaged"):
            publisher.flush()
        assert publisher.publish(trainer, 1).result().density < 0.02
    assert served_by("stream") == bits(trainer, cast=True)


def test_an_idle_sync_can_leave_the_weights_unread(monkeypatch):
    loads, load = [], Loader.plan
    monkeypatch.setattr(Loader, "plan", lambda *given: loads.append(1) or load(*given))
    trainer, served, other = tiny_llama(), tiny_llama(1, torch.bfloat16), tiny_llama(2, torch.bfloat16)
    with Publisher("stream") as publisher, Subscriber("stream") as reader:
        for _ in range(2):
            publisher.publish(nudge(trainer)).result()
            for _ in range(3):
                reader.sync(served, mend_drift=False)
        assert len(loads) == 2
        reader.sync(other, mend_drift=False)
    assert bits(served) == bits(other) == bits(trainer, cast=True)


@pytest.mark.parametrize("last_step", [1, 2])
def test_what_a_flush_gave_up_on_is_still_owed(s3, traffic, last_step):
    trainer = tiny_llama()
    with Publisher(s3, keep_going=True) as publisher:
        publisher.publish(trainer, 5).result()
        traffic.fault = lambda *_: 403
        publisher.publish(nudge(trainer), 1, rewind=True)
        for _ in range(2):
            with pytest.raises(StoreError):
                publisher.flush()
        traffic.fault = lambda *_: None
        if last_step == 2:
            publisher.publish(nudge(trainer), 2)
    assert [version.step for version in pulse_cli.log(s3).versions] == [5, last_step]
    assert served_by(s3) == bits(trainer, cast=True)


def out_of_memory(*_):
    raise MemoryError


def test_a_retry_that_runs_out_of_memory_leaves_no_flush_waiting(s3, traffic, monkeypatch):
    trainer = tiny_llama()
    with Publisher(s3, keep_going=True) as publisher:
        monkeypatch.setattr(outbox, "combined", out_of_memory)
        traffic.fault = lambda *_: 403
        assert isinstance(publisher.publish(trainer, 0).exception(60), MemoryError)
        with pytest.raises(MemoryError):
            publisher.flush()
        traffic.fault = lambda *_: None
        publisher.publish(nudge(trainer), 1)
    assert served_by(s3) == bits(trainer, cast=True)


def test_two_parts_of_one_flat_buffer_are_two_models():
    weights, flat = {"a": torch.ones(8).bfloat16(), "b": torch.ones(8).bfloat16()}, torch.zeros(16).bfloat16()
    with Publisher("stream") as publisher, Subscriber("stream") as reader:
        publisher.publish(weights).result()
        reader.sync({"a": flat[:8]}, mend_drift=False)
        reader.sync({"b": flat[8:]}, mend_drift=False)
    assert flat.eq(1).all()


def test_a_capture_that_the_sender_failed_to_take_is_not_lost(monkeypatch):
    trainer = tiny_llama()
    with Publisher("stream") as publisher:
        publisher.publish(trainer, 0).result()
        with monkeypatch.context() as patched:
            patched.setattr("pulse_cli.patches.tensor_changes.Changes.over", out_of_memory)
            publisher.publish(nudge(trainer), 1)
            with pytest.raises(MemoryError):
                publisher.flush()
        publisher.publish(nudge(trainer), 2)
    assert served_by("stream") == bits(trainer, cast=True)


def test_an_interrupted_flush_leaves_no_outage_for_publish_to_raise(monkeypatch, caplog):
    was_interrupted, put, trainer = threading.Event(), Store.put, tiny_llama()

    def interrupt_the_flush(store, key, data):
        if (
            publisher._sender._role._outbox._is_flushing
            and "trying again" in caplog.text
            and not was_interrupted.is_set()
        ):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            was_interrupted.wait(60)
        elif was_interrupted.is_set():
            return put(store, key, data)
        raise StoreError("down")

    monkeypatch.setattr(Store, "put", interrupt_the_flush)
    monkeypatch.setattr(outbox, "pauses", lambda _: iter([60, 0]))
    with Publisher("stream", keep_going=True) as publisher:
        future = publisher.publish(trainer, 0)
        eventually(lambda: "trying again" in caplog.text)
        with pytest.raises(KeyboardInterrupt):
            publisher.flush()
        was_interrupted.set()
        assert future.result(60).step == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_ends_while_an_upload_is_under_way(monkeypatch):
    gate = gate_puts(monkeypatch, lambda key: True)
    with Publisher("stream") as publisher:
        publisher.publish({"w": torch.zeros(8)})
        (worker := multiprocessing.get_context("fork").Process(target=int)).start()
        worker.join(30)
        code = worker.exitcode
        worker.kill()
        gate.set()
    assert code == 0
