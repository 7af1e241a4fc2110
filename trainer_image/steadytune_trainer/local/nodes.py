"""An agent process, seen as a pod."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import aiohttp

from steadytune.client import AgentClient
from steadytune.protocol import CONFIG_VARIABLE, AgentConfig
from steadytune.recovery import Pod, PodState
from steadytune.status.job import FailureKind

PACE_SECONDS = 0.2


class LocalNode:
    def __init__(
        self,
        name: str,
        pod_hash: str,
        config: AgentConfig,
        token: str,
        session: aiohttp.ClientSession,
        on_change: Callable[[], None],
        on_output: Callable[[str], None],
    ) -> None:
        self.name, self._pod_hash = name, pod_hash
        self._deadline: float | None = None
        with socket.create_server(("127.0.0.1", 0)) as listener:
            config = config.model_copy(update={"local_socket": listener.fileno()})
            # In a session of its own, so that Ctrl-C reaches only the driver, which orders a warned stop.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "steadytune_trainer.agent"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                pass_fds=[listener.fileno()],
                start_new_session=True,
                env={"GLOO_SOCKET_IFNAME": "lo", **os.environ, CONFIG_VARIABLE: config.model_dump_json()},
            )
            self.client = AgentClient(session, listener.getsockname(), token, PACE_SECONDS, on_change)
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._relay, args=(loop, on_output), daemon=True).start()

    def _relay(self, loop: asyncio.AbstractEventLoop, on_output: Callable[[str], None]) -> None:
        assert self._process.stdout
        with suppress(RuntimeError):  # The loop has closed.
            for line in self._process.stdout:
                loop.call_soon_threadsafe(on_output, line.rstrip())

    def observe(self) -> Pod:
        if self._deadline and time.monotonic() > self._deadline:
            self.kill()
        # Not reaped until its group is killed, so that the group's id cannot have been given to another.
        if self._process.returncode is None and os.waitid(
            os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT
        ):
            self.kill()
        code = self._process.returncode
        running = PodState.LEAVING if self._deadline else PodState.RUNNING
        killed = code is not None and (code < 0 or code > 128)
        return Pod(
            name=self.name,
            state=running if code is None else PodState.EXITED,
            pod_hash=self._pod_hash,
            address="127.0.0.1",
            ready=self.client.silent_since is None,
            message=f"The agent was killed by signal {abs(code or 0) % 128}."
            if killed
            else f"The agent exited with status {code}.",
            exit_kind=FailureKind.NODE_LOST if killed or code is None else FailureKind.CRASH,
            report=self.client.report,
            silent_since=self.client.silent_since,
        )

    def terminate(self, grace_seconds: float) -> None:
        if self.client.silent_since:
            self.kill()
        elif self._deadline is None and self._process.returncode is None:
            self._deadline = time.monotonic() + grace_seconds
            os.kill(self._process.pid, signal.SIGTERM)

    def kill(self) -> None:
        """Ends the agent and its workers."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self.client.close()
            if self._process.stdin:
                self._process.stdin.close()
