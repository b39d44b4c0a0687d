"""The most that pulse reads. docs/guarantees.md lists these for users."""

from pulse_cli.formats.errors import InputError

HEADER_BYTES = 100_000_000  # the safetensors library's own limit
MANIFEST_BYTES = 256 << 20
PICKLE_BYTES = 64 << 20
RECORD_BYTES = 64 << 20
TENSORS = 1_000_000
FILES = 100_000
DIMENSIONS = 64
FOLDER_DEPTH = 64
CHECKPOINT_BYTES = 16 << 40


def require(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise InputError(f"{what} is past the limit", detail=f"{amount:,} is more than {limit:,}")
