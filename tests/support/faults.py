"""Fails the Nth operation on a disk or a store, kills the process there, or cuts the power."""

import contextlib
import errno
import os
import random
import shutil
import stat
import threading
from pathlib import Path
from unittest import mock

from pulse_cli import disk
from pulse_cli.formats.errors import OutageError, PulseError
from pulse_cli.stores.store import Store

MODES = ("error", "kill", "power cut", "torn power cut")


class Killed(BaseException):
    pass


class Platter:
    """What a disk is sure to hold: each file and folder as it was at its last sync."""

    def __init__(self, root):
        self._root, self._synced, self._handles = root, {}, {}
        for path in [root, *root.rglob("*")]:
            self.sync(path)

    def _inode(self, path):
        number = path.lstat().st_ino
        if number not in self._handles:  # held open, so that the number is never reused
            self._handles[number] = os.open(path, os.O_PATH | os.O_NOFOLLOW)
            self._synced[number] = str(path.readlink()) if path.is_symlink() else {} if path.is_dir() else b""
        return number

    def _now(self, path):
        if path.is_symlink():
            return str(path.readlink())
        return {child.name: self._inode(child) for child in path.iterdir()} if path.is_dir() else path.read_bytes()

    def sync(self, path):
        self._synced[self._inode(path)] = self._now(path)

    def cut_power(self, luck):
        """Without `luck`, all that is unsynced is lost. With it, any name and any sector may have made it."""
        state = dict(self._synced)
        if luck:
            now = {self._inode(path): self._now(path) for path in sorted([self._root, *self._root.rglob("*")])}
            state = self._synced | {inode: _mixed(self._synced[inode], new, luck) for inode, new in now.items()}
            self._keep_renames_whole(state, now)
        top = self._inode(self._root)
        shutil.rmtree(self._root)
        self._restore(state, top, self._root, {})

    def _keep_renames_whole(self, state, now):
        """A rename happens or does not: what lost its old name and never got the new one keeps the old."""
        folders = [inode for inode, content in now.items() if isinstance(content, dict)]
        named = {child for folder in folders for child in state[folder].values()}
        for folder in folders:
            state[folder] |= {name: i for name, i in self._synced[folder].items() if i in now and i not in named}

    def _restore(self, state, inode, path, made):
        if isinstance(content := state[inode], dict):
            path.mkdir()
            for name, child in content.items():
                self._restore(state, child, path / name, made)
        elif isinstance(content, str):
            path.symlink_to(content)
        elif inode in made:
            path.hardlink_to(made[inode])
        else:
            made[inode] = path
            path.write_bytes(content)
            before = os.fstat(self._handles[inode])
            path.chmod(stat.S_IMODE(before.st_mode))
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def close(self):
        for handle in self._handles.values():
            os.close(handle)


def _mixed(old, new, luck):
    if isinstance(new, dict):
        names = {name: luck.choice([old, new]).get(name) for name in sorted({*old, *new})}
        return {name: inode for name, inode in names.items() if inode}
    if isinstance(new, str) or old == new:
        return new
    old = old.ljust(len(new), b"\0")
    return b"".join(luck.choice([old, new])[at : at + 512] for at in range(0, len(new), 512))


def run_with_fault(operation, nth, mode, root):
    """Whether the operation got as far as the fault. The power is cut after a success, too."""
    platter, attempt = Platter(Path(root)) if "power" in mode else None, Store.attempt
    count, lock = 0, threading.RLock()

    def is_failing():
        nonlocal count
        with lock:
            count += 1
            if mode != "error" and count >= nth:
                raise Killed
            return count == nth

    def perform(function, *arguments):
        with lock:
            if is_failing():
                raise OSError(errno.EIO, "injected fault")
            if function is not disk._sync:
                function(*arguments)
            elif platter:
                platter.sync(Path(os.path.realpath(arguments[0])))

    def attempt_once(store, request):
        if is_failing():
            raise OutageError("injected outage")
        return attempt(store, request)

    with mock.patch.object(disk, "perform", perform), mock.patch.object(Store, "attempt", attempt_once):
        try:
            operation()
        except (Killed, OSError, PulseError):
            if count < nth:
                raise
    if platter:
        with contextlib.closing(platter):
            platter.cut_power(random.Random(nth) if "torn" in mode else None)
    return count >= nth


def survives_every_fault(root, mode, places, operation, check, check_done):
    """For every N of `places`: fail there, check; fail the recovery too, check; and let a third run finish the job."""
    template = shutil.copytree(root, root.with_name("template"), symlinks=True)
    for faults, nth in enumerate(places):
        shutil.rmtree(root)
        shutil.copytree(template, root, symlinks=True)
        if not run_with_fault(operation, nth, mode, root):
            check_done()
            assert nth > 5
            return faults
        check()
        run_with_fault(operation, random.Random(nth).randint(1, max(nth // 2, 30)), mode, root)
        check()
        run_with_fault(operation, 10**9, "error", root)
        check_done()
    raise AssertionError("the operation outlasts its faults")
