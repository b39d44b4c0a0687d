"""python tests/golden/interface.py prints the public interface of the importable pulse, one fact a line.

A release saves its lines as `interface-VERSION.txt`. Later code may add facts, and may not lose one.
"""

import ast
import dataclasses
import importlib
import inspect
import json
import os
import shutil
import tempfile
import textwrap
import typing
from pathlib import Path

import typer
from typer.testing import CliRunner

import pulse_cli
from pulse_cli.commands.main import app

GOLDEN = Path(__file__).absolute().parent / "1"
UNLISTED = {"pulse_cli.torch": ["PublishCallback"], "pulse_cli.engines.vllm_worker": ["PulseWorker"]}
MADE_BY_PULSE = {"Prepared"}  # as are results: users never call their constructors

COMMANDS = """
diff base target -o new.pulse --codec context
diff base target -o new.pulse --codec plain --cast bf16
inspect plain.pulse
inspect base
verify context.pulse --base base
apply base context.pulse -o out
apply base context.pulse -o out
apply next context.pulse -o other
stats base target base
verify stream --deep
log stream
status stream dest
pull stream dest --on-update true
status stream dest
pull stream dest --version 9 --wait 1ms
pull stream untrusted --trust ed25519:AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=
keygen key2
push base fresh --step 3
push target fresh --step 2
push target fresh
mirror fresh copy
prune fresh --keep-last 1 --grace 0
loco-status run
loco-merge run
loco-push next run --trainer b --round 4 --state state
loco-merge run
loco-pull run merged
loco-set run --quorum 1
verify run
prune run --keep-last 1 --grace 0
loco-init next second --trainers a,b
"""


def library_facts():
    for module_name in ("pulse_cli", *UNLISTED):
        module = importlib.import_module(module_name)
        for name in [*getattr(module, "__all__", []), *UNLISTED.get(module_name, [])]:
            value = getattr(module, name)
            yield from (_class_facts if inspect.isclass(value) else _call_facts)(f"{module_name}.{name}", value)


def _call_facts(name, function):
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name != "self"]
    yield f"{name} requires ({', '.join(p.name for p in named if p.default is p.empty)})"
    for place, parameter in enumerate(named):
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"{name} takes {parameter.name} at {place}"
        if parameter.default is not parameter.empty:
            yield f"{name} takes {parameter.name}={parameter.default!r}"


def _class_facts(name, kind):
    if issubclass(kind, Exception):
        yield f"{name} is a {kind.kind} with exit code {kind.exit_code}"
        yield from (
            f"{name} is caught as {base.__name__}" for base in kind.__mro__[1:] if base.__name__ in dir(pulse_cli)
        )
    if issubclass(kind, tuple):
        yield f"{name} unpacks as ({', '.join(kind._fields)})"
    elif dataclasses.is_dataclass(kind):
        yield from _field_facts(name, kind)
    elif "__init__" in _members(kind) and kind.__name__ not in MADE_BY_PULSE:
        yield from _call_facts(name, kind.__init__)
    for member, value in _members(kind).items():
        if not member.startswith("_") or member in ("__enter__", "__exit__"):
            yield f"{name} has {member}"
        if not member.startswith("_") and inspect.isfunction(value):
            yield from _call_facts(f"{name}.{member}", value)


def _members(kind):
    """What pulse's own classes define, and what their methods assign to `self`."""
    members = {}
    for base in reversed([base for base in kind.__mro__ if base.__module__.startswith("pulse_cli")]):
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base)))):
            if (
                isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and ast.unparse(node.value) == "self"
            ):
                members[node.attr] = None
        members |= dict.fromkeys(inspect.get_annotations(base)) | vars(base)
    return members


def _field_facts(path, hint):
    """The classes inside a result are private, so their fields go by their path."""
    if dataclasses.is_dataclass(hint):
        for field in dataclasses.fields(hint):
            yield f"{path} has {field.name}"
            yield from _field_facts(f"{path}.{field.name}", field.type)
    for argument in typing.get_args(hint):
        yield from _field_facts(path, argument)


def flag_facts():
    top = typer.main.get_command(app)
    for name, command in {"pulse": top, **{f"pulse {name}": sub for name, sub in top.commands.items()}}.items():
        yield f"{name} requires ({', '.join(_spelling(p) for p in command.params if p.required)})"
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        for place, argument in enumerate(arguments):
            yield f"{name} takes {'one' if argument.nargs == 1 else 'many'} at {place}"
        for option in (p for p in command.params if p not in arguments):
            for flag in option.opts + option.secondary_opts:
                form = "switch" if option.is_flag else "list" if option.multiple else "value"
                yield f"{name} takes {flag}, a {form}, by default {json.dumps(option.default)}"


def _spelling(parameter):
    return "an argument" if parameter.param_type_name == "argument" else max(parameter.opts, key=len)


def json_facts():
    """Runs the commands in the working directory."""
    shutil.copytree(GOLDEN, ".", dirs_exist_ok=True)
    for number, line in enumerate(COMMANDS.strip().splitlines()):
        done = CliRunner().invoke(app, [*line.split(), "--json"])
        printed, name = json.loads(done.stdout), f"{number:02} {' '.join(line.split()[:2])}"
        yield f"{name} exits with {done.exit_code}" + (f", {printed['error']['kind']}" if "error" in printed else "")
        yield from _value_facts(f"{name} prints ", printed)


def _value_facts(path, value):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            if key not in ("seconds", "error"):  # their values vary, or are prose
                yield from _value_facts(f"{path}.{key}", inner)
            elif key == "error":
                yield from (f"{path}.{key}.{field}" for field in inner or ())
    elif isinstance(value, list):
        for inner in value:
            yield from _value_facts(f"{path}[]", inner)
    elif value is not None:
        yield f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"


def facts():
    return {*library_facts(), *flag_facts(), *json_facts()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.chdir(home)
        os.environ.update(PULSE_CACHE_DIR="cache", XDG_STATE_HOME=home)
        print("\n".join(sorted(facts())))
