"""Among the ranks of a group of subscribers: slices go from the owners of lanes to the models, and at first back."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.contents import Memory, Zeros
from pulse_cli.checkpoints.hashing import scan
from pulse_cli.formats.digests import Fingerprint, fingerprint
from pulse_cli.formats.errors import PulseError
from pulse_cli.formats.layout import Spec
from pulse_cli.kernels.deltas import Delta
from pulse_cli.patches.tensor_changes import Changes
from pulse_cli.patches.updates import Updated, element_type, folded
from pulse_cli.pools import Threads
from pulse_cli.replicas.memory import MemoryReplica
from pulse_cli.replicas.replica import NOTHING
from pulse_cli.torch.team import CachedExchange, Team
from pulse_cli.weights.casts import as_words
from pulse_cli.weights.last import Last
from pulse_cli.weights.loading import Fit, Loader, check_no_strangers, configs_of, model_tensors
from pulse_cli.weights.slices import Slice, assembled, cover
from pulse_cli.weights.tensors import Weights, torch_dtype
from pulse_cli.weights.views import wanted_tensors
from pulse_cli.weights.wants import Want, tiled, whole_delta

_Catalog = tuple[list[Spec], dict[str, bytes]]  # the tensors and the configs in a rank's lanes
_Order = list[tuple[Want, bool]]  # each with whether the rank that asks has that slice of its version


class Delivery(NamedTuple):
    """What one rank loads. The lanes are committed within `keeping`."""

    weights: Checkpoint
    base: Fingerprint | None
    news: Checkpoint
    fit: Fit | None = None
    keeping: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext


class Deliveries:
    """Each rank keeps its own slices on the host, so that it can mend drift and undo a load by itself."""

    def __init__(self, team: Team, loader: Loader, threads: Threads) -> None:
        self._team, self._loader, self._threads = team, loader, threads
        self._slices, self._wants = NOTHING, list[Want]()
        self._catalogs, self._orders = CachedExchange[_Catalog](team), CachedExchange[_Order](team)
        self._owners, self._ordered = Last(_owners), Last(_orders)

    def deliver(self, model: Weights | None, lanes: list[MemoryReplica], version: Fingerprint) -> Delivery:
        self._slices = folded(self._slices)
        owners, configs = self._catalog([lane.staged or lane.committed for lane in lanes])
        fits: list[Fit] = []

        def report() -> tuple[set[str], Fingerprint | None]:
            fits.extend([] if model is None else [self._loader.fit(model, owners, configs)])
            return fits[0].strangers if fits else set(), self._slices.expected

        is_level = self._team.together(report, _are_level_if_all_is_taken)
        fit = fits[0] if fits else None
        wants = fit.needs.wants if fit else list(map(Want.whole, owners))
        asked = self._ordered(wants, owners, self._wants if is_level else [])
        orders = self._orders.exchange(asked)
        answers = self._team.exchange(lambda: self._answers(orders, lanes))

        held = {segment.spec: segment.content for _, segment in self._slices.segments()}
        segments, changed = [], []
        for rank, order in asked.items():
            for want, has_it in order:
                delta, below = answers[rank][want.spec], held[want.spec] if has_it else None
                content = Updated(below, delta) if isinstance(below, Memory) else Memory(delta.values.view(np.uint8))
                segments.append(Segment(want.spec, content))
                changed += [] if delta.is_empty else segments[-1:]
        slices = Checkpoint("this rank's slices", {"": segments}, expected=version)
        news = Checkpoint("the changes", {"": changed})
        return Delivery(slices, self._slices.expected, news, fit, partial(self._keeping, slices, wants))

    @contextlib.contextmanager
    def _keeping(self, slices: Checkpoint, wants: list[Want]) -> Iterator[None]:
        self._slices, self._wants = NOTHING, []  # if this is interrupted, nothing is known to be level with the lanes
        yield
        self._slices, self._wants = slices, wants

    def _catalog(self, lanes: list[Checkpoint]) -> tuple[dict[Spec, int], dict[str, bytes]]:
        """The owner of each tensor of all ranks' lanes, and the configs in them."""
        specs = [segment.spec for lane in lanes for segment in model_tensors(lane)]
        configs = {path: data for lane in lanes for path, data in configs_of(lane).items()}
        catalogs = self._catalogs.exchange(dict.fromkeys(range(self._team.size), (specs, configs)))
        owners = self._owners({rank: specs for rank, (specs, _) in catalogs.items()})
        return owners, {path: data for _, files in catalogs.values() for path, data in files.items()}

    def _answers(self, orders: dict[int, _Order], lanes: list[MemoryReplica]) -> dict[int, Changes]:
        staged = {s.spec: s for lane in lanes for s in model_tensors(lane.staged or lane.committed)}
        unchanged = {s.spec for lane in lanes if not lane.staged for s in model_tensors(lane.committed)}
        askers: dict[tuple[tuple[Spec, ...], bool], list[tuple[int, Want]]] = {}
        for rank, order in orders.items():
            for want, has_it in order:
                askers.setdefault((want.pieces, has_it), []).append((rank, want))
        answers = {rank: Changes() for rank in orders}
        for (pieces, has_it), wanting in askers.items():
            deltas = [
                _since(staged[spec], spec in unchanged) if has_it else whole_delta(staged[spec]) for spec in pieces
            ]
            delta = tiled(pieces, deltas)
            cuts = {part: part.cut(delta) for part in {want.slice for _, want in wanting}}
            for rank, want in wanting:
                cut = cuts[want.slice]
                is_lent = rank == self._team.rank and cut.is_whole  # a lane's memory changes when it is folded
                answers[rank][want.spec] = Delta.whole(cut.values.copy()) if is_lent else cut
        return answers

    def seeds(self, model: Weights | None, outlines: Mapping[str, Checkpoint]) -> dict[str, list[Checkpoint]]:
        """What the models hold of this rank's lanes. Each is also offered as the whole, which may be a public base."""
        gathered, lanes = self._gathered(model, list(outlines.values())), dict[str, Checkpoint]()

        def hashed() -> list[tuple[Spec, bytes]]:
            found: list[tuple[Spec, bytes]] = []
            for name, outline in outlines.items():
                specs = {path: [s.spec for s in own if s.spec.is_tensor] for path, own in outline.files.items()}
                if outline.tensors() and all(spec in gathered for own in specs.values() for spec in own):
                    files = {path: [gathered[spec] for spec in own] for path, own in specs.items() if own}
                    lane = Checkpoint("the model", files, is_tensors_only=True)
                    digests = scan(lane, self._threads, "hash")
                    lanes[name] = replace(lane, expected=lane.fingerprint(digests))
                    found += zip((segment.spec for _, segment in lane.segments()), digests, strict=True)
            return found

        whole = self._team.together(hashed, _fingerprint_of_all)
        return {name: [lane, replace(lane, expected=whole)] for name, lane in lanes.items()}

    def _gathered(self, model: Weights | None, outlines: list[Checkpoint]) -> dict[Spec, Segment]:
        """The owners learn who has which slice, and ask for each once."""
        owners, configs = self._catalog(list(map(_without_unknown_files, outlines)))
        held: dict[Want, Callable[[], torch.Tensor]] = {}

        def offers() -> dict[int, _Order]:
            with contextlib.suppress(PulseError):  # whether the model fits is judged on the verified version
                held.update({} if model is None else wanted_tensors(self._loader.fit(model, owners, configs)))
            return _orders(list(held), owners, [])

        givers: dict[tuple[Spec, ...], dict[Slice, tuple[int, Want]]] = {}
        for rank, order in sorted(self._team.exchange(offers).items(), key=lambda item: item[0] != self._team.rank):
            for want in (want for want, _ in order if want.slice.elements or want.slice.is_whole):
                givers.setdefault(want.pieces, {}).setdefault(want.slice, (rank, want))
        givers = {pieces: parts for pieces, parts in givers.items() if cover(list(parts))}
        asked: dict[int, list[Want]] = {}
        for rank, want in (giver for parts in givers.values() for giver in parts.values()):
            asked.setdefault(rank, []).append(want)

        def given(wants: list[Want]) -> dict[Spec, np.ndarray]:
            return {want.spec: as_words(held[want]().to("cpu", torch_dtype(want.spec))) for want in wants}

        requests = self._team.exchange(lambda: asked)
        words = self._team.exchange(lambda: {rank: given(wants) for rank, wants in requests.items()})
        gathered = {}
        for pieces, parts in givers.items():
            whole = assembled([(part, Delta.whole(words[rank].pop(want.spec))) for part, (rank, want) in parts.items()])
            for spec, piece in zip(pieces, whole.split([spec.elements for spec in pieces]), strict=True):
                gathered[spec] = Segment(spec, Memory(piece.values.view(np.uint8)))
        return gathered


