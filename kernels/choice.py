"""Which kernel runs: the fastest one, unless PULSE_KERNEL names another."""

import functools
import logging
import os

from pulse_cli.kernels.reference import Kernel


class UnknownKernelError(ValueError):
    """PULSE_KERNEL names a kernel that cannot run here."""


@functools.cache
def available() -> dict[str, Kernel]:
    """The kernels of this installation and processor by name, the fastest last."""
    kernels = [Kernel()]
    try:
        from pulse_cli.kernels import native
    except ImportError:  # installed without a compiler
        logging.getLogger("pulse").warning("pulse is on the slow path: install it again with a C compiler")
    else:
        kernels += native.supported()
    return {kernel.name: kernel for kernel in kernels}


def kernel() -> Kernel:
    kernels = available()
    name = os.environ.get("PULSE_KERNEL") or next(reversed(kernels))
    if name not in kernels:
        raise UnknownKernelError(f"PULSE_KERNEL is {name!r}, but this machine offers {', '.join(kernels)}")
    return kernels[name]
