"""What Python's library lacks on Windows: opening a file so that it can be renamed, and the layout of the cores."""

import ctypes
import msvcrt
import os
import sys
from ctypes import wintypes

assert sys.platform == "win32"  # tells mypy

_GENERIC_READ = 0x8000_0000
_SHARE_READ_WRITE_DELETE = 7
_OPEN_EXISTING = 3
_INVALID_HANDLE = -1
_RELATION_PROCESSOR_CORE = 0
_THIS_PROCESS = wintypes.HANDLE(-1)

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateFileW.restype = ctypes.c_ssize_t


def open_movable(path: str | os.PathLike[str], flags: int) -> int:
    """An opener for reading that, unlike Python's, lets the file be renamed and deleted meanwhile."""
    access = wintypes.DWORD(_GENERIC_READ)
    handle = _kernel32.CreateFileW(os.fspath(path), access, _SHARE_READ_WRITE_DELETE, None, _OPEN_EXISTING, 0, None)
    if handle == _INVALID_HANDLE:
        raise ctypes.WinError(ctypes.get_last_error())
    return msvcrt.open_osfhandle(handle, flags)


def core_records() -> bytes:
    """A SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX for each core."""
    size = wintypes.DWORD()
    _kernel32.GetLogicalProcessorInformationEx(_RELATION_PROCESSOR_CORE, None, ctypes.byref(size))
    records = ctypes.create_string_buffer(size.value)
    if not _kernel32.GetLogicalProcessorInformationEx(_RELATION_PROCESSOR_CORE, records, ctypes.byref(size)):
        raise ctypes.WinError(ctypes.get_last_error())
    return records.raw


def affinity() -> int | None:
    """A bit for each CPU that this process is held to, or None if it may use all."""
    ours = ctypes.c_size_t()
    systems = ctypes.c_size_t()
    _kernel32.GetProcessAffinityMask(_THIS_PROCESS, ctypes.byref(ours), ctypes.byref(systems))
    return None if ours.value == systems.value else ours.value
