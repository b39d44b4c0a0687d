"""Patch sizes against the entropy limit and the peers. Every round trip is checked."""

import filecmp
import time
from pathlib import Path
from typing import NamedTuple

import pulse_cli
from benchmarks import peers, report
from benchmarks.entropy import limit_bytes
from benchmarks.timing import PULSE, THREADS, assert_same, run, scratch
from benchmarks.workloads import PAIRS, pair, tensors


def _tools(old: Path, new: Path, folder: Path) -> dict[str, tuple[int, float]]:
    """Bytes and seconds to encode, of installed programs on the weights file."""
    patch, out, zstd = folder / "patch", folder / "file", ["zstd", "-qqf", "--long=30", f"--patch-from={old}"]
    xdelta = ["xdelta3", "-f", "-B", 1 << 29, "-s", old]
    commands = {
        "zstd --patch-from": ([*zstd, f"-T{THREADS}", new, "-o", patch], [*zstd, "-d", patch, "-o", out]),
        "xdelta3": ([*xdelta, new, patch], [*xdelta, "-d", patch, out]),
    }
    results = {}
    for name, (encode, decode) in commands.items():
        start = time.perf_counter()
        run(*encode)
        results[name] = patch.stat().st_size, time.perf_counter() - start
        run(*decode)
        assert filecmp.cmp(out, new, shallow=False)
    return results | {"ZipNN delta": _zipnn(old, new)}


def _zipnn(old: Path, new: Path) -> tuple[int, float]:
    from zipnn import ZipNN

    coder, start = ZipNN(bytearray_dtype="bfloat16", delta_compressed_type="byte", threads=THREADS), time.perf_counter()
    patch = coder.compress(new.read_bytes(), delta_second_data=old.read_bytes())
    seconds = time.perf_counter() - start
    assert coder.decompress(patch, delta_second_data=old.read_bytes()) == new.read_bytes()
    return len(patch), seconds


class Figures(NamedTuple):
    info: pulse_cli.PatchInfo
    limit: float
    sizes: dict[str, int]
    times: dict[str, float]  # against that of `pulse diff`


def figures_of(name: str) -> Figures:
    base, target = pair(name)
    with scratch() as folder:
        start = time.perf_counter()
        run(PULSE, "diff", base, target, "-o", folder / "patch", "--threads", THREADS)
        own_seconds, info = time.perf_counter() - start, pulse_cli.inspect(folder / "patch")
        pulse_cli.apply(base, folder / "patch", folder / "out")
        assert_same(target, folder / "out")
        plain = pulse_cli.diff(base, target, folder / "patch", codec="plain", force=True)
        tools = _tools(base / "model.safetensors", target / "model.safetensors", folder)
    old, new = tensors(base), tensors(target)
    sizes = {"pulse": info.patch_bytes, "pulse, plain codec": plain.patch_bytes}
    for peer_name, peer in peers.OURS.items():
        peer.decode(old, coded := peer.encode(old, new))
        sizes[f"{peer_name} (our version)"] = sum(len(data) for data, _ in coded)
    sizes |= {tool: size for tool, (size, _) in tools.items()}
    times = {tool: spent / own_seconds for tool, (_, spent) in tools.items()}
    return Figures(info, limit_bytes(old, new), sizes, times)


def measure() -> str:
    figures = {name: figures_of(name) for name in PAIRS}
    infos = {name: own.info for name, own in figures.items()}
    limits = {name: own.limit for name, own in figures.items()}
    sizes = {name: own.sizes for name, own in figures.items()}
    codecs = list(sizes["typical"])
    rows = [
        ["weights changed", *(f"{info.density:.2%}" for info in infos.values())],
        ["entropy limit, MB", *(f"{limit / 1e6:.3f}" for limit in limits.values())],
        *([f"{codec}, MB", *(f"{own[codec] / 1e6:.3f}" for own in sizes.values())] for codec in codecs),
        ["**pulse against the limit**", *(f"{sizes[name]['pulse'] / limits[name]:.3f}x" for name in PAIRS)],
        [
            "**best peer against pulse**",
            *(f"{min(own[c] for c in codecs[2:]) / own['pulse']:.2f}x" for own in sizes.values()),
        ],
        ["**checkpoint against pulse**", *(f"{info.ratio:.0f}x" for info in infos.values())],
        *(
            [f"time of {tool} against `pulse diff`", *(f"{own.times[tool]:.1f}x" for own in figures.values())]
            for tool in figures["typical"].times
        ),
    ]
    drawing, names = report.figure(), [name for name in PAIRS if name != "distilgpt2"]
    axes, shares = drawing.add_subplot(), [100 * infos[name].density for name in names]
    for codec in codecs:
        axes.plot(
            shares,
            [8 * sizes[n][codec] / infos[n].changed for n in names],
            "o-",
            label=codec,
            lw=3 if codec == "pulse" else 1,
        )
    axes.plot(shares, [8 * limits[n] / infos[n].changed for n in names], "k:", label="entropy limit")
    axes.set(xscale="log", yscale="log", xlabel="weights changed, %", ylabel="bits per changed weight")
    axes.set_xticks(shares, [f"{share:.1f}" for share in shares])
    axes.set_yticks([5, 10, 20, 50, 100], ["5", "10", "20", "50", "100"])
    axes.minorticks_off()
    drawing.legend(loc="outside right center", frameon=False)
    return report.table(["pair", *PAIRS], rows) + "\n\n" + report.picture(drawing, "sizes", "Bits per changed weight")
