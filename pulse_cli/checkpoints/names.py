"""What DDP, FSDP and torch.compile add to a tensor's name.

The rule is that a wrapper's part of a name does not count, unless it is all that tells two tensors apart.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from itertools import dropwhile

_DDP = "module"  # which is also a name that people give to modules of their own
_WRAPPERS = {_DDP, "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def unwrapped(name: str) -> str:
    """For finding a tensor's likely partner: two tensors of one model may have the same."""
    if not _may_be_wrapped(name):
        return name
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def saved_names(names: Collection[str]) -> dict[str, str]:
    """The name under which each tensor is saved. Loaders read it, so a `module` inside it stays."""
    if not any(map(_may_be_wrapped, names)):
        return {name: name for name in names}
    paths = {name: name.split(".") for name in names}
    saved = {name: _joined(dropwhile(_WRAPPERS.__contains__, path[:-1]), path[-1]) for name, path in paths.items()}
    if _are_distinct(saved):
        return saved
    # The model has a `module` of its own at the top, so only those that every name starts with are DDP's.
    saved = {name: _joined(path[:-1], path[-1]) for name, path in paths.items()}
    while all(name.startswith(f"{_DDP}.") for name in saved.values()):
        saved = {name: rest.removeprefix(f"{_DDP}.") for name, rest in saved.items()}
    return saved if _are_distinct(saved) else {name: name for name in names}


def pairing_key(*sides: Collection[str]) -> Callable[[str], str]:
    """A key that is equal for the saved names of one tensor on each side, and for no two tensors of one side."""
    counts = [Counter(map(unwrapped, set(names))) for names in sides]
    shared = {key for side in counts for key, count in side.items() if count > 1}
    return lambda name: name if unwrapped(name) in shared else unwrapped(name)


def _may_be_wrapped(name: str) -> bool:
    """Far quicker than splitting it, which tells in a model with 50,000 experts."""
    return _DDP in name or "_orig_mod" in name


def _joined(modules: Iterable[str], leaf: str) -> str:
    return ".".join([*(part for part in modules if part == _DDP or part not in _WRAPPERS), leaf])


def _are_distinct(saved: dict[str, str]) -> bool:
    return len(set(saved.values())) == len(saved)
