"""What the user docs show exists, and messages suit the caller that reads them."""

import ast
import dataclasses
import inspect
import pkgutil
import re
import typing

import pytest
import typer

import pulse_cli
import pulse_cli.torch
from pulse_cli.commands.main import app
from tests.support.files import ROOT

MANUAL = [page for page in sorted(ROOT.glob("docs/**/*.md")) if not page.stem.endswith(("format", "architecture"))]
PAGES = [ROOT / "README.md", *MANUAL]
LIBRARY = (ROOT / "docs/library.md").read_text()
CODE_BLOCK = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)
FLAG = re.compile(r"--\w[\w-]*")

PULSE = typer.main.get_command(app)
PARAMETERS = [parameter for command in (PULSE, *PULSE.commands.values()) for parameter in command.params]
FLAGS = {flag for one in PARAMETERS for flag in one.opts + one.secondary_opts if FLAG.fullmatch(flag)}

FLAGS_OF_ENGINES = {
    *("--admin-api-key", "--api-key", "--custom-weight-loader", "--enable-lora", "--enable-metrics"),
    *("--load-format", "--model-loader-extra-config", "--served-model-name", "--disable-log-stats", "--enable-eplb"),
    *("--worker-extension-cls", "--models-dir", "--no-mmap", "--no-slots", "--timeout"),
}
NAMES_OF_OTHERS = re.compile(
    r"(separate|colocate)_async|async_save|update_weights|build_checkpoint_callback|auto_map|"
    r"dt_bias|model_type|pulse_\w+|https?_proxy|known_hosts|\w+_proj|lm_head|inv_freq|position_ids|modules_to_not_convert|weight_map"
    r"|total_size|quantization_config|log_history|\w+_pretrained|merge_and_unload|load_state_dict|new_group|save_file|global_step"
    r"|running_(mean|var)|e_score_correction_bias|expert_bias"
)
KEYWORD_OF_FLAG = {
    "--allow-file": "allow_files",
    "--allow-secret": "allow_secrets",
    "--engine": "engines",
    "--mirror-option": "mirror_options",
    "--no-gate": "gate",
    "--publish-option": "publish_options",
    "--storage-option": "storage_options",
    "--trainer-key": "trainer_keys",
}
ONLY_IN_COMMANDS = {"--json", "--quiet", "--watch", "--follow"}
SERVICES = {"push": "watch", "pull": "follow", "mirror": "follow_mirror"}


@pytest.fixture(scope="module")
def public():
    in_torch = {name: getattr(pulse_cli.torch, name) for name in [*pulse_cli.torch.__all__, "PublishCallback"]}
    return {name: getattr(pulse_cli, name) for name in pulse_cli.__all__} | in_torch


def spans():
    """What the pages set in backticks, outside of code blocks."""
    return {span for page in PAGES for span in re.findall(r"`([^`]+)`", CODE_BLOCK.sub("", page.read_text()))}


def keywords_of(function):
    """With those that `**options: Unpack[...]` stands for."""
    parameters = inspect.signature(function).parameters
    hints = [one.annotation for one in parameters.values() if typing.get_origin(one.annotation) is typing.Unpack]
    return set(parameters).union(*(typing.get_args(hint)[0].__annotations__ for hint in hints))


def words_of(value):
    """The arguments, members and fields of a public name, with those of the results inside a result."""
    if inspect.isfunction(value):
        return keywords_of(value)
    words = set().union(*map(words_of, typing.get_args(value)))
    if dataclasses.is_dataclass(value):
        words = words.union(*({field.name, *words_of(field.type)} for field in dataclasses.fields(value)))
    if inspect.isclass(value) and value.__module__.startswith("pulse_cli"):
        words = words.union(dir(value), inspect.get_annotations(value))
        words = words.union(*(keywords_of(method) for _, method in inspect.getmembers(value, inspect.isfunction)))
    return words


def test_the_library_page_names_all_that_is_public_and_nothing_else(public):
    functions = re.findall(r"^\| (`.*?) \|", LIBRARY, re.MULTILINE)
    named = set(re.findall(r"`(\w+)`", " ".join(functions))) | set(re.findall(r"`([A-Z]\w+)`", LIBRARY))
    assert named - {"OSError"} == set(public)


