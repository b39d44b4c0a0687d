"""A flag that has no effect says so."""

import pytest
from typer.testing import CliRunner

import pulse_cli
from pulse_cli.commands.main import app
from pulse_cli.commands.text import percent

A, B = "ckpt/step-0", "ckpt/step-1"


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        (f"push {B} stream", "--settle 3s"),
        (f"push {B} stream", "--exclude *.typo"),
        ("pull stream model", "--interval 1s"),
        ("pull stream model", "--hook-timeout 1s"),
        ("mirror stream copy", "--interval 1s"),
        ("stats stream", "--cast bf16"),
        (f"stats {A} {B}", "--last 2"),
        ("inspect patch", "--exclude x"),
        (f"inspect {A}/config.json", "--include x"),
        (f"diff {A} {B} -o patch", "--storage-option a=b"),
        (f"apply {A} patch --in-place", "--force"),
        ("log .", "--last 1"),
    ],
)
def test_it_warns_and_goes_on(steps, command, flag):
    for step in steps[:2]:
        pulse_cli.push(step, "stream")
    pulse_cli.diff(A, B, "patch")
    without, given = (CliRunner().invoke(app, words.split()) for words in (command, f"{command} {flag}"))
    assert (without.exit_code, given.exit_code) == (0, 0)
    assert flag.split()[0] in given.stderr
    assert flag.split()[0] not in without.stderr


def test_a_tiny_share_is_not_zero():
    assert [percent(share) for share in (0.25, 1.2e-4, 3e-10)] == ["25.00%", "0.012%", "0.000000030%"]
