"""The keys of a signed run. Signatures cover the run's id, so a record of one run is worthless in another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.loco import Settings, Start
from pulse_cli.formats.records import Sign
from pulse_cli.formats.wording import option

if TYPE_CHECKING:
    from pulse_cli.ledger.signing import Signer


def signer_from(sign_key: StrPath | None) -> "Signer | None":
    if sign_key is None:
        return None
    from pulse_cli.ledger.signing import Signer  # cryptography is slow to import

    return Signer(sign_key)


def public_keys(trainer_keys: Mapping[str, StrPath] | None) -> dict[str, str]:
    if not trainer_keys:
        return {}
    from pulse_cli.ledger.signing import public_key_text

    return {name: public_key_text(key) for name, key in trainer_keys.items()}


def check_signed(data: bytes, label: str, keys: Sequence[StrPath], scope: str = "") -> None:
    """Without keys, anything passes."""
    if keys:
        from pulse_cli.ledger.signing import Trust

        Trust.of(keys, scope.encode()).check(data, label)


@dataclass(frozen=True)
class RunKeys:
    """Of a run whose start has been checked. The start names the merge's key, and the settings each trainer's."""

    url: str
    start: Start

    def check_merges(self, data: bytes, label: str) -> None:
        check_signed(data, label, self._accepted(None), self.start.round.id)

    def check_delivery(self, data: bytes, label: str, settings: Settings, trainer: str) -> None:
        check_signed(data, label, self._accepted(dict(settings.keys).get(trainer)), self.start.round.id)

    def for_merge(self, sign_key: StrPath | None) -> Sign | None:
        return self._signing(sign_key, None, "the merge")

    def for_trainer(self, sign_key: StrPath | None, settings: Settings, trainer: str) -> Sign | None:
        """The merge's key serves too, since a merge may be given checkpoints."""
        return self._signing(sign_key, dict(settings.keys).get(trainer), f"trainer {trainer}")

    def _accepted(self, also: str | None) -> list[str]:
        return [key for key in (self.start.signer, also) if key] if self.start.signer else []

    def _signing(self, sign_key: StrPath | None, also: str | None, whose: str) -> Sign | None:
        signer, accepted = signer_from(sign_key), self._accepted(also)
        if not accepted:
            if signer:
                raise InputError(f"{self.url} is not a signed run", hint="only `pulse loco-init` can make one")
            return None
        if not signer:
            raise InputError(f"{self.url} is a signed run", hint=f"give the key of {whose} with {option('sign_key')}")
        if signer.public_key not in accepted:
            raise InputError(f"{self.url} does not know this key as that of {whose}", detail=signer.public_key)
        return lambda message: signer(self.start.round.id.encode() + message)
