"""Mutations of every format that pulse parses. Checksums are made anew, so that they reach the decoders.

Each target may refuse its input in the documented way. Any other exception, or a wrong result, is a bug.
"""

import contextlib
import io
import json
import random
from pathlib import Path

import numpy as np
import xxhash

import pulse_cli
from pulse_cli.checkpoints.hashing import fingerprint_of
from pulse_cli.checkpoints.reading import open_checkpoint
from pulse_cli.formats.container import FIRST_PAYLOAD, ContainerWriter, read_table
from pulse_cli.formats.loco import Buffer, Round, Start
from pulse_cli.formats.patch import PATCH
from pulse_cli.formats.records import unseal
from pulse_cli.formats.shard import SHARD, Shard
from pulse_cli.formats.stream import Version
from pulse_cli.kernels.choice import available, kernel
from pulse_cli.kernels.loco_reference import OuterStep
from pulse_cli.kernels.words import DecodeError, word_format
from pulse_cli.pools import Threads

GOLDEN = Path(__file__).parents[1] / "golden/1"
ODD_VALUES = [None, -1, 0, 1, 2**31, 2**63, 1e300, True, "", "../x", "\ud800", [], [[]], {}, "BF16", "from", "header"]


def mutated(data, draws):
    data = bytearray(data)
    for _ in range(draws.choice([1, 1, 1, 2, 8])):
        at, length = draws.randrange(len(data) + 1), draws.choice([1, 1, 2, 4, 8, 64])
        flipped = bytes(byte ^ 1 << draws.randrange(8) for byte in data[at : at + length])
        data[at : at + length] = draws.choice([flipped] * 6 + [b"\0" * length, b"\xff" * length, b"", flipped * 2])
    return bytes(data)


def mutated_json(value, draws):
    if isinstance(value, list | dict) and value and draws.random() < 0.85:
        key = draws.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutated_json(value[key], draws)
        return value
    return (
        value + draws.choice([-1, 1, 4096]) if type(value) is int and draws.random() < 0.5 else draws.choice(ODD_VALUES)
    )


def mutated_container(kind, data, draws):
    table, end, format = read_table(kind, lambda at, size: data[at : at + size], len(data), "")
    payloads, (text, newline, rest) = data[FIRST_PAYLOAD:end], table.partition(b"\n")
    match draws.randrange(4):
        case 0:
            table = mutated(table, draws)
        case 1:
            table = json.dumps(mutated_json(json.loads(text), draws)).encode() + newline + rest
        case _:
            payloads = mutated(payloads, draws).ljust(len(payloads), b"\0")[: len(payloads)]
    writer = ContainerWriter(kind, (out := io.BytesIO()).write, format)
    writer.add(payloads)
    writer.finish(table)
    return out.getvalue()


def sparse_block(draws):
    words, numbers = (
        word_format(draws.choice(["BF16", "BF16", "F16", "F32", "F8_E4M3", "U8"])),
        np.random.default_rng(draws.getrandbits(32)),
    )
    size, with_steps = draws.choice([1, 63, 65, 700, 16384, 20001]), draws.random() < 0.7
    base = numbers.integers(0, 256, size * words.width, np.uint8)
    target = base + (numbers.random(len(base)) < draws.choice([0.001, 0.05, 0.9])).astype(np.uint8)
    payload, outcomes = mutated(kernel().encode(base, target, words, with_steps=with_steps)[0] or b"", draws), set()
    for each in list(available().values())[1:]:
        out = np.empty_like(base)
        try:
            result = each.decode(base, payload, words, out) if with_steps else each.positions(base, payload, words)
            outcomes.add((out if result is None else result).tobytes())
        except DecodeError:
            outcomes.add(None)
    assert len(outcomes) == 1


def patch(draws):
    name = draws.choice(["context", "plain", "anchor"])
    data = mutated_container(PATCH, (GOLDEN / f"{name}.pulse").read_bytes(), draws)
    with contextlib.suppress(pulse_cli.PulseError):
        pulse_cli.inspect(io.BytesIO(data))
        if name == "plain" and draws.random() < 0.5:
            list(pulse_cli.changes(io.BytesIO(data)))
        pulse_cli.apply(GOLDEN / "base", io.BytesIO(data), "out", force=True, threads=1)
        assert all(Path("out", file.name).read_bytes() == file.read_bytes() for file in (GOLDEN / "target").iterdir())


def shard(draws):
    folder = draws.choice([GOLDEN, GOLDEN.with_name("loco-2")]) / "run/shards"
    data = mutated_container(SHARD, draws.choice(sorted(folder.iterdir())).read_bytes(), draws)
    theta = np.random.default_rng(0).standard_normal(3603, np.float32) * np.float32(0.02)
    with contextlib.suppress(pulse_cli.PulseError, DecodeError):
        sent = Shard(lambda at, size: data[at : at + size], len(data), "").page(
            0, theta.view(np.uint16)[1::2].copy, 3603
        )
        assert np.isfinite(sent[1]).all()
        kernel().outer_step(OuterStep(0.7, 0.9, 1), [sent], theta, np.zeros_like(theta))


def record(draws):
    kinds = {"stream/versions/0000000002.json": Version, "run/run.json": Start, "run/rounds/0000000001.json": Round}
    path, kind = draws.choice([*kinds.items(), ("run/trainers/a.json", Buffer)])
    content = json.loads((GOLDEN / path).read_text())
    content = {"format": 1, "kind": content["kind"], "record": mutated_json(content["record"], draws)}
    checksum = xxhash.xxh3_128_hexdigest(json.dumps(content, separators=(",", ":"), sort_keys=True).encode())
    with contextlib.suppress(pulse_cli.DamagedError):
        assert isinstance(
            unseal(json.dumps(content | {"checksum": checksum, "signature": None}).encode(), kind, ""), kind
        )


def checkpoint(draws):
    """Whatever a reader makes of a file, its segments must cover that file exactly."""
    source = draws.choice([GOLDEN / "base/model.safetensors", *sorted((GOLDEN.parent / "containers").glob("*"))])
    Path("folder").mkdir(exist_ok=True)
    for old in Path("folder").iterdir():
        old.unlink()
    files = {file.name: file.read_bytes() for file in (sorted(source.iterdir()) if source.is_dir() else [source])}
    data = files[name := draws.choice(list(files))]
    if name.endswith(".safetensors") and draws.random() < 0.7:
        end = 8 + int.from_bytes(data[:8], "little")
        text = json.dumps(mutated_json(json.loads(data[8:end]), draws)).encode()
        files[name] = len(text).to_bytes(8, "little") + text + data[end:]
    else:
        files[name] = mutated(data, draws)
    for name, data in files.items():
        Path("folder", name).write_bytes(data)
    with contextlib.suppress(pulse_cli.InputError):
        opened = open_checkpoint("folder")
        assert opened.size == sum(map(len, files.values()))
        fingerprint_of(opened, Threads(1))


def fuzz(cases, first_seed):
    for seed in range(first_seed, first_seed + cases):
        for target in (sparse_block, patch, shard, record, checkpoint):
            try:
                target(random.Random(seed))
            except Exception as error:
                error.add_note(f"{target.__name__} fails with seed {seed}")
                raise
