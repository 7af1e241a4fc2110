"""A FUSE mount that passes through to a folder, and misbehaves on request as real volumes do."""

import errno
import fcntl
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path


def available():
    return bool(shutil.which("fusermount3")) and os.access("/dev/fuse", os.R_OK | os.W_OK)


class Mount:
    def __init__(self, path, backing, rules):
        self.path, self.backing, self._rules = path, backing, rules

    def set(self, **rules):
        """Replaces the rules.

        `write`, `append`, `rename`, `unlink`, `chmod`: [glob, error name], or [glob, "stuck"] to block.
        `mandatory_locks`: as under SMB, a lock refuses other locks and reads with EACCES.
        `no_direct`: refuse O_DIRECT. `unlisted`: a glob to leave out of listings.
        `bytes_per_second`: the rate of reads, and that of writes. `cached`: a file is fetched only once.
        """
        draft = self._rules.with_suffix(".draft")
        draft.write_text(json.dumps(rules))
        draft.replace(self._rules)

    def reads(self):
        """The time, the path and the bytes of each read under the rule `bytes_per_second`."""
        log = self._rules.with_name("reads.jsonl")
        return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []

    def struck(self):
        """The rules that have had an effect since this was last asked."""
        markers = list(self._rules.parent.glob("*.struck"))
        for marker in markers:
            marker.unlink()
        return {marker.stem for marker in markers}


@contextmanager
def mounted(home):
    path, backing, rules = home / "mount", home / "backing", home / "rules.json"
    path.mkdir(parents=True)
    backing.mkdir()
    mount = Mount(path, backing, rules)
    mount.set()
    server = subprocess.Popen([sys.executable, __file__, backing, path, rules])
    try:
        while not path.is_mount():
            assert server.poll() is None, "the FUSE server did not start"
            time.sleep(0.02)
        yield mount
    finally:
        mount.set()
        subprocess.run(["fusermount3", "-uz", path], check=False)
        server.kill()
        server.wait()


def serve(backing, path, rules_file):
    import mfusepy

    def rule(name):
        return json.loads(Path(rules_file).read_text()).get(name)

    def note(name):
        Path(rules_file).with_name(f"{name}.struck").touch()

    def hidden(name, path):
        if (glob := rule(name)) and fnmatch(path, glob):
            note(name)
            return True
        return False

    def check(name, path):
        while (found := rule(name)) and fnmatch(path, found[0]):
            note(name)
            if found[1] != "stuck":
                raise mfusepy.FuseOSError(getattr(errno, found[1]))
            time.sleep(0.05)

    free_at, lock, fetched = {"read": 0, "write": 0}, threading.Lock(), set()

    locked = {}

    def pace(direction, path, size):
        if rate := rule("bytes_per_second"):
            with lock:
                # A link does not save up its idle time, but the time between two requests is not idle.
                free_at[direction] = until = max(free_at[direction], time.monotonic() - 0.02) + size / rate
                if direction == "read":
                    with Path(rules_file).with_name("reads.jsonl").open("a") as log:
                        log.write(json.dumps([time.time(), path, size]) + "\n")
            time.sleep(max(0, until - time.monotonic()))

    class Passthrough(mfusepy.Operations):
        use_ns = True

        def init_with_config(self, conn_info, config):
            config.entry_timeout = config.attr_timeout = config.negative_timeout = 0

        def getattr(self, path, fh=None):
            stat = os.fstat(fh.fh) if fh else os.lstat(backing + path)
            plain = {
                f"st_{key}": getattr(stat, f"st_{key}") for key in ("mode", "nlink", "uid", "gid", "size")
            }
            return plain | {f"st_{key}time": getattr(stat, f"st_{key}time_ns") for key in "amc"}

        def readdir(self, path, fh):
            names = [each.name for each in Path(backing + path).iterdir()]
            shown = [name for name in names if not hidden("unlisted", f"{path}/{name}")]
            return [".", "..", *shown]

        def flock(self, path, fi, operation):
            try:
                fcntl.flock(fi.fh, operation | fcntl.LOCK_NB)
            except BlockingIOError:
                raise mfusepy.FuseOSError(errno.EACCES if rule("mandatory_locks") else errno.EAGAIN) from None
            locked.pop(fi.fh, None)
            if operation & fcntl.LOCK_EX:
                locked[fi.fh] = path
            return 0

        def open(self, path, fi):
            if fi.flags & os.O_APPEND:
                check("append", path)
            if rule("mandatory_locks") and path in locked.values() and not fi.flags & os.O_ACCMODE:
                note("mandatory_locks")
                raise mfusepy.FuseOSError(errno.EACCES)
            fi.fh = os.open(backing + path, fi.flags & ~os.O_DIRECT)
            fi.keep_cache = bool(rule("cached")) and path in fetched
            return 0

        def create(self, path, mode, fi):
            fi.fh = os.open(backing + path, fi.flags & ~os.O_DIRECT, mode)
            return 0

        def read(self, path, size, offset, fi):
            data = os.pread(fi.fh, size, offset)
            fetched.add(path)
            pace("read", path, len(data))
            return data

        def write(self, path, data, offset, fi):
            check("write", path)
            if fi.flags & os.O_DIRECT and rule("no_direct"):
                note("no_direct")
                raise mfusepy.FuseOSError(errno.EINVAL)
            fetched.discard(path)
            pace("write", path, len(data))
            return os.pwrite(fi.fh, data, offset)

        def release(self, path, fi):
            locked.pop(fi.fh, None)
            os.close(fi.fh)
            return 0

        def truncate(self, path, length, fh=None):
            os.truncate(backing + path, length)
            return 0

        def mkdir(self, path, mode):
            Path(backing + path).mkdir(mode)
            return 0

        def rmdir(self, path):
            Path(backing + path).rmdir()
            return 0

        def unlink(self, path):
            check("unlink", path)
            Path(backing + path).unlink()
            return 0

        def rename(self, old, new):
            # libfuse renames a file that is removed while open, as NFS does.
            if ".fuse_hidden" not in new:
                check("rename", old)
            Path(backing + old).rename(backing + new)
            return 0

        def chmod(self, path, mode):
            check("chmod", path)
            Path(backing + path).chmod(mode)
            return 0

    mfusepy.FUSE(Passthrough(), path, foreground=True, raw_fi=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
