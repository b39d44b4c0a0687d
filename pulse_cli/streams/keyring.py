"""The keys that a stream's reader trusts: those that it was given, and those that handovers link to them."""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.formats.errors import DamagedError, InputError
from pulse_cli.formats.records import open_envelope
from pulse_cli.formats.stream import Handover, Tags
from pulse_cli.formats.wording import option
from pulse_cli.ledger.ledger import Ledger
from pulse_cli.ledger.signing import Trust, public_key_text


class _Linked(NamedTuple):
    """A key that a handover vouches for. If it `is_retired`, that holds only for the records before the handover."""

    key: str
    handover: Handover
    is_retired: bool

    def accepts(self, data: bytes, label: str) -> bool:
        sealed = open_envelope(data, label)
        if not Trust.of([self.key]).accepts(data, label) or sealed.fields.get("stream") != self.handover.stream:
            return False
        last = self.handover.last_tags if sealed.kind == Tags.KIND else self.handover.last_version
        return not self.is_retired or sealed.fields.get("number") in range(last + 1)


class Keyring:
    def __init__(self, keys: Iterable[StrPath], handovers: Ledger[Handover]) -> None:
        self._given = sorted(set(map(public_key_text, keys)))
        self._trust, self._handovers, self._linked = Trust.of(self._given), handovers, list[_Linked]()

    def check(self, data: bytes, label: str) -> None:
        """Handovers are read only when a record needs them."""
        if self._accepts(data, label):
            return
        self._linked = self._links()
        if not self._accepts(data, label):
            hint = f"{option('trust')} names the keys, in place of any that a pulled folder remembers"
            raise DamagedError(f"{label} is not signed by a trusted key", hint=hint)

    def _accepts(self, data: bytes, label: str) -> bool:
        return self._trust.accepts(data, label) or any(link.accepts(data, label) for link in self._linked)

    def _links(self) -> list[_Linked]:
        handovers = self._sound_handovers()
        links, keys = [], set(self._given)
        for handover in handovers:
            if handover.old_key in keys:
                links.append(_Linked(handover.new_key, handover, is_retired=False))
                keys.add(handover.new_key)
        for handover in reversed(handovers):
            if handover.old_key and handover.new_key in keys:
                links.append(_Linked(handover.old_key, handover, is_retired=True))
                keys.add(handover.old_key)
        return links

    def _sound_handovers(self) -> list[Handover]:
        """Those that both of their keys have signed."""
        ledger, sound = self._handovers, []
        ledger.forget()
        for number in range(1, (ledger.last_number() or 0) + 1):
            with contextlib.suppress(DamagedError, InputError):
                handover = ledger.get(number)
                if handover.old_key and Trust.of([handover.old_key]).accepts(ledger.raw(number) or b"", ""):
                    is_accepted = Trust.of([handover.new_key]).has_signed(handover.terms, handover.acceptance)
                    sound += [handover] if is_accepted else []
        return sound
