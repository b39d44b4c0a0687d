import sys

import pytest

import pulse_cli
from pulse_cli.formats.layout import BLOCK
from pulse_cli.formats.pages import PAGE
from pulse_cli.formats.stream import PART_BYTES

_SIZES = {"BLOCK": (BLOCK, 1024), "PAGE": (PAGE, 1024), "PART_BYTES": (PART_BYTES, 2048)}


@pytest.fixture
def small_pieces(monkeypatch):
    """Blocks, pages and parts so small that a model of a few kB has several of each."""
    for name in pulse_cli.__all__:  # a module that was imported later would keep these sizes for other tests
        getattr(pulse_cli, name)
    for module in [module for name, module in sys.modules.items() if name.startswith("pulse_cli.")]:
        for name, (real, small) in _SIZES.items():
            if vars(module).get(name) == real:
                monkeypatch.setattr(module, name, small)
