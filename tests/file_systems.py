"""Doubles of the file systems of a mounted cloud drive, of Windows, and of a full or read-only disk."""

import builtins
import errno
import fcntl
import io
import os
import resource
import signal
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import psutil

POSIX_MODULES = ("fcntl", "grp", "pty", "pwd", "resource", "termios", "tty")
POSIX_ATTRIBUTES = {
    os: "fork fchown chown getuid geteuid getgid killpg mkfifo posix_fadvise pread pwrite fdatasync sync statvfs "
    "sched_getaffinity sysconf uname O_DIRECTORY O_NONBLOCK O_NOFOLLOW O_TMPFILE",
    signal: "SIGALRM SIGHUP SIGKILL SIGPIPE SIGQUIT SIGUSR1 SIGUSR2 alarm pthread_kill pthread_sigmask setitimer",
}


def _is_under(path, root):
    return not isinstance(path, int) and Path(os.path.abspath(os.fsdecode(path))).is_relative_to(root)


def _get_descriptor_path(descriptor):
    return os.readlink(f"/proc/self/fd/{descriptor}")


def _fail_if(owner, name, should_fail, error_number):
    """Return a patch with which `owner.name` raises `error_number` for the arguments that `should_fail` accepts."""
    original = getattr(owner, name)

    def call_or_fail(*arguments, **options):
        if should_fail(*arguments, **options):
            raise OSError(error_number, os.strerror(error_number), str(arguments[0]))
        return original(*arguments, **options)

    return patch.object(owner, name, call_or_fail)


@contextmanager
def mount_drive(root, *, renames_files):
    """Below `root`, remove locks, fsync, links, modes and directory renames, and optionally file renames."""

    def is_path_on_drive(*paths, **options):
        return any(_is_under(path, root) for path in paths)

    def is_descriptor_on_drive(descriptor, *arguments):
        return _is_under(_get_descriptor_path(descriptor), root)

    def is_unsupported_rename(source, destination):
        return _is_under(source, root) and (os.path.isdir(source) or not renames_files)

    with ExitStack() as stack:
        for name in ("link", "symlink", "chmod"):
            stack.enter_context(_fail_if(os, name, is_path_on_drive, errno.ENOTSUP))
        for owner, name in ((os, "fsync"), (os, "fchmod"), (fcntl, "flock"), (fcntl, "lockf")):
            stack.enter_context(_fail_if(owner, name, is_descriptor_on_drive, errno.ENOSYS))
        for name in ("rename", "replace"):
            stack.enter_context(_fail_if(os, name, is_unsupported_rename, errno.ENOSYS))
        yield


@contextmanager
def emulate_windows():
    """Remove POSIX modules, functions and signals, and refuse to rename, truncate or delete an open or mapped file.

    A lock file is exempt, because `filelock` has a Windows implementation that deletes it after closing it.
    """

    def is_in_use(*paths, dir_fd=None):
        directory = "" if dir_fd is None else _get_descriptor_path(dir_fd)
        paths = [os.path.abspath(os.path.join(directory, path)) for path in paths if not isinstance(path, int)]
        paths = [path for path in paths if not path.endswith("lock")]
        mapped_paths = Path("/proc/self/maps").read_text()
        open_paths = {file.path for file in psutil.Process().open_files()}
        return any(path in open_paths or f"{path}\n" in mapped_paths for path in paths)

    def is_rename_refused(source, destination):
        return os.path.exists(destination) or is_in_use(source)

    with ExitStack() as stack:
        # Windows implements this without `os.statvfs`.
        stack.enter_context(patch("shutil.disk_usage", return_value=psutil.disk_usage("/")))
        for name in ("replace", "unlink", "remove", "truncate"):
            stack.enter_context(_fail_if(os, name, is_in_use, errno.EACCES))
        stack.enter_context(_fail_if(os, "rename", is_rename_refused, errno.EACCES))
        for name in POSIX_MODULES:
            stack.callback(sys.modules.__setitem__, name, __import__(name))
            sys.modules[name] = None
        for module, names in POSIX_ATTRIBUTES.items():
            for name in names.split():
                # Linux's `filelock`, `shutil` and `os.process_cpu_count` use these, unlike their Windows versions.
                if not name.startswith(("O_", "sched_", "getuid", "geteuid")):
                    stack.callback(setattr, module, name, getattr(module, name))
                    delattr(module, name)
        yield


@contextmanager
def make_read_only(root):
    """Refuse to create, write, rename or delete anything below `root`. File modes would not restrict the superuser."""

    def is_write(path, mode="r", *arguments, **options):
        return _is_under(path, root) and bool(set(mode) & set("wax+"))

    def is_low_level_write(path, flags, *arguments, **options):
        return _is_under(path, root) and bool(flags & (os.O_WRONLY | os.O_RDWR))

    def is_new_directory(path, *arguments):
        return _is_under(path, root) and not os.path.exists(path)

    def is_change(path, *arguments, dir_fd=None):
        return _is_under(path if dir_fd is None else _get_descriptor_path(dir_fd), root)

    with ExitStack() as stack:
        for owner in (io, builtins):
            stack.enter_context(_fail_if(owner, "open", is_write, errno.EROFS))
        stack.enter_context(_fail_if(os, "open", is_low_level_write, errno.EROFS))
        stack.enter_context(_fail_if(os, "mkdir", is_new_directory, errno.EROFS))
        for name in ("rename", "replace", "rmdir", "truncate", "unlink"):
            stack.enter_context(_fail_if(os, name, is_change, errno.EROFS))
        yield


@contextmanager
def limit_file_size(max_bytes):
    """Make every write of this process beyond `max_bytes` of a file fail, in native code too, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def read_tree(root):
    """Return the content of each file below `root`, by relative path."""
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def write_tree(root, files):
    """Create the `files` that `read_tree` returned below `root`, and return `root`."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root