def test_errors_have_their_documented_exit_codes(public):
    codes = dict(re.findall(r"^\| `(\w+Error)`.* \| (\d+) \|$", LIBRARY, re.MULTILINE))
    errors = {name: value for name, value in public.items() if name.endswith("Error")}
    assert {name: str(error.exit_code) for name, error in errors.items()} == codes
    assert all(issubclass(error, pulse_cli.PulseError) for error in errors.values())


def test_every_dotted_name_can_be_imported():
    dotted = {name for page in PAGES for name in re.findall(r"\bpulse_cli(?:\.\w+)+", page.read_text())}
    assert "pulse_cli.engines.sglang_worker.load" in dotted
    for name in dotted:
        pkgutil.resolve_name(name)


def test_every_flag_in_the_text_exists():
    """tests/test_docs_and_examples.py checks those of whole commands."""
    shown = {flag for span in spans() if span.startswith("--") for flag in FLAG.findall(span)}
    assert "--in-place" in shown
    assert shown - FLAGS - FLAGS_OF_ENGINES == set()


@pytest.mark.parametrize("name", PULSE.commands)
def test_a_flag_is_a_keyword_argument_of_the_same_name(name, public):
    keywords = keywords_of(public[name.replace("-", "_")])
    if name in SERVICES:
        keywords |= keywords_of(public[SERVICES[name]])
    flags = {flag for parameter in PULSE.commands[name].params for flag in parameter.opts if FLAG.fullmatch(flag)}
    wanted = {KEYWORD_OF_FLAG.get(flag, flag[2:].replace("-", "_")) for flag in flags - ONLY_IN_COMMANDS}
    assert wanted - keywords == set()


def test_every_argument_and_field_in_the_text_exists(public):
    in_text = re.compile(r"([a-z]+(?:_[a-z]+)+)|(\w+)=(?:\".*|True|False|None|model.*)|(\w+)\(\)")
    shown = {found[found.lastindex] for span in spans() if (found := in_text.fullmatch(span))}
    known = set(public).union(*map(words_of, public.values()))
    assert {"max_pending", "dropped_norm", "lora", "prepare"} <= shown
    assert {word for word in shown - known if not NAMES_OF_OTHERS.fullmatch(word)} == set()


def calls_in_the_docs():
    blocks = [code for page in PAGES for kind, code in CODE_BLOCK.findall(page.read_text()) if kind.startswith("py")]
    for code in [*blocks, *(span for span in spans() if re.fullmatch(r"[\w.]+\(.*\)", span))]:
        yield from (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call))


def test_every_call_in_the_docs_has_only_real_keywords(public):
    """Also in the examples that no test can run."""
    classes = [public[name] for name in pulse_cli.torch.__all__]
    callables = [*public.items(), *(pair for kind in classes for pair in inspect.getmembers(kind, inspect.isfunction))]
    callables.append(("PublishCallback", public["Publisher"]))  # it passes its other options on
    checked = set()
    for call in calls_in_the_docs():
        name = ast.unparse(call.func).rpartition(".")[2]
        if known := [keywords_of(value) for own_name, value in callables if own_name == name and call.keywords]:
            assert {keyword.arg for keyword in call.keywords} <= set().union(*known), ast.unparse(call)
            checked.add(name)
    assert {"Publisher", "PublishCallback", "sync"} <= checked


def texts_in(file):
    """Every string but docstrings."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = [node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    return [node.value for node in constants if isinstance(node.value, str)]


def test_no_message_of_the_library_spells_out_a_flag():
    """A Python caller has keyword arguments, so messages use `formats.wording.option`."""
    sources = [file for top in ("pulse_cli", "formats") for file in (ROOT / top).rglob("*.py")]
    library = [file for file in sources if not file.is_relative_to(ROOT / "pulse_cli/commands")]
    offending = [(file.name, text) for file in library for text in texts_in(file) if FLAGS & set(FLAG.findall(text))]
    assert "--force" in FLAGS
    assert offending == []
