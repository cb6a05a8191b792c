"""Making a Python process on x86-64 Linux queue some code, which it then runs between two bytecodes.

Its main thread is borrowed for two calls that take no lock of malloc's and no GIL, and gets all its registers back.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from probe_lsp.daemon.symbols import Symbols
from probe_lsp.errors import ProbeError

_CONT, _GETREGS, _SETREGS, _DETACH = 7, 12, 13, 17
_GETREGSET, _SETREGSET, _SEIZE, _INTERRUPT, _GETSIGMASK, _SETSIGMASK = 0x4204, 0x4205, 0x4206, 0x4207, 0x420A, 0x420B
_VECTOR_REGISTERS = 0x202
_ANY_THREAD = 0x40000000
_DIRECTION_FLAG = 1 << 10
_RED_ZONE = 128
_FUTEX, _TO_BE_RESTARTED = 202, (-512, -516)
_REGISTERS = """r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax
rip cs eflags rsp ss fs_base gs_base ds es fs gs"""
_ARGUMENTS = ("rdi", "rsi", "rdx", "rcx", "r8", "r9")
LONGEST_WAIT_SECONDS = 5.0

_libc = ctypes.CDLL(None, use_errno=True)


class _Registers(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint64) for name in _REGISTERS.split())


def queue_code(pid: int, code: bytes) -> None:
    """If this process dies in here, so may the other. Raises PermissionError where ptrace is forbidden."""
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as file:
        memory = file.fileno()
        symbols = Symbols(pid, memory)
        allocate, add_pending_call, run, version = map(
            symbols.find, ("mmap", "Py_AddPendingCall", "PyRun_SimpleString", "Py_Version")
        )
        if not (allocate and add_pending_call and run):
            raise ProbeError("it is not a CPython that exports its functions")
        if not version:
            raise ProbeError("it runs a Python before 3.11, and probe needs 3.11 or later")
        thread = _Thread(pid, memory)
        with thread.borrowed():
            protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            page = thread.call(allocate, 0, len(code) + 1, protection, flags, -1, 0)
            if ctypes.c_int64(page).value == -1:
                raise ProbeError("it has no memory left")
            os.pwrite(memory, code, page)
            if ctypes.c_int32(thread.call(add_pending_call, run, page)).value:
                raise ProbeError("its queue of pending calls is full")


class _Thread:
    def __init__(self, pid: int, memory: int) -> None:
        self._pid, self._memory = pid, memory
        self._saved = _Registers()
        self._held_signals: list[int] = []

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        self._ptrace(_SEIZE)
        self._stop()
        with ExitStack() as undo:
            undo.callback(self._release)
            vectors = ctypes.create_string_buffer(1 << 16)
            span = (ctypes.c_size_t * 2)(ctypes.addressof(vectors), len(vectors))
            mask = ctypes.c_uint64()
            for get, put, argument, value in (
                (_GETREGS, _SETREGS, 0, self._saved),
                (_GETREGSET, _SETREGSET, _VECTOR_REGISTERS, span),
                (_GETSIGMASK, _SETSIGMASK, 8, mask),
            ):
                self._ptrace(get, argument, ctypes.addressof(value))
                undo.callback(self._ptrace, put, argument, ctypes.addressof(value))
            # Signals wait in the kernel meanwhile, but for the one that ends a call.
            blocked = ctypes.c_uint64(~(1 << signal.SIGSEGV - 1))
            self._ptrace(_SETSIGMASK, 8, ctypes.addressof(blocked))
            yield
            # A wait for a lock or a thread ends as a signal would end it: Python runs its pending calls, and waits on.
            if self._saved.orig_rax == _FUTEX and ctypes.c_int64(self._saved.rax).value in _TO_BE_RESTARTED:
                self._saved.rax = -errno.EINTR

    def call(self, function: int, *arguments: int) -> int:
        """The function returns to address 0, and the fault there stops the thread again."""
        registers = _Registers.from_buffer_copy(self._saved)
        for name, value in zip(_ARGUMENTS, arguments, strict=False):
            setattr(registers, name, value)
        registers.rsp = ((registers.rsp - 2 * _RED_ZONE) & ~15) - 8
        # Without `orig_rax`, the kernel would restart an interrupted system call at the new address.
        registers.rip, registers.rax, registers.orig_rax = function, 0, -1
        registers.eflags &= ~_DIRECTION_FLAG
        os.pwrite(self._memory, bytes(8), registers.rsp)
        self._ptrace(_SETREGS, 0, ctypes.addressof(registers))
        while True:
            self._ptrace(_CONT)
            status = self._wait(LONGEST_WAIT_SECONDS)
            if status is None:
                # It waits for a lock that it held itself when it was stopped, so the call is given up.
                self._ptrace(_INTERRUPT)
                self._wait(float("inf"))
                raise ProbeError("it was interrupted at a bad moment: try again")
            if os.WSTOPSIG(status) == signal.SIGSEGV:
                break
            if not status >> 16:
                self._held_signals.append(os.WSTOPSIG(status))
        self._ptrace(_GETREGS, 0, ctypes.addressof(registers))
        if registers.rip:
            raise ProbeError("a call in it failed")
        return int(registers.rax)

    def _stop(self) -> None:
        self._ptrace(_INTERRUPT)
        while (status := self._wait(LONGEST_WAIT_SECONDS)) is not None:
            if status >> 16:
                return
            # A signal came first, and is passed on.
            self._ptrace(_INTERRUPT)
            self._ptrace(_CONT, 0, os.WSTOPSIG(status))
        raise ProbeError("its main thread is stuck in the kernel")

    def _release(self) -> None:
        for number in self._held_signals:
            os.kill(self._pid, number)
        self._ptrace(_DETACH)

    def _wait(self, seconds: float) -> int | None:
        deadline = time.monotonic() + seconds
        while True:
            pid, status = os.waitpid(self._pid, os.WNOHANG | _ANY_THREAD)
            if pid and os.WIFSTOPPED(status):
                return status
            if pid:
                raise ProcessLookupError
            if time.monotonic() > deadline:
                return None
            time.sleep(0.0001)

    def _ptrace(self, request: int, address: int = 0, data: int = 0) -> None:
        if _libc.ptrace(request, self._pid, ctypes.c_void_p(address), ctypes.c_void_p(data)) == -1:
            number = ctypes.get_errno()
            raise OSError(number, os.strerror(number))
