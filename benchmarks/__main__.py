"""python -m benchmarks [NAME ...] makes the workloads, measures, and rewrites the figures in docs/."""

import importlib
import sys

from benchmarks.report import publish

NAMES = [
    "sizes",
    "codec",
    "cores",
    "processes",
    "overheads",
    "gate",
    "saves",
    "streams",
    "round_trips",
    "fleet",
    "engines",
    "plugin",
    "in_memory",
    "ranks",
    "moe",
    "memory",
    "sparsity",
    "stochastic",
    "fp8",
    "gguf",
    "lora",
    "loco_grpo",
    "loco_speed",
    "loco_curves",
    "loco_defaults",
    "loco_scale",
    "gpu",
]

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]).difference(NAMES):
        sys.exit(f"there is no benchmark {min(unknown)}; choose from {', '.join(NAMES)}")
    for name in sys.argv[1:] or NAMES:
        if text := importlib.import_module(f"benchmarks.{name}").measure():
            publish(name, text)
