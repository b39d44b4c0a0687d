"""Whole commands against `cat` and `cp`, at several sizes."""

import shutil
from functools import partial
from pathlib import Path

import pulse_cli
from benchmarks import report
from benchmarks.timing import PULSE, THREADS, assert_same, peak_bytes, race, remove, run, scratch
from benchmarks.workloads import ROOT, enlarged, pair
from pulse_cli.commands.text import size

_RAM_DISK = Path("/dev/shm")


def _copy_and_sync(source: Path, out: Path) -> None:
    run("cp", "-r", "--reflink=never", source, out)
    run("sync", "-f", out)


def _at_size(times: int) -> dict[str, float]:
    base, target = enlarged(times)
    with scratch() as folder:
        out, rounds = folder / "out", 5 if times <= 10 else 1
        diff = [PULSE, "diff", base, target, "-o", folder / "patch", "--threads"]
        apply = [PULSE, "apply", base, folder / "patch", "-o", out, "--threads", THREADS]
        peak = max(peak_bytes(*diff, THREADS), peak_bytes(*apply))
        assert_same(target, out)
        remove(out)
        readers = {"cat": partial(run, "cat", *base.iterdir(), *target.iterdir())}
        readers |= {"diff": partial(run, *diff, THREADS), "one thread": partial(run, *diff, 1)}
        writers = {"cp": partial(_copy_and_sync, target, out), "apply": partial(run, *apply)}
        info = pulse_cli.inspect(folder / "patch")
        facts = {"peak": peak, "bytes": info.target_bytes, "ratio": info.ratio}
        return race(readers, rounds) | race(writers, rounds, partial(remove, out)) | facts


def _in_ram_disk() -> str:
    base, target = enlarged(10)
    with scratch(_RAM_DISK) as folder:
        model, copy, patches = (
            shutil.copytree(base, folder / "model"),
            folder / "copy",
            [folder / "back", folder / "forth"],
        )
        pulse_cli.diff(target, base, patches[0])
        pulse_cli.diff(base, target, patches[1])

        def in_place() -> None:
            patches.reverse()
            run(PULSE, "apply", model, patches[0], "--in-place", "--threads", THREADS)

        seconds = race({"pulse": in_place, "cp": partial(run, "cp", "-r", model, copy)}, 5, partial(remove, copy))
        assert_same(target, model)
    return f"{seconds['pulse']:.2f} s, **{seconds['pulse'] / seconds['cp']:.2f}x** the time of `cp`"


def measure() -> str:
    one = (pair("typical")[0] / "model.safetensors").stat().st_size
    has_room = shutil.disk_usage(ROOT).free > 4 * 52 * one
    results = {times: _at_size(times) for times in ([1, 10, 52] if has_room else [1, 10])}
    remove(ROOT / "typical-x52")
    rows = [
        [
            size(r["bytes"]),
            *(f"{r['diff']:.2f} s", f"**{r['diff'] / r['cat']:.2f}x**", f"{r['one thread'] / r['diff']:.2f}x"),
            *(f"{r['apply']:.2f} s", f"**{r['apply'] / r['cp']:.2f}x**", size(r["peak"])),
        ]
        for r in results.values()
    ]
    heads = [
        "checkpoint",
        "`diff`",
        "against `cat`",
        "gain of 2 threads",
        "`apply`",
        "against `cp` + `sync`",
        "peak memory",
    ]
    example = size(results[10]["bytes"])
    growth = [f"{results[10][command] / results[1][command]:.1f}x" for command in ("diff", "apply")]
    return f"""{report.table(heads, rows)}

- Ten times the size takes {growth[0]} the time to diff, and {growth[1]} to apply.
- `apply --in-place` of {example} in a RAM disk: {_in_ram_disk()}.
- `pulse --help`: {race({"help": partial(run, PULSE, "--help")}, 9)["help"]:.2f} s."""
