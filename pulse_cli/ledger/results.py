"""What `prune` and `verify` give, for streams and runs alike."""

from dataclasses import dataclass

from pulse_cli.formats.errors import DamagedError
from pulse_cli.pools import all_of
from pulse_cli.stores import objects
from pulse_cli.stores.store import Store


@dataclass(frozen=True)
class PruneResult:
    """Every version, or round, from `first_kept` on can still be rebuilt.

    `spared_bytes` stay before it, for the tags and for the steps that are multiples of `keep_every`.
    """

    url: str
    first_kept: int
    head: int
    deleted: list[str]
    freed_bytes: int
    dry_run: bool
    keep_every: int | None = None
    spared_bytes: int = 0


def delete(
    store: Store,
    sizes: dict[str, int],
    first_kept: int,
    head: int,
    dry_run: bool,
    records: dict[str, int] | None = None,
) -> PruneResult:
    """The `records` go first, so that no reader is sent to an object that is gone."""
    if not dry_run:
        for keys in (records or {}, sizes):
            all_of(store.delete, keys, 2 * objects.TRANSFERS)
    sizes = (records or {}) | sizes
    return PruneResult(store.url, first_kept, head, list(sizes), sum(sizes.values()), dry_run)


@dataclass(frozen=True)
class StoreCheck:
    """All from `first_kept` to `head` is sound. `kind` is "stream" or "run"; `deep` says that each was rebuilt.

    So are the `earlier` versions, which stay for tags or as a thin history.
    """

    kind: str
    url: str
    first_kept: int
    head: int
    deep: bool
    earlier: int = 0


def raise_problems(url: str, problems: list[str]) -> None:
    if problems:
        more = [f"and {len(problems) - 10} more"] if len(problems) > 10 else []
        raise DamagedError(f"{url} is damaged", detail="\n".join(problems[:10] + more))
