"""What pyproject.toml cannot say: the optional C extension, and the two renamed packages."""

from pathlib import Path

from setuptools import Extension, find_packages, setup

# `kernels` and `formats` are other projects' names on PyPI, so ours install inside pulse_cli.
LAYERS = {"pulse_cli.kernels": "kernels", "pulse_cli.formats": "formats"}

native = Extension(
    "pulse_cli.kernels._native",
    sources=sorted(map(str, Path("kernels/c").glob("*.c"))),
    depends=sorted(map(str, Path("kernels/c").glob("*.h"))),
    # A fused multiply-add rounds once where NumPy rounds twice, and all back ends must agree.
    extra_compile_args=["-O3", "-std=gnu11", "-ffp-contract=off", "-fvisibility=hidden"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    optional=True,  # without a compiler, the NumPy kernels take over
)

setup(
    packages=[*find_packages(include=["pulse_cli*"], exclude=LAYERS), *LAYERS],  # an sdist has no links to find
    package_dir=LAYERS,
    package_data={"pulse_cli": ["py.typed"], "pulse_cli.kernels": ["*.pyi"]},
    include_package_data=False,
    ext_modules=[native],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
