import numpy as np

from pulse_cli.kernels.batches import Coding, Encoding, FilePlace, Recipe
from pulse_cli.kernels.loco_reference import Counts, Floats, Gate, Grid, Halves, OuterStep, Steps
from pulse_cli.kernels.words import Bytes, Positions, WordFormat

def best_isa() -> int: ...
def encode(
    isa: int, words: WordFormat, base: Bytes, target: Bytes, with_steps: bool, payload: Bytes, /
) -> tuple[int, int]: ...
def decode(isa: int, words: WordFormat, base: Bytes, payload: bytes, out: Bytes, /) -> int: ...
def decode_changes(
    isa: int, words: WordFormat, base: Bytes, payload: bytes, with_steps: bool, positions: Bytes, values: Bytes, /
) -> int: ...
def encode_steps(isa: int, words: int, positions: Positions, steps: Steps, payload: Bytes, /) -> int: ...
def decode_steps(isa: int, payload: bytes, positions: Bytes, steps: Bytes, /) -> int: ...
def differences(isa: int, width: int, base: Bytes, target: Bytes, positions: Bytes, /) -> int: ...
def changes(
    isa: int,
    width: int,
    base: np.ndarray,
    target: np.ndarray,
    start: int,
    catch_up: bool,
    indices: Bytes,
    values: Bytes,
    /,
) -> int: ...
def scatter(words: np.ndarray, width: int, indices: np.ndarray, values: np.ndarray, /) -> None: ...
def scan_batch(
    isa: int,
    hash: bytes,
    recipes: tuple[Recipe, ...],
    keep: bool,
    is_edit: bool,
    into: FilePlace,
    data: Bytes,
    spare: Bytes,
    positions: Bytes,
    values: Bytes,
    replaced: Bytes,
    /,
) -> tuple[list[bytes], int, bool, int]: ...
def edit_file(place: FilePlace, size: int, width: int, positions: Positions, values: np.ndarray, /) -> bool: ...
def encode_batch(
    isa: int, hash: bytes, codings: tuple[Coding, ...], base: Bytes, target: Bytes, payloads: Bytes, /
) -> tuple[list[Encoding], bool]: ...
def split_planes(data: Bytes, width: int, planes: Bytes, /) -> None: ...
def join_planes(planes: Bytes, width: int, out: Bytes, /) -> None: ...
def round_to_bf16(isa: int, floats: Bytes, out: Bytes, /) -> None: ...
def raise_maxima(isa: int, halves: Halves, start: int, columns: int, maxima: Halves, /) -> None: ...
def quantise(isa: int, halves: Halves, start: int, columns: int, multipliers: Floats, out: Bytes, /) -> None: ...
def gate(
    isa: int,
    settings: Gate,
    theta: Floats,
    trained: Floats,
    buffer: Floats,
    sent: Floats,
    before: Halves,
    after: Halves,
    /,
) -> bool: ...
def count_sizes(isa: int, start: Floats, trained: Floats, buffer: Floats, counts: Counts, /) -> None: ...
def round_to_grid(isa: int, grid: Grid, start: Floats, trained: Floats, buffer: Floats, steps: Steps, /) -> bool: ...
def outer_step(
    isa: int,
    settings: OuterStep,
    positions: Positions,
    values: Floats,
    spans: np.ndarray,
    theta: Floats,
    momentum: Floats,
    /,
) -> bool: ...
