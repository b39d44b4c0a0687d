"""What the workers of a stream have said of themselves. Each overwrites one small record, which nobody signs."""

import contextlib
import logging
import re
import time
from functools import partial
from typing import NamedTuple

from pulse_cli.formats.errors import DamagedError, NewerFormatError
from pulse_cli.formats.fields import MALFORMED, parse_json
from pulse_cli.formats.records import seal, unseal
from pulse_cli.formats.stream import Report
from pulse_cli.pools import all_of, call_all
from pulse_cli.stores.backend import REQUESTS_AT_ONCE, Stat
from pulse_cli.stores.store import Store

log = logging.getLogger("pulse")

_FOLDER = "workers"
_EXPIRY = 7 * 86400.0
_OPENING = re.compile(rb'{"checksum":"[0-9a-f]{32}","format":\d+,"kind":"Report"')  # also of a report that is damaged


class Heard(NamedTuple):
    """`report` is None if it cannot be read. `time` is by the store's clock, where that keeps one."""

    name: str
    report: Report | None
    time: float


def write_report(store: Store, name: str, report: Report) -> None:
    store.put(f"{_FOLDER}/{name}.json", seal(report))


def read_reports(store: Store) -> list[Heard]:
    def heard(name: str, stat: Stat) -> Heard | None:
        key, report = f"{_FOLDER}/{name}.json", None
        try:
            if (data := store.get(key)) is None or _is_other_json(data):
                return None
            report = unseal(data, Report, store.label(key))
        except (DamagedError, NewerFormatError) as error:
            log.warning("%s", error)
        return Heard(name, report, stat.time or (report.time if report else 0.0))

    calls = [partial(heard, name, stat) for name, stat in _listed(store).items()]
    return [found for found in call_all(calls, REQUESTS_AT_ONCE) if found]


def expired_reports(store: Store) -> dict[str, int]:
    """The keys and sizes of those whose workers have been silent for a week."""
    cutoff = time.time() - _EXPIRY
    old = {f"{_FOLDER}/{name}.json": s.size for name, s in _listed(store).items() if s.time and s.time < cutoff}
    are_reports = all_of(partial(_is_report, store), old, REQUESTS_AT_ONCE)
    return {key: old[key] for key, is_report in zip(old, are_reports, strict=True) if is_report}


def _is_report(store: Store, key: str) -> bool:
    with contextlib.suppress(DamagedError):  # it is larger than any record
        return bool(_OPENING.match(store.get(key) or b""))
    return False


def _is_other_json(data: bytes) -> bool:
    """Such a file is the user's, and stands for no worker."""
    with contextlib.suppress(*MALFORMED):
        content = parse_json(data)
        return not isinstance(content, dict) or not {"signature", "record"} & content.keys()
    return False


def _listed(store: Store) -> dict[str, Stat]:
    files = {file: stat for file, stat in sorted(store.listing(_FOLDER).items()) if stat.size >= 0}
    return {file.removesuffix(".json"): stat for file, stat in files.items() if file.endswith(".json")}
