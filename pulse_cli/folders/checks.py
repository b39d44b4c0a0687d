"""Lets a user's command judge a version that is verified and staged, before it becomes visible."""

from pulse_cli import disk
from pulse_cli.checkpoints.listing import list_files
from pulse_cli.folders.hooks import CommandHook, Update
from pulse_cli.folders.pulled_folder import PulledFolder, stamps_of
from pulse_cli.formats.errors import InputError, PulseError
from pulse_cli.formats.wording import option
from pulse_cli.replicas.replica import Receipt


class RejectedError(PulseError):
    kind = "check"


class CheckCommand:
    def __init__(self, command: str, timeout: float, url: str) -> None:
        if not command.strip():  # as from a variable that is not set
            raise InputError(f"{option('check')} is empty, and would accept anything")
        self._command, self._url = CommandHook(command, timeout, "check"), url

    def judge(self, destination: PulledFolder, receipt: Receipt) -> None:
        """Raises RejectedError. If nothing is staged, the folder has these files already."""
        if (staged := destination.staged_folder()) is None:
            return
        before = stamps_of(staged, list_files(staged))
        try:
            self._command.run(Update.of(self._url, destination, staged.absolute(), receipt))
            if stamps_of(staged, list(before)) != before:
                raise PulseError("it changed the files that it was to check")
        except PulseError as error:
            identity = receipt.identity
            raise RejectedError(
                f"version {identity.number}, step {identity.step}, failed the check",
                detail=f"{error}, so {destination.path} stays as it was",
            ) from None
        for stray in set(list_files(staged)).difference(before):  # such as a __pycache__
            disk.remove(staged / stray)
