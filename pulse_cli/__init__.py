"""Tiny, bit-exact patches between model checkpoints, and streams of them.

The names below and those of `pulse_cli.torch` are the public API; docs/library.md describes them.
Each is imported when it is first used, so that the command line starts quickly.
"""

import functools
import importlib
from typing import TYPE_CHECKING

__version__ = "0.2.0"

if TYPE_CHECKING:
    from pulse_cli.analysis.figures import Stats as Stats
    from pulse_cli.analysis.stats import stats as stats
    from pulse_cli.files.apply import ApplyResult as ApplyResult, apply as apply
    from pulse_cli.files.diff import diff as diff
    from pulse_cli.files.export import ExportResult as ExportResult, export as export
    from pulse_cli.files.inspect import CheckpointInfo as CheckpointInfo, inspect as inspect
    from pulse_cli.files.verify import PatchCheck as PatchCheck
    from pulse_cli.fleet.status import Status as Status, status as status
    from pulse_cli.fleet.workers import Fleet as Fleet, workers as workers
    from pulse_cli.folders.cache import CacheInfo as CacheInfo, cache as cache
    from pulse_cli.folders.hooks import EngineUpdate as EngineUpdate
    from pulse_cli.formats.errors import (
        ConflictError as ConflictError,
        DamagedError as DamagedError,
        InputError as InputError,
        PulseError as PulseError,
        StoreError as StoreError,
        TimedOutError as TimedOutError,
        WrongBaseError as WrongBaseError,
    )
    from pulse_cli.formats.stream import NonFinite as NonFinite
    from pulse_cli.ledger.results import PruneResult as PruneResult, StoreCheck as StoreCheck
    from pulse_cli.ledger.signing import KeyFiles as KeyFiles, keygen as keygen
    from pulse_cli.loco.closing import MergeResult as MergeResult
    from pulse_cli.loco.init import loco_init as loco_init
    from pulse_cli.loco.log import RunLog as RunLog
    from pulse_cli.loco.merge import loco_merge as loco_merge
    from pulse_cli.loco.pull import LocoPullResult as LocoPullResult, loco_pull as loco_pull
    from pulse_cli.loco.push import LocoPushResult as LocoPushResult, loco_push as loco_push
    from pulse_cli.loco.settings import loco_set as loco_set
    from pulse_cli.loco.status import RunStatus as RunStatus, loco_status as loco_status
    from pulse_cli.maintenance import log as log, prune as prune, verify as verify
    from pulse_cli.patches.changes import Change as Change, changes as changes
    from pulse_cli.patches.summary import PatchInfo as PatchInfo
    from pulse_cli.pools import kernel_name as kernel_name
    from pulse_cli.replicas.version_writer import PushResult as PushResult
    from pulse_cli.streams.log import Log as Log
    from pulse_cli.streams.mirror import MirrorResult as MirrorResult, follow_mirror as follow_mirror, mirror as mirror
    from pulse_cli.streams.rekey import RekeyResult as RekeyResult, rekey as rekey
    from pulse_cli.streams.tags import TagResult as TagResult, tag as tag
    from pulse_cli.sync.folder_update import PullResult as PullResult
    from pulse_cli.sync.pull import follow as follow, hold as hold, pull as pull
    from pulse_cli.sync.push import push as push
    from pulse_cli.sync.rollback import (
        ResumeResult as ResumeResult,
        RollbackResult as RollbackResult,
        resume as resume,
        rollback as rollback,
    )
    from pulse_cli.sync.watch import watch as watch
else:

    @functools.cache
    def _homes() -> dict[str, str]:
        """The module of each public name, as the imports above give it to type checkers."""
        import ast

        tree = ast.parse(__spec__.loader.get_source(__name__))
        listing = next(node for node in tree.body if isinstance(node, ast.If))
        return {alias.name: statement.module for statement in listing.body for alias in statement.names}

    def __getattr__(name: str) -> object:
        if name == "__all__":
            return __dir__()
        if name not in _homes():
            raise AttributeError(f"module 'pulse_cli' has no attribute {name!r}")
        return getattr(importlib.import_module(_homes()[name]), name)

    def __dir__() -> list[str]:
        return sorted(_homes())
