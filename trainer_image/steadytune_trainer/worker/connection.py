"""A worker's socket to its agent. One thread obeys the commands, and another sends the heartbeat."""

import faulthandler
import os
import queue
import signal
import socket
import threading
import time
from contextlib import suppress

from steadytune_trainer.runtime.link import Link
from steadytune_trainer.runtime.wire import HEARTBEAT_SECONDS, Assignment, Command, Update


class Connection:
    def __init__(self, channel: socket.socket, stacks_descriptor: int) -> None:
        self.link = Link(self._deliver)
        self.channel, self._stacks_descriptor = channel, stacks_descriptor
        self._assigned = False
        self._assignments: queue.SimpleQueue[Assignment] = queue.SimpleQueue()
        threading.Thread(target=self._listen, name="commands", daemon=True).start()
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def wait_for_assignment(self) -> Assignment:
        return self._assignments.get()

    def forsake(self) -> None:
        """In a forked process, which has none of the threads. The agent must see the channel close."""
        os.close(self.channel.detach())
        os.close(self._stacks_descriptor)

    def _deliver(self, update: Update) -> None:
        with suppress(ConnectionError):
            self.channel.sendall(update.model_dump_json(exclude_none=True).encode() + b"\n")

    def _beat(self) -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            self.link.stop.exit_if_free()
            # Nobody reads a standby worker's socket, and it would fill.
            if self._assigned:
                self.link.send()

    def _listen(self) -> None:
        with suppress(ConnectionError):
            for line in self.channel.makefile("rb"):
                self._obey(Command.model_validate_json(line))
        if os.getpgrp() == os.getpid():  # A script, with its children.
            os.killpg(0, signal.SIGKILL)
        os._exit(1)  # The agent is dead, and nobody else would end this process.

    def _obey(self, command: Command) -> None:
        if command.assignment:
            self._assigned = True
            self._assignments.put(command.assignment)
        self.link.save_requested |= command.save
        if command.stop:
            self.link.stop.request()
            self.link.stop.exit_if_free()
        if command.dump_collectives:  # It asks the GPU's driver, which may block.
            threading.Thread(target=self._send_collectives, name="trace", daemon=True).start()
        if command.dump_stacks:
            faulthandler.dump_traceback(self._stacks_descriptor)

    def _send_collectives(self) -> None:
        dump = self.link.dump_collectives
        self.link.send(collectives=dump() if dump else "")
