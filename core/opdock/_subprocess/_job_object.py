"""Windows' stand-in for a process group. The remote worker links to this file: import no opdock."""

import ctypes
import struct
import subprocess
import sys
import weakref
from typing import Any

assert sys.platform == "win32"

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateJobObjectW.restype = ctypes.c_void_p

_CREATE_SUSPENDED = 0x4
_CTRL_BREAK = 1
_ACCOUNTING, _EXTENDED_LIMITS = 1, 9
_NO_CRASH_DIALOG, _KILL_ON_CLOSE = 0x400, 0x2000
_LIMITS = struct.pack("16xI124x", _NO_CRASH_DIALOG | _KILL_ON_CLOSE)
_ACTIVE_PROCESSES = struct.Struct("40xI4x")


class JobProcess(subprocess.Popen[bytes]):
    """A process in a job object, with all that it starts. Windows ends them when this one ends."""

    def __init__(self, command: Any, *, creationflags: int = 0, **options: Any) -> None:
        self._job = ctypes.c_void_p(_checked(_kernel32.CreateJobObjectW(None, None)))
        weakref.finalize(self, _kernel32.CloseHandle, self._job)
        _checked(
            _kernel32.SetInformationJobObject(self._job, _EXTENDED_LIMITS, _LIMITS, len(_LIMITS))
        )
        # Suspended, or it could start a child before it is in the job.
        super().__init__(command, creationflags=creationflags | _CREATE_SUSPENDED, **options)
        handle = ctypes.c_void_p(self._handle)  # type: ignore[attr-defined]
        try:
            _checked(_kernel32.AssignProcessToJobObject(self._job, handle))
            # Popen has closed the thread's handle, which ResumeThread would need.
            if status := ctypes.WinDLL("ntdll").NtResumeProcess(handle):
                raise OSError(f"a new process cannot be resumed ({status & 0xFFFFFFFF:#x})")
        except BaseException:
            self.kill()
            self.wait()
            raise

    def interrupt(self) -> None:
        """Send Ctrl-Break to its process group; Ctrl-C cannot be sent to just one."""
        # Not os.kill, which in Python 3.11 raises SystemError if there is no console.
        _kernel32.GenerateConsoleCtrlEvent(_CTRL_BREAK, self.pid)

    def kill_all(self) -> None:
        _kernel32.TerminateJobObject(self._job, 1)

    def count_running(self) -> int:
        figures = ctypes.create_string_buffer(_ACTIVE_PROCESSES.size)
        _kernel32.QueryInformationJobObject(self._job, _ACCOUNTING, figures, len(figures), None)
        return int(_ACTIVE_PROCESSES.unpack(figures.raw)[0])


def _checked(result: int | None) -> int:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result
