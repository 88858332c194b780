"""Loads a `serve` on loopback with strangers and with real tests, and reads what it holds."""

from __future__ import annotations

import asyncio
import json
import resource
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from programs import PATIENCE_S, Failed, free_port, is_listening

CAP_MB = 400
GREETING = b"6.20\0rdmascope\0\0"
# Idle threads of the runtime leave after 10 s.
SETTLING_S = 12


@dataclass(frozen=True)
class Server:
    pid: int
    port: str

    def megabytes(self, field: str = "VmRSS") -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6

    def holdings(self) -> tuple[float, int, int]:
        """Resident megabytes, threads and descriptors, once it is at rest."""
        time.sleep(SETTLING_S)
        threads, descriptors = (len(list(Path(f"/proc/{self.pid}/{folder}").iterdir())) for folder in ("task", "fd"))
        return self.megabytes(), threads, descriptors


@contextmanager
def capped_server(program: Sequence[str]) -> Iterator[Server]:
    port, most_files = free_port(), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    command = ["prlimit", f"--data={CAP_MB * 10**6}", *program, "serve", "--bind", "127.0.0.1", "-p", port, "--plain"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not is_listening(port):
                if process.poll() is not None:
                    raise Failed(f"{command!r} did not listen")
                time.sleep(0.01)
            yield Server(process.pid, port)
        finally:
            process.kill()


def frame(message: object) -> bytes:
    text = json.dumps(message).encode()
    return len(text).to_bytes(4, "big") + text


def strangers() -> dict[str, bytes]:
    wanted = {"transport": "tcp", "devices": [], "both_ports": False, "needs_gid": False}
    plan = {"transport": "tcp", "size": 1 << 30, "qps": 1024}
    opening = GREETING + frame({"type": "hello", "version": 1}) + frame({"type": "locate", "wanted": wanted})
    terabyte = opening + frame({"type": "prepare", "plan": plan, "mtu": 4096, "end": {"host": "stranger"}, "keys": []})
    return {"idle": b"", "garbled": GREETING + bytes(range(256)), "cut short": terabyte[:-9], "terabyte": terabyte}


async def seconds_to_refuse(port: str, words: bytes) -> float:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    start = time.monotonic()
    with suppress(ConnectionResetError, BrokenPipeError):
        writer.write(words)
        await reader.read()
    writer.close()
    return time.monotonic() - start


async def seconds_to_test(client: Sequence[str]) -> float:
    # By now the strangers have connected, and the idle ones are still there.
    await asyncio.sleep(1)
    start = time.monotonic()
    process = await asyncio.create_subprocess_exec(*client, stdout=subprocess.DEVNULL)
    if await process.wait() != 0:
        raise Failed(f"{client!r} was not served")
    return time.monotonic() - start


async def crowd(port: str, each: int, client: Sequence[str]) -> dict[str, float]:
    """The longest wait of each kind of stranger, and that of a real client among them, in seconds."""
    waits = {kind: asyncio.gather(*(seconds_to_refuse(port, words) for _ in range(each))) for kind, words in strangers().items()}
    served = await asyncio.wait_for(seconds_to_test(client), PATIENCE_S)
    return {"real": served} | {kind: max(await asyncio.wait_for(wait, PATIENCE_S)) for kind, wait in waits.items()}
