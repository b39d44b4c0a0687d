"""What the disk layer promises beyond the fault tests."""

from pathlib import Path

from pulse_cli import disk


def test_reserving_room_changes_neither_size_nor_bytes():
    disk.write_new(file := Path("file"), b"start")
    disk.reserve(file, 8 << 20)
    assert file.read_bytes() == b"start"
