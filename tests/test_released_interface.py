"""What a release promised to its callers stays, and messages suit the caller that reads them."""

import ast
import re

import pytest

from tests.golden import interface
from tests.support.files import ROOT


def test_every_released_name_argument_flag_exit_code_and_json_field_is_still_there():
    pytest.importorskip("transformers")
    listings = sorted((ROOT / "tests/golden").glob("interface-*.txt"))
    released = {line for listing in listings for line in listing.read_text().splitlines()}
    assert released
    assert sorted(released - interface.facts()) == []


def texts_in(file):
    """Every string but docstrings."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = [node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    return [node.value for node in constants if isinstance(node.value, str)]


def test_no_message_of_the_library_spells_out_a_flag():
    """A Python caller has keyword arguments, so messages use `formats.wording.option`."""
    flag = re.compile(r"--\w[\w-]*")
    our_flags = set(flag.findall("\n".join(interface.flag_facts())))
    sources = [file for top in ("pulse_cli", "formats") for file in (ROOT / top).rglob("*.py")]
    library = [file for file in sources if not file.is_relative_to(ROOT / "pulse_cli/commands")]
    offending = [
        (file.name, text) for file in library for text in texts_in(file) if our_flags & set(flag.findall(text))
    ]
    assert "--force" in our_flags
    assert offending == []
