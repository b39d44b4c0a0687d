"""Writes tables and plots into the docs."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.figure import Figure

import pulse_cli
from benchmarks.timing import THREADS

DOCS = Path(__file__).parents[1] / "docs"


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [heads, ["---"] * len(heads), *rows])


def figure(columns: int = 1) -> Figure:
    return Figure(figsize=(3 + 4 * columns, 3.8), layout="constrained")


def picture(drawing: Figure, name: str, caption: str) -> str:
    (DOCS / "plots").mkdir(exist_ok=True)
    drawing.savefig(DOCS / "plots" / f"{name}.png", dpi=100)
    return f"![{caption}](plots/{name}.png)"


def publish(name: str, text: str) -> None:
    """Replace what stands between `<!-- name -->` and `<!-- end -->`."""
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or ["an unnamed processor"]
    method = f"`python -m benchmarks {name}` on {processor[0]}, {THREADS} threads, {pulse_cli.kernel_name()} kernel."
    section = f"<!-- {name} -->\n{text}\n\n<sub>{method}</sub>\n<!-- end -->"
    print(section, flush=True)
    for page in DOCS.glob("*.md"):
        page.write_text(re.sub(f"<!-- {name} -->.*?<!-- end -->", lambda _: section, page.read_text(), flags=re.DOTALL))
