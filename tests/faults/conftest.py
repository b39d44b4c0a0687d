import importlib
import pkgutil

import pytest

import pulse_cli
from pulse_cli.formats.layout import BLOCK
from pulse_cli.formats.pages import PAGE
from pulse_cli.formats.stream import PART_BYTES

_SIZES = {"BLOCK": (BLOCK, 1024), "PAGE": (PAGE, 1024), "PART_BYTES": (PART_BYTES, 2048)}
_PACKAGES = "formats checkpoints stores patches streams replicas folders sync loco"


@pytest.fixture
def small_pieces(monkeypatch):
    """Blocks, pages and parts so small that a model of a few kB has several of each, and a sweep stays quick.

    Each module is imported first, since one that came later would keep the small sizes for other tests.
    """
    modules = [importlib.import_module("pulse_cli.workers")]
    for name in _PACKAGES.split():
        for found in pkgutil.iter_modules([f"{pulse_cli.__path__[0]}/{name}"], f"pulse_cli.{name}."):
            modules.append(importlib.import_module(found.name))
    for module in modules:
        for name, (real, small) in _SIZES.items():
            if vars(module).get(name) == real:
                monkeypatch.setattr(module, name, small)
