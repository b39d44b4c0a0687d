"""What `prune` and `verify` give, for streams and runs alike."""

from dataclasses import dataclass

from pulse_cli.formats.errors import DamagedError
from pulse_cli.pools import all_of
from pulse_cli.stores import objects
from pulse_cli.stores.store import Store


@dataclass(frozen=True)
class PruneResult:
    """`first_kept` is the oldest version, or round, that can still be rebuilt."""

    url: str
    first_kept: int
    head: int
    deleted: list[str]
    freed_bytes: int
    dry_run: bool


def delete(store: Store, sizes: dict[str, int], first_kept: int, head: int, dry_run: bool) -> PruneResult:
    if not dry_run:
        all_of(store.delete, sizes, 2 * objects.TRANSFERS)
    return PruneResult(store.url, first_kept, head, list(sizes), sum(sizes.values()), dry_run)


@dataclass(frozen=True)
class StoreCheck:
    """All from `first_kept` to `head` is sound. `kind` is "stream" or "run"; `deep` says that each was rebuilt."""

    kind: str
    url: str
    first_kept: int
    head: int
    deep: bool


def raise_problems(url: str, problems: list[str]) -> None:
    if problems:
        more = [f"and {len(problems) - 10} more"] if len(problems) > 10 else []
        raise DamagedError(f"{url} is damaged", detail="\n".join(problems[:10] + more))
