"""Reports on its memory and its open file at SIGUSR1, and wrecks both first at SIGUSR2."""

import os
import signal
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

REQUESTS = {signal.SIGUSR1, signal.SIGUSR2}


def digest(entries):
    return zlib.crc32(b"".join(entries))


def main():
    signal.pthread_sigmask(signal.SIG_BLOCK, REQUESTS)
    entries = [os.urandom(200) for _ in range(50_000)]
    with ThreadPoolExecutor(1) as pool, open("journal", "wb", buffering=0) as journal:
        journal.write(entries[0])
        Path("ready").write_text(str(os.getpid()))
        while True:
            if signal.sigwait(REQUESTS) == signal.SIGUSR2:
                entries = entries[::2] + [os.urandom(100_000) for _ in range(50)]
                journal.write(entries[-1])
            in_memory = pool.submit(digest, entries).result()
            on_disk = digest([Path("journal").read_bytes()])
            Path("balance").write_text(f"{in_memory} {on_disk} {journal.tell()}")


main()
