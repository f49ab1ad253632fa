"""A bank whose balances live only in memory, and whose statements are files.

`serve` runs it. The other commands signal it, and read its answer from a file.
"""

import hashlib
import os
import secrets
import signal
import sys
import time
from pathlib import Path

STATEMENTS = Path("/bank/statements")
ANSWER = Path("/tmp/answer")
ACCOUNTS = 200
MEGABYTE = 1 << 20
REQUESTS = {"audit": signal.SIGUSR1, "rob": signal.SIGUSR2}


def answer(text: str) -> None:
    draft = ANSWER.with_suffix(".draft")
    draft.write_text(text)
    draft.rename(ANSWER)


def await_answer() -> str:
    while not ANSWER.exists():
        time.sleep(0.005)
    text = ANSWER.read_text()
    ANSWER.unlink()
    return text


def serve() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, REQUESTS.values())
    balances = [secrets.randbelow(10_000) for _ in range(ACCOUNTS)]
    vault = bytearray(secrets.token_bytes(MEGABYTE)) * 64
    STATEMENTS.mkdir()
    for account, balance in enumerate(balances):
        (STATEMENTS / f"{account}.txt").write_text(f"balance {balance}\n")
    answer("open")
    while True:
        if signal.sigwait(REQUESTS.values()) == REQUESTS["rob"]:
            balances = [0] * ACCOUNTS
            vault[:MEGABYTE] = bytes(MEGABYTE)
        digest = hashlib.sha256(vault).hexdigest()[:8]
        answer(f"pid {os.getpid()} holds ${sum(balances):,} (memory {digest})")


def ask(request: str, pid: int) -> str:
    try:
        os.kill(pid, REQUESTS[request])
    except ProcessLookupError:
        return f"pid {pid} is gone"
    return await_answer()


def describe_statements() -> str:
    paths = sorted(STATEMENTS.glob("*"))
    if not paths:
        return "no statements on disk"
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths))
    return f"{len(paths)} statements on disk (contents {digest.hexdigest()[:8]})"


def kill(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    while Path(f"/proc/{pid}").exists():
        time.sleep(0.005)


def main() -> None:
    match sys.argv[1:]:
        case ["serve"]:
            serve()
        case ["wait"]:
            await_answer()
        case ["rob", pid]:
            ask("rob", int(pid))
        case ["kill", pid]:
            kill(int(pid))
        case ["audit", pid]:
            print(f"{ask('audit', int(pid))}; {describe_statements()}")
        case _:
            sys.exit("usage: bank.py serve | wait | rob PID | kill PID | audit PID")


if __name__ == "__main__":
    main()
