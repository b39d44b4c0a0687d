"""Input past a limit is refused before it is expanded."""

import io
import json
import sys
from pathlib import Path

import pytest
import xxhash
import zstandard

from benchmarks.timing import peak_bytes
from pulse_cli.formats import limits
from pulse_cli.formats.container import ContainerWriter
from pulse_cli.formats.patch import PATCH
from tests.support.cli import COMMAND, pulse


def safetensors(text, claimed=None):
    return "x.safetensors", (claimed or len(text)).to_bytes(8, "little") + text


def patch(files):
    manifest = {"codec": "context", "base": None, "target": {"weights": "", "files": ""}, "removed": [], "files": files}
    ContainerWriter(PATCH, (out := io.BytesIO()).write).finish(json.dumps(manifest).encode() + b"\n" + bytes(16))
    return "x.pulse", out.getvalue()


def bomb():
    frame = zstandard.compress(bytes(limits.MANIFEST_BYTES + 1), 1)
    body = PATCH.magic + b"\1\0\0\0" + frame + len(frame).to_bytes(8, "little")
    return "x.pulse", body + xxhash.xxh3_128_digest(body)


CASES = {
    "header size": lambda: safetensors(b"{}", limits.HEADER_BYTES + 1),
    "tensor count": lambda: safetensors(b"{%b}" % (b'"":{"dtype":"U8","shape":[0],"data_offsets":[0,0]},' * 1_900_000)),
    "gguf count": lambda: ("x.gguf", b"GGUF\3\0\0\0" + (2**60).to_bytes(8, "little") + bytes(100)),
    "decompressed size": bomb,
    "declared size": lambda: patch({"a": [["new", "w", "U8", [2**60], 2**60]]}),
    "segment count": lambda: patch({"a": [["literal", 0]] * (3 * limits.TENSORS + 1)}),
    "file count": lambda: patch({str(number): [] for number in range(limits.FILES + 1)}),
}


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is in Linux's units")
@pytest.mark.parametrize("case", CASES)
def test_it_is_refused_in_little_memory(case):
    name, data = CASES[case]()
    Path(name).write_bytes(data)
    assert "limit" in pulse("inspect", name, code=2).stderr
    assert peak_bytes("sh", "-c", '! "$@" 2>&1', "sh", *COMMAND, "inspect", name) < 200e6
