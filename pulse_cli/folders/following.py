"""What a pulled folder remembers of where its versions come from, so that a forgotten option changes nothing."""

from dataclasses import dataclass
from typing import ClassVar

from pulse_cli import disk, staging
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.folders.pulled_folder import PulledFolder
from pulse_cli.formats.errors import ConflictError, DamagedError
from pulse_cli.formats.records import seal, unseal
from pulse_cli.formats.wording import option
from pulse_cli.streams.stream import Keys, listed_keys

_FILE = "following.json"


@dataclass(frozen=True)
class Following:
    KIND: ClassVar[str] = "Following"

    origin: str | None = None  # the id of the stream or run, which its mirrors share
    url: str | None = None
    keys: tuple[str, ...] = ()
    abandoned: str | None = None  # the id of the version that its tag names, if the stream has given that up


def following_of(folder: PulledFolder) -> Following:
    """A folder of a release that kept no such record follows the stream of its version."""
    file = folder.own / _FILE
    try:
        return unseal(file.read_bytes(), Following, str(file))
    except (FileNotFoundError, NotADirectoryError):
        return Following(receipt.identity.origin if (receipt := folder.receipt()) else None)
    except DamagedError as error:
        error.hint = f"delete it, and give {option('trust')} again if the stream is signed"
        raise


class Allegiance:
    """Keys that are given take the place of those that are remembered. With `switch`, it may change its origin once."""

    def __init__(self, folder: PulledFolder, trust: Keys, *, switch: bool = False) -> None:
        self._folder, self._may_switch = folder, switch
        self.keys: list[StrPath] = listed_keys(trust) or list(following_of(folder).keys)

    def check(self, origin: str, url: str) -> None:
        if not self._may_switch and (known := following_of(self._folder)).origin not in (None, origin):
            raise ConflictError(
                f"{self._folder.path} follows another stream or run than the one at {url}",
                detail="that one was deleted, and made anew"
                if known.url == url
                else known.url and f"it has {known.url}",
                hint=f"pull into another folder, or change over by {option('switch', True)}",
            )

    def remember(self, origin: str, url: str, abandoned: str | None = None) -> None:
        """Under the folder's lock, and before a version that these keys have signed is visible."""
        keys: tuple[str, ...] = ()
        if self.keys:
            from pulse_cli.ledger.signing import public_key_text  # cryptography is slow to import

            self.keys = list(keys := tuple(sorted(set(map(public_key_text, self.keys)))))
        file, record = self._folder.own / _FILE, seal(Following(origin, url, keys, abandoned))
        if not file.is_file() or file.read_bytes() != record:
            disk.ensure_folder(file.parent)
            staging.replace_file(file, record)
        self._may_switch = False