def _owners(catalogs: dict[int, list[Spec]]) -> dict[Spec, int]:
    return {spec: rank for rank, specs in catalogs.items() for spec in specs}


def _orders(wants: list[Want], owners: dict[Spec, int], fulfilled: list[Want]) -> dict[int, _Order]:
    orders, has = dict[int, _Order](), set(fulfilled)
    for want in wants:
        orders.setdefault(owners[want.pieces[0]], []).append((want, want in has))
    return orders


def _since(segment: Segment, is_unchanged: bool) -> Delta:
    """Since the committed version."""
    if is_unchanged:
        return Delta.whole(np.empty(0, element_type(segment.spec)))
    return segment.content.delta if isinstance(segment.content, Updated) else whole_delta(segment)


def _are_level_if_all_is_taken(reports: list[tuple[set[str], Fingerprint | None]]) -> list[bool]:
    """Whether all ranks hold one version. The stages of a pipeline each take their own layers."""
    check_no_strangers(set.intersection(*(strangers for strangers, _ in reports)))
    return [len({version for _, version in reports}) == 1] * len(reports)


def _without_unknown_files(outline: Checkpoint) -> Checkpoint:
    """A patch does not spell out a config that has stayed."""
    unknown = {path for path, s in outline.segments() if isinstance(s.content, Zeros)}
    return outline.without(unknown - {path for path, segment in outline.segments() if segment.spec.is_tensor})


def _fingerprint_of_all(shares: list[list[tuple[Spec, bytes]]]) -> list[Fingerprint]:
    digests = dict(item for share in shares for item in share)
    return [fingerprint([("", list(digests))], list(digests.values()))] * len(shares)
