"""Tiny, bit-exact patches between model checkpoints, and streams of them.

The names below and those of `pulse_cli.torch` are the public API; docs/library.md describes them.
Each is imported when it is first used, so that the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"

_PUBLIC = {
    "formats.errors": "PulseError InputError WrongBaseError DamagedError ConflictError StoreError TimedOutError",
    "workers": "kernel_name",
    "patches.diff": "diff",
    "patches.apply": "apply ApplyResult",
    "patches.inspect": "inspect CheckpointInfo",
    "patches.summary": "PatchInfo",
    "patches.verify": "PatchCheck",
    "patches.changes": "changes Change",
    "maintenance": "verify prune",
    "analysis.stats": "stats Stats",
    "streams.push": "push PushResult",
    "streams.watch": "watch",
    "streams.pull": "pull follow hold PullResult",
    "streams.log": "log Log",
    "streams.status": "status Status",
    "streams.mirror": "mirror follow_mirror MirrorResult",
    "streams.prune": "PruneResult",
    "streams.verify": "StoreCheck",
    "streams.signing": "keygen KeyFiles",
    "loco.setup": "loco_init loco_set",
    "loco.pull": "loco_pull LocoPullResult",
    "loco.push": "loco_push LocoPushResult",
    "loco.merge": "loco_merge MergeResult",
    "loco.status": "loco_status RunStatus",
}
_HOMES = {name: module for module, names in _PUBLIC.items() for name in names.split()}

if TYPE_CHECKING:
    from pulse_cli.formats.errors import PulseError as PulseError, InputError as InputError, WrongBaseError as WrongBaseError, DamagedError as DamagedError, ConflictError as ConflictError, StoreError as StoreError, TimedOutError as TimedOutError
    from pulse_cli.workers import kernel_name as kernel_name
    from pulse_cli.patches.diff import diff as diff
    from pulse_cli.patches.apply import apply as apply, ApplyResult as ApplyResult
    from pulse_cli.patches.inspect import inspect as inspect, CheckpointInfo as CheckpointInfo
    from pulse_cli.patches.summary import PatchInfo as PatchInfo
    from pulse_cli.patches.verify import PatchCheck as PatchCheck
    from pulse_cli.patches.changes import changes as changes, Change as Change
    from pulse_cli.maintenance import verify as verify, prune as prune
    from pulse_cli.analysis.stats import stats as stats, Stats as Stats
    from pulse_cli.streams.push import push as push, PushResult as PushResult
    from pulse_cli.streams.watch import watch as watch
    from pulse_cli.streams.pull import pull as pull, follow as follow, hold as hold, PullResult as PullResult
    from pulse_cli.streams.log import log as log, Log as Log
    from pulse_cli.streams.status import status as status, Status as Status
    from pulse_cli.streams.mirror import mirror as mirror, follow_mirror as follow_mirror, MirrorResult as MirrorResult
    from pulse_cli.streams.prune import PruneResult as PruneResult
    from pulse_cli.streams.verify import StoreCheck as StoreCheck
    from pulse_cli.streams.signing import keygen as keygen, KeyFiles as KeyFiles
    from pulse_cli.loco.setup import loco_init as loco_init, loco_set as loco_set
    from pulse_cli.loco.pull import loco_pull as loco_pull, LocoPullResult as LocoPullResult
    from pulse_cli.loco.push import loco_push as loco_push, LocoPushResult as LocoPushResult
    from pulse_cli.loco.merge import loco_merge as loco_merge, MergeResult as MergeResult
    from pulse_cli.loco.status import loco_status as loco_status, RunStatus as RunStatus
else:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'pulse_cli' has no attribute {name!r}")
        return getattr(importlib.import_module(f"pulse_cli.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
