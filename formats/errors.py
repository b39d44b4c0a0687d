"""Everything that pulse raises on purpose. Each class carries the command line's exit code."""


class PulseError(Exception):
    """What is wrong and where, with optional lines of detail and of what to do."""

    exit_code = 1
    kind = "failure"

    def __init__(self, message: str, *, detail: str | None = None, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.detail = detail
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}: {self.detail}" if self.detail else self.message


class NoSpaceError(PulseError):
    """A local disk is too full for what is to be written."""


class InputError(PulseError):
    """An argument or an input cannot be used."""

    exit_code = 2
    kind = "input"


class SetupError(InputError):
    """The options cannot work, whatever the checkpoint. It ends a service that passes over bad checkpoints."""


class RefusedError(InputError):
    """A version holds what must not be handed on. A service passes over it, and goes on."""


class NewerFormatError(InputError):
    """Intact data that a later release wrote."""

    @classmethod
    def having(cls, label: str, novelty: str) -> "NewerFormatError":
        return cls(f"{label} is of a newer format", detail=novelty, hint="upgrade pulse")

    @classmethod
    def numbered(cls, label: str, found: int, newest: int) -> "NewerFormatError":
        return cls.having(label, f"it says format {found}, and this pulse reads up to {newest}")


class WrongBaseError(PulseError):
    """A patch or shard was made for other weights."""

    exit_code = 3
    kind = "wrong_base"


class DamagedError(PulseError):
    """Stored data is cut off, altered or missing."""

    exit_code = 4
    kind = "damaged"


class ConflictError(PulseError):
    """Another writer came first, or the request contradicts what is committed."""

    exit_code = 5
    kind = "conflict"


class HeldError(ConflictError):
    """A rollback holds the stream."""


class StoreError(PulseError):
    """A store is unreachable, or denies access."""

    exit_code = 6
    kind = "store"


class OutageError(StoreError):
    """A failure that may pass: no connection, a time-out, a server's error."""


class TimedOutError(PulseError):
    """What was waited for did not come."""

    exit_code = 7
    kind = "timed_out"
