"""Init of the private namespaces where CRIU works: `criu_init.py CRIU DIR ARGV...`.

It starts ARGV in DIR/repo on the named pipes DIR/requests and DIR/replies. Then it answers each
request to dump, kill or restore with the time CRIU took. When it ends, so does all it started.
"""

import fcntl
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

SIOCSIFFLAGS = 0x8914
IFF_UP = 1


def mount(kind: str, target: Path) -> None:
    subprocess.run(["mount", "-n", "-t", kind, kind, target], check=True)


def raise_loopback() -> None:
    """CRIU connects to itself when it probes the kernel."""
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def start_workload(directory: Path, argv: list[str]) -> subprocess.Popen[bytes]:
    with (
        open(directory / "requests", "r+b", buffering=0) as requests,
        open(directory / "replies", "r+b", buffering=0) as replies,
    ):
        return subprocess.Popen(
            argv,
            cwd=directory / "repo",
            stdin=requests,
            stdout=replies,
            stderr=replies,
            start_new_session=True,
        )


def time_criu(criu: str, images: Path, *args: str) -> int:
    log = images / "log"
    command = [criu, *args, f"--images-dir={images}", "--manage-cgroups=ignore"]
    with log.open("wb") as output:
        start = time.perf_counter_ns()
        status = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        elapsed = time.perf_counter_ns() - start
    if status != 0:
        lines = log.read_text(errors="replace").splitlines()
        reason = next((line for line in lines if "Error" in line), f"exit status {status}")
        sys.exit(f"criu {args[0]}: {reason}")
    return elapsed


def main() -> None:
    if os.getpid() != 1:
        sys.exit("not in a pid namespace of its own")
    criu, directory = sys.argv[1], Path(sys.argv[2])
    memory = directory / "tmpfs"
    memory.mkdir()
    mount("tmpfs", memory)
    mount("proc", Path("/proc"))
    # CRIU keeps what it learns about the kernel only on a tmpfs /run.
    mount("tmpfs", Path("/run"))
    raise_loopback()
    images = memory / "images"
    workload = start_workload(directory, sys.argv[3:])

    for line in sys.stdin:
        elapsed = 0
        match json.loads(line)["action"]:
            case "dump":
                shutil.rmtree(images, ignore_errors=True)
                images.mkdir()
                elapsed = time_criu(criu, images, "dump", f"-t{workload.pid}", "--leave-running")
            case "kill":
                os.kill(workload.pid, signal.SIGKILL)
                os.waitpid(workload.pid, 0)
            case "restore":
                elapsed = time_criu(criu, images, "restore", "--restore-detached")
        print(json.dumps({"nanoseconds": elapsed}), flush=True)


if __name__ == "__main__":
    main()
