"""The program under test: `workload.py MEGABYTES`, run in a repository.

It answers each line of JSON on its input with one on its output.
"""

import json
import os
import random
import sys
import time
import zlib
from pathlib import Path

PAGE = 4096
MEGABYTE = 1 << 20


def pages_of(step: int, memory: bytearray) -> list[int]:
    """Return the offsets of the megabyte of scattered pages that a step writes."""
    offsets = range(0, len(memory), PAGE)
    return random.Random(step).sample(offsets, MEGABYTE // PAGE)


def run_step(step: int, paths: list[str], memory: bytearray) -> None:
    stamp = step.to_bytes(8, "little") * (PAGE // 8)
    for offset in pages_of(step, memory):
        memory[offset : offset + PAGE] = stamp
    for path in map(Path, paths):
        path.write_bytes(path.read_bytes() + f"# step {step}\n".encode())


def stat_tree(directory: str) -> list[str]:
    """Look at every file, as `git status` does, and return their paths."""
    paths = []
    for entry in os.scandir(directory):
        if not entry.is_dir():
            entry.stat()
            paths.append(entry.path)
        elif entry.name != ".git":
            paths += stat_tree(entry.path)
    return paths


def digest_files(paths: list[str]) -> int:
    digest = 0
    for path in sorted(paths):
        with open(path, "rb") as file:
            digest = zlib.crc32(path.encode() + file.read(), digest)
    return digest


def digest_pages(steps: list[int], memory: bytearray) -> int:
    """Cover the first word of every page, and all of the pages that the steps write."""
    digest = zlib.crc32(memoryview(memory).cast("Q")[:: PAGE // 8].tobytes())
    for step in steps:
        for offset in pages_of(step, memory):
            digest = zlib.crc32(memory[offset : offset + PAGE], digest)
    return digest


def serve(memory: bytearray) -> None:
    for line in sys.stdin:
        request = json.loads(line)
        action, steps, paths = request["action"], request["steps"], request["paths"]
        digest = {}
        start = time.perf_counter_ns()
        if action == "step":
            run_step(steps[0], paths, memory)
        elif action == "stat":
            stat_tree(".")
        elif action == "digest":
            digest = {"memory": digest_pages(steps, memory), "files": digest_files(paths)}
        elif action == "digest-all":
            digest = {"memory": zlib.crc32(memory), "files": digest_files(stat_tree("."))}
        elapsed = time.perf_counter_ns() - start
        print(json.dumps({"nanoseconds": elapsed, "digest": digest}), flush=True)


if __name__ == "__main__":
    serve(bytearray(os.urandom(MEGABYTE)) * int(sys.argv[1]))
