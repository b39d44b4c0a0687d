"""What pulse needs of an inference server. Every method raises PulseError."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from pulse_cli.engines.client import Client
from pulse_cli.engines.outlines import Outline
from pulse_cli.folders.hooks import Update
from pulse_cli.formats.errors import PulseError
from pulse_cli.formats.stream import Identity

UNKNOWN = "unknown"
"""The label of a server whose reload has failed."""


class NeedsRestartError(PulseError):
    """Trying again would harm the server."""


class AsleepError(PulseError):
    """The server has given up its weights' memory, and must be neither written to nor resumed."""

    def __init__(self) -> None:
        super().__init__("the server is asleep", detail="it gets the version once it is awake")


class Condition(NamedTuple):
    """What a server says of itself. None is for what it cannot tell."""

    label: str | None
    mark: str | None  # differs after each load, whoever did it
    life: str | None  # differs after each restart
    started: float | None = None  # in seconds since 1970
    is_paused: bool = False
    failures: int = 0  # requests that may have loaded weights, and have failed
    marks_every_load: bool = True
    is_asleep: bool | None = False  # None for a paused server that cannot tell


class Server(ABC):
    modes: ClassVar[tuple[str, ...]]  # of pausing; the first is the default
    whole_update: ClassVar[str] = "full"  # what a `reload` is reported as
    survives_a_failed_reload: ClassVar[bool] = False  # whether a good reload mends it
    serves_while_it_prepares: ClassVar[bool] = True

    def __init__(self, client: Client, mode: str, timeout: float) -> None:
        self._client, self._mode, self._timeout = client, mode, timeout

    @abstractmethod
    def condition(self) -> Condition:
        """It is asked at every poll, so it must be cheap."""

    def label_of(self, identity: Identity) -> str:
        return str(identity.number)

    @abstractmethod
    def start_folder(self) -> str | None:
        """The folder or hub name that the server was started with. None if what it serves does not matter."""

    def outline(self, update: Update) -> Outline:
        """What must match the running model."""
        return Outline.of(update.path)

    @abstractmethod
    def check_can_load(self, update: Update) -> None:
        """Whether the server sees the version's files, and has all that the update needs. It stays untouched."""

    def prepare(self, update: Update) -> str | None:
        """Before the pause, have the changes moved to the device. Gives the reason if that cannot be done."""
        return "this kind of engine always reloads"

    @abstractmethod
    def pause(self) -> None: ...

    def commit(self, update: Update) -> str | None:
        """Write what is prepared. A rank that cannot do so reloads instead, and this gives its reason."""
        raise NotImplementedError

    @abstractmethod
    def reload(self, update: Update) -> None: ...

    def own_mark(self, update: Update) -> str | None:
        """The mark after pulse's load if nobody else has loaded anything since the pause, where that is known."""
        return None

    def checksums(self) -> dict[str, Any]:
        """The engine's own, by parameter. Only servers that take changes need them."""
        raise NotImplementedError

    def check_whole(self) -> None:  # noqa: B027
        """After a reload whose outcome is unknown, and a good one: whether the first has left damage."""

    @abstractmethod
    def set_label(self, label: str) -> None: ...

    @abstractmethod
    def resume(self) -> None:
        """It returns once clients get tokens again, as far as it can tell."""

    def _cannot_see(self, update: Update) -> PulseError:
        return PulseError(f"the server cannot see {update.dest}", detail="mount that folder there, at the same path")
