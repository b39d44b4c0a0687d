"""Which reader understands a file. A file that none does is one opaque segment."""

import contextlib
import functools
import re
from typing import TYPE_CHECKING

from pulse_cli.checkpoints.contents import InputFile, open_input
from pulse_cli.checkpoints.parses import Parses
from pulse_cli.checkpoints.places import Place
from pulse_cli.formats import limits, safetensors
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.layout import Spec, opaque
from pulse_cli.formats.patch import PATCH

if TYPE_CHECKING:
    from pulse_cli.formats.torch_zip import Item

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp", ".gguf")
OTHER_RUNTIMES = (".h5", ".msgpack", ".onnx", ".onnx_data", ".ot", ".tflite", ".mlmodel")

UPDATING = b"\xffPULSE\xff\xff"
"""How a file starts while it is updated in place. No loader accepts it."""

_LFS_POINTER = b"version https://git-lfs"
_SIDE_SUFFIXES = (".json", ".txt", ".md", ".jinja", ".model", ".py", ".yaml", ".tiktoken", ".jsonl", ".log", ".csv")
_HEADERS = Parses(safetensors.tensors_in)


def may_hold_weights(path: str, size: int) -> bool:
    is_large_and_unknown = size > 1 << 16 and not path.endswith(_SIDE_SUFFIXES) and ".tfevents." not in path
    return path.endswith(WEIGHT_SUFFIXES) or is_large_and_unknown


class LayoutReader:
    def __init__(self, *, reads_dtensors: bool = True) -> None:
        self._reads_dtensors = reads_dtensors
        self._distcp_items = functools.cache(_distcp_items)

    def layout(self, file: InputFile) -> list[Spec]:
        start, name = file.read(0, min(file.size, 32)), file.shown
        if start.startswith(UPDATING):
            raise InputError(f"{name} is half updated", hint="run the interrupted update in place again")
        if start.startswith(_LFS_POINTER) and name.suffix in WEIGHT_SUFFIXES:
            raise InputError(f"{name} is a Git LFS pointer, not weights", hint="run `git lfs pull`")
        try:
            return self._known_layout(file, start) or [opaque(file.size)]
        except ValueError as error:
            raise InputError(f"cannot use {name}", detail=str(error)) from None

    def _known_layout(self, file: InputFile, start: bytes) -> list[Spec] | None:
        suffix = file.shown.suffix
        if suffix == ".safetensors" or re.match(rb'...[\0-\5]\0\0\0\0\{"', start, re.DOTALL):
            return safetensors.read_layout(file.read, file.size, functools.partial(_HEADERS.of, file))

        from pulse_cli.formats import gguf, torch_zip  # zipfile and pickletools would slow every start

        if suffix == ".distcp":
            items = self._distcp_items(file.shown.with_name(".metadata")).get(file.shown.name, [])
            return torch_zip.read_distcp_layout(file.read, file.size, items)
        if suffix in WEIGHT_SUFFIXES and start.startswith(torch_zip.MAGIC):
            return torch_zip.read_layout(file.read, file.size, self._reads_dtensors)
        if start.startswith(torch_zip.MAGIC):  # such as .pth.tar; but it may be any zip
            with contextlib.suppress(ValueError):
                return torch_zip.read_layout(file.read, file.size, self._reads_dtensors)
        return gguf.read_layout(file.read, file.size) if gguf.is_readable(start) else None


def _distcp_items(path: Place) -> dict[str, list["Item"]]:
    from pulse_cli.formats import torch_zip

    if not path.is_file() or path.stat().st_size > limits.PICKLE_BYTES:
        return {}
    return torch_zip.distcp_items(path.read_bytes())


def looks_like_patch(path: Place) -> bool:
    if not path.is_file():
        return False
    file = open_input(path)
    start = file.read(0, min(file.size, len(PATCH.magic)))
    return bool(start) and PATCH.is_start(start)
