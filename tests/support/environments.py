"""Environments of their own, for the light install on this processor and on an emulated ARM."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

LIGHT = Path(__file__).parents[2] / "light"
_UV = [sys.executable, "-m", "uv", "--quiet"]
_INSTALL = [*_UV, "pip", "install", "--reinstall-package", "vlachunk-light"]
_ARM_LIBRARIES = Path("/usr/aarch64-linux-gnu/lib")
_CORTEX_A76 = """processor\t: 0
Features\t: fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x4
CPU part\t: 0xd0b
CPU revision\t: 1

"""


def make_environment(folder, *requirements):
    """Return the folder of its programs."""
    subprocess.run([*_UV, "venv", "--python", sys.executable, folder], check=True)
    install = [*_INSTALL, "--compile-bytecode", "--python", folder / "bin/python"]
    subprocess.run([*install, *requirements], check=True)
    return folder / "bin"


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file() and not path.is_symlink())


def make_arm_environment(folder, *requirements):
    """Return the command that runs its Python, on an emulated Raspberry Pi 5."""
    if not (shutil.which("qemu-aarch64") and shutil.which("micromamba") and _ARM_LIBRARIES.is_dir()):
        pytest.skip("needs qemu-user, libc6-arm64-cross and micromamba")
    prefix, root = folder / "python", folder / "root"
    create = ["micromamba", "create", "--yes", "--quiet", "--no-pyc", "--prefix", prefix]
    channel = ["--override-channels", "--channel", "conda-forge", "--platform", "linux-aarch64"]
    subprocess.run([*create, *channel, "python=3.12", "libstdcxx"], check=True)
    target = ["--target", prefix / "lib/python3.12/site-packages", "--python-version", "3.12"]
    platform = ["--python-platform", "aarch64-manylinux_2_28", "--compile-bytecode"]
    subprocess.run([*_INSTALL, *target, *platform, *requirements], check=True)
    (root / "proc").mkdir(parents=True)
    (root / "proc/cpuinfo").write_text(_CORTEX_A76)  # ONNX Runtime crashes on the host's
    (root / "lib").symlink_to(_ARM_LIBRARIES)
    return ["qemu-aarch64", "-cpu", "cortex-a76", "-L", root, prefix / "bin/python3.12"]
