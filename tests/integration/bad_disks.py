"""Ways for a dump directory to fail. Each yields the functions that break and mend it, and cleans up after itself."""

import ctypes
import os
import resource
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from ranks import wait_until

_libc = ctypes.CDLL(None, use_errno=True)
_DETACH = 2
# For the trainer. No mount is needed for this stall, and it notes what the training thread touches.
AUDIT = """
import sys, threading, time
def audit(event, arguments):
    if (event == "open" or event.startswith("os.")) and arguments and "/.probe" in str(arguments[0]):
        if threading.current_thread() is threading.main_thread():
            os.write(2, f"probe: the training thread did {event} {arguments}\\n".encode())
        while os.path.exists("stalled"):
            time.sleep(0.02)
sys.addaudithook(audit)
"""


def _mount(kind, folder, data):
    folder.mkdir(exist_ok=True)
    if _libc.mount(b"probe-test", bytes(folder), kind.encode(), ctypes.c_ulong(0), data.encode()):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _unmount(folder):
    _libc.umount2(bytes(folder), _DETACH)


@contextmanager
def _tmpfs(folder):
    try:
        _mount("tmpfs", folder, "size=8m")
    except OSError:
        pytest.skip("mounts are not allowed here")
    try:
        yield
    finally:
        _unmount(folder)


@contextmanager
def deleted(dumps, _):
    yield lambda: shutil.rmtree(dumps, ignore_errors=True), lambda: None


@contextmanager
def over_the_file_limit(_, trainers):
    def limit(size):
        for process in trainers.processes:
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    yield lambda: limit(0), lambda: limit(resource.RLIM_INFINITY)


@contextmanager
def stalled(dumps, _):
    flag = dumps.with_name("stalled")
    yield flag.touch, flag.unlink


@contextmanager
def full(dumps, _):
    def fill():
        with suppress(OSError):
            (dumps / "ballast").write_bytes(bytes(8 << 20))

    with _tmpfs(dumps):
        yield fill, (dumps / "ballast").unlink


@contextmanager
def read_only(dumps, _):
    def remount(flags):
        # It is refused while a file is open for writing.
        command = ["mount", "-o", f"remount,{flags}", dumps]
        wait_until(lambda: subprocess.run(command, capture_output=True).returncode == 0)

    with _tmpfs(dumps):
        yield lambda: remount("ro"), lambda: remount("rw")


@contextmanager
def without_a_server(dumps, _):
    """A FUSE file system that nobody serves, on top of the directory: as a hard NFS mount whose server is down."""
    devices = []

    def hang():
        devices.append(os.open("/dev/fuse", os.O_RDWR))
        _mount("fuse", dumps, f"fd={devices[0]},rootmode=40000,user_id={os.geteuid()},group_id={os.getegid()}")

    def release():
        if devices:
            _unmount(dumps)
            os.close(devices.pop())

    with _tmpfs(dumps):
        if not os.access("/dev/fuse", os.W_OK):
            pytest.skip("there is no FUSE here")
        try:
            yield hang, release
        finally:
            release()


@contextmanager
def frozen(dumps, _):
    image = Path(f"{dumps}.image")
    with image.open("wb") as file:
        file.truncate(32 << 20)
    dumps.mkdir()
    for command in (["mkfs.ext4", "-q", image], ["mount", "-o", "loop", image, dumps]):
        if not shutil.which(command[0]) or subprocess.run(command, capture_output=True).returncode:
            pytest.skip("loop mounts are not allowed here")

    def thaw():
        subprocess.run(["fsfreeze", "--unfreeze", dumps], capture_output=True)

    try:
        yield lambda: subprocess.run(["fsfreeze", "--freeze", dumps], check=True), thaw
    finally:
        thaw()
        _unmount(dumps)
