"""Our C kernels for x86 CPUs, which are compiled on the user's machine, once."""

import ctypes
import hashlib
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from vlachunk.errors import VlachunkError
from vlachunk.files import cached_on_disk

_AVX2 = ("avx2", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
INSTRUCTION_SETS = {
    "AVX2": _AVX2,
    "AVX2 VNNI": (*_AVX2, "avx_vnni"),
    "AVX-512": _AVX512,
    "AVX-512 VNNI": (*_AVX512, "avx512_vnni"),
}
"""The CPU flags that each needs, as Linux spells them."""

# The kernels share torch's threads, as torch has already loaded OpenMP's library.
_OPTIONS = ("-O3", "-shared", "-fPIC", "-fopenmp", "-fno-math-errno", "-ffp-contract=fast", "-Wl,-Bsymbolic")
_SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
_COMPILER_LIMIT_S = 120

_POINTER = ctypes.c_void_p
_SIZE = ctypes.c_int64
_CONVOLUTION_ARGUMENTS = (*[_POINTER] * 3, _SIZE, _POINTER, _POINTER, _SIZE, _POINTER, _SIZE)
_ARGUMENTS = {
    "panel_columns": (),
    "row_block_bytes": (),
    "packed_bytes": (_SIZE, _SIZE),
    "memory_bytes": (_SIZE, _SIZE),
    "pack": (_POINTER, *[_SIZE] * 3, _POINTER, _SIZE),
    "round_rows": (_POINTER, _SIZE, _SIZE, ctypes.c_double, _SIZE, *[_POINTER, _SIZE] * 3),
    "matmul": (_POINTER, _SIZE, _POINTER, _POINTER, *[_SIZE] * 5, *[_POINTER, _SIZE] * 2),
    "rotate": (*[_POINTER] * 3, *[_SIZE] * 5, *[_POINTER] * 3, _SIZE),
    "attend": (*[_POINTER] * 4, *[_SIZE] * 5, _POINTER, _POINTER, _SIZE),
    "convolve": _CONVOLUTION_ARGUMENTS,
    "winograd_1d": _CONVOLUTION_ARGUMENTS,
    "winograd_scratch_floats": (_POINTER, _SIZE),
    "winograd_2d": (*[_POINTER] * 5, _SIZE, _POINTER, _POINTER, _SIZE),
    "group_norm": (
        *(_POINTER, *[_SIZE] * 4, ctypes.c_double, *[_POINTER] * 3, _SIZE),
        *(_POINTER, _SIZE, _POINTER, _SIZE, _SIZE, _POINTER, _POINTER, _SIZE),
    ),
    "max_pool": (_POINTER, *[_SIZE] * 4, _POINTER, _SIZE),
}
BLOCK = 256  # as in integers.h: the values of a row that share a scale
ACTIVATION_CODES = {None: 0, "silu": 1, "gelu_pytorch_tanh": 2, "relu": 3, "mish": 4}  # as in activation.h


class NoKernelsError(VlachunkError):
    """Why this machine cannot run our kernels."""


@cache
def cpu_description() -> dict[str, str]:
    """Return the CPU's `model name` and `flags`, where the system gives them."""
    path = Path("/proc/cpuinfo")
    text = path.read_text() if path.exists() else ""
    return dict(re.findall(r"^(model name|flags)\s*: (.*)", text, re.MULTILINE))


def instruction_sets() -> list[str]:
    """Return the instruction sets of our kernels that this CPU has."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise NoKernelsError(
            f"they are for Linux on x86-64, and this is {sys.platform} on {platform.machine()}"
        )
    flags = set(cpu_description().get("flags", "").split())
    found = [name for name, needed in INSTRUCTION_SETS.items() if flags.issuperset(needed)]
    if not found:
        raise NoKernelsError("this CPU has no AVX2")
    return found


def build_key(instruction_set: str) -> object:
    """Return all that a build depends on, as machines with other compilers and CPUs may share the cache."""
    source = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()
    # The macros name the compiler's version, and each instruction that it may use here.
    macros = _run_compiler(instruction_set, "-dM", "-E", "-x", "c", os.devnull)
    return source, _compiler(), _OPTIONS, sorted(macros.splitlines()), platform.libc_ver()


@cache
def load_library(instruction_set: str, is_int8: bool = False) -> ctypes.CDLL:
    """Return the kernels, whose integers are int16 or int8."""
    key = build_key(instruction_set), is_int8
    code = cached_on_disk("kernels", key, lambda: compile_library(instruction_set, is_int8))
    try:
        # A private copy, so that what runs is what was verified.
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kernels.so")
            path.write_bytes(code)
            library = ctypes.CDLL(str(path))
    except OSError as error:
        raise NoKernelsError(f"their library did not load from TMPDIR ({error})") from error
    for name, arguments in _ARGUMENTS.items():
        function = getattr(library, name)
        function.argtypes = arguments
        function.restype = _SIZE
    return library


def compile_library(instruction_set: str, is_int8: bool = False) -> bytes:
    sources = [str(path) for path in _SOURCES if path.suffix == ".c"]
    return _run_compiler(instruction_set, *sources, "-DINT8" if is_int8 else "-UINT8", "-lm")


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or "cc")


def _run_compiler(instruction_set: str, *arguments: str) -> bytes:
    """Return the contents of the compiler's output file."""
    compiler = _compiler()
    targets = [f"-m{flag.replace('_', '')}" for flag in INSTRUCTION_SETS[instruction_set]]
    try:
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "output")
            command = [*compiler, *_OPTIONS, *targets, *arguments, "-o", str(output)]
            subprocess.run(command, check=True, capture_output=True, timeout=_COMPILER_LIMIT_S)
            return output.read_bytes()
    except FileNotFoundError as error:
        raise NoKernelsError(
            f"they need a C compiler, and `{compiler[0]}` was not found. Install gcc"
        ) from error
    except subprocess.CalledProcessError as error:
        lines = error.stderr.decode(errors="replace").splitlines()
        cause = next((line for line in lines if "error" in line), f"exit status {error.returncode}")
        raise NoKernelsError(f"`{compiler[0]}` could not compile them ({cause.strip()})") from error
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoKernelsError(f"`{compiler[0]}` could not compile them ({error})") from error
