import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import pulse_cli
from tests.support.engines import serving, weights_in
from tests.support.models import bits
from tests.support.sglang_stand_in import ADMIN_KEY, SglangStandIn
from tests.support.vllm_stand_in import VllmStandIn

STAND_INS = {"vllm": VllmStandIn, "sglang": SglangStandIn}
SPARSE_KINDS = [f"{kind}-sparse" for kind in STAND_INS]


@pytest.fixture(params=[*STAND_INS, *SPARSE_KINDS])
def kind(request):
    return request.param


@pytest.fixture(params=SPARSE_KINDS)
def sparse_kind(request):
    return request.param


@pytest.fixture
def start(steps, monkeypatch):
    """Starts a stand-in, by default on the last of the steps."""
    monkeypatch.setenv("PULSE_ENGINE_ADMIN_KEY", ADMIN_KEY)
    with contextlib.ExitStack() as stack:

        def start(kind, folder=steps[-1]):
            engine = stack.enter_context(serving(STAND_INS[kind.removesuffix("-sparse")](folder)))
            engine.spec = f"{kind}={engine.url}"
            engine.serves = lambda folder: bits(engine.weights) == bits(weights_in(folder)) and not engine.is_paused
            engine.pull = lambda url="stream", dest="dest", **more: pulse_cli.pull(
                url, dest, engines=engine.spec, **more
            )
            return engine

        yield start


@pytest.fixture
def engine(start, kind):
    return start(kind)


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr("pulse_cli.folders.hook_runner._FIRST_PAUSE", 0.001)


@pytest.fixture
def following():
    @contextlib.contextmanager
    def following(*places, **options):
        stop = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            follower = pool.submit(list, pulse_cli.follow(*places, interval=0.02, stop=stop, **options))
            try:
                yield
            finally:
                stop.set()
            follower.result()

    return following
