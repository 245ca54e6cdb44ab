"""The memory of this process, as Linux counts it."""

import ctypes
import gc
import re
from pathlib import Path


def resident(field: str = "VmRSS") -> int:
    """Bytes in use, once what is free has gone back to the system. "VmHWM" gives the peak."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])
