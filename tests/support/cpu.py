"""Which of our kernels this CPU can run."""

import pytest

from vlachunk.models.kernels import library


def runs_here():
    try:
        return library.instruction_sets()
    except library.NoKernelsError:
        return []


needs_kernels = pytest.mark.skipif(not runs_here(), reason="needs Linux and AVX2")
