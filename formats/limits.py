"""The most that pulse reads. docs/guarantees.md lists these for users."""

from pulse_cli.formats.errors import InputError

HEADER_BYTES = 100_000_000  # the safetensors library's own limit
MANIFEST_BYTES = 256 << 20  # also of a sharded model's index
CONFIG_BYTES = 32 << 20
CONFIG_VALUES = 1_000_000
PICKLE_BYTES = 64 << 20
PICKLE_OPCODES = 20_000_000  # these two are about what a pickle of tensors has at PICKLE_BYTES
PICKLE_OBJECTS = 8_000_000
RECORD_BYTES = 64 << 20
META_BYTES = 4096  # of a version's keys and values, which every poll of a follower reads
JSON_VALUES = 10_000_000  # a journal lists every block of a checkpoint
TENSORS = 1_000_000
FILES = 100_000
DIMENSIONS = 64
FOLDER_DEPTH = 64
CHECKPOINT_BYTES = 16 << 40


def json_values_for(tensors: int) -> int:
    """Of a header or a manifest: what its tensors account for, and a million more."""
    return 1_000_000 + 20 * min(tensors, TENSORS)


def require(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise InputError(f"{what} is past the limit", detail=f"{amount:,} is more than {limit:,}")
