"""Garbage collector and allocator tuning for the `vpeg` process and Ray workers.

Ray workers preload a standalone copy of this file, so it imports only the standard library.
"""

import atexit
import ctypes
import gc
import platform
import sys
from functools import cache

# Parameter numbers of glibc's mallopt(3).
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4

TRIM_THRESHOLD_BYTES = 512 << 20
FULL_COLLECTION_THRESHOLD = 1000


@cache
def configure_process() -> None:
    """Reduce the time that this process spends on memory management. Only the first call acts."""
    # Importing torch, Ray and MLflow creates a million long-lived objects, which every full
    # collection traverses, as does the one at exit. The younger generations keep their thresholds.
    young_threshold, middle_threshold, _ = gc.get_threshold()
    gc.set_threshold(young_threshold, middle_threshold, FULL_COLLECTION_THRESHOLD)
    atexit.register(_skip_final_collection)

    # By default glibc returns each step's tensors to the kernel, and the next step page-faults.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)


def _skip_final_collection() -> None:
    # Triton prints a long leak report for every object that is still uncollected at exit.
    if "triton" not in sys.modules:
        gc.freeze()
