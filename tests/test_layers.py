import ast
import graphlib

import pytest

from tests.support.files import ROOT

# From the bottom up. A module may import from its own line, and from those above it.
LAYERS = [
    "kernels",
    "formats",
    "waiting disk staging pools",
    "checkpoints",
    "saves",
    "stores",
    "ledger",
    "patches",
    "weights",
    "streams",
    "replicas",
    "folders",
    "inputs",
    "files engines",
    "fleet",
    "sync",
    "loco analysis",
    "maintenance torch",
    "plugins",
    "commands __init__ __main__",
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
SOURCES = sorted({file.resolve() for top in ("pulse_cli", "kernels", "formats") for file in (ROOT / top).rglob("*.py")})


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name).split(".") for alias in node.names)


def test_imports_point_down_and_the_lowest_layers_do_no_io():
    for file in SOURCES:
        own = next(part for part in file.relative_to(ROOT).with_suffix("").parts if part != "pulse_cli")
        for top, name, *_ in ([*parts, ""] for parts in imports_of(file)):
            if top == "pulse_cli":
                assert LEVELS.get(name, LEVELS["commands"]) <= LEVELS[own], f"{file} imports {name}"
            if own in ("kernels", "formats"):
                assert top not in ("pathlib", "shutil", "tempfile", "socket", "fsspec", "urllib3"), file
            if top in ("typer", "rich"):
                assert own == "commands", file


@pytest.mark.parametrize("module", ["pulse_cli", "pulse_cli.torch"])
def test_every_public_name_exists_and_is_documented(module):
    package, manual = pytest.importorskip(module), (ROOT / "docs/library.md").read_text()
    for name in package.__all__:
        assert getattr(package, name).__name__ == name
        assert f"`{name}`" in manual


def test_no_imports_run_in_a_circle():
    modules = {("pulse_cli", *file.relative_to(ROOT).with_suffix("").parts): file for file in SOURCES}
    modules = {name[1:] if name[1] == "pulse_cli" else name: file for name, file in modules.items()}
    graph = {
        name: {other for parts in imports_of(file) for other in (tuple(parts), tuple(parts[:-1])) if other in modules}
        for name, file in modules.items()
    }
    packages = {name[1]: set() for name in graph}
    for name, others in graph.items():
        packages[name[1]] |= {other[1] for other in others} - {name[1]}
    assert sum(map(len, graph.values())) > len(graph)
    for edges in (graph, packages):
        graphlib.TopologicalSorter(edges).prepare()  # raises CycleError
