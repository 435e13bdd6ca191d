"""The scheduler's process."""

import math
import os
import time

from octavo.protocol.actor import Actor, importing, run_actor
from octavo.protocol.messages.adapters import ReadAdapter
from octavo.protocol.messages.steps import StepResult
from octavo.protocol.storage.adapter_store import AdapterStore
from octavo.protocol.transport.keys import read_keys
from octavo.protocol.transport.sockets import Poller, ServerSocket

# Past this many frames in a turn, steps wait for its end. Or replicas could answer so fast that requests went unread.
_EAGER_FRAMES = 16


def main(actor: Actor) -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # or numpy would start a thread for each core as it loads
    with importing():
        from octavo.scheduler.server import Inbound, SchedulerServer

    settings, store = actor.settings, AdapterStore(actor.shared_folder.path)
    socket = ServerSocket(actor.shared_folder.address("scheduler"), Inbound | ReadAdapter, settings.stall_timeout_s)
    if settings.cluster_listen and settings.cluster_key:
        socket.open_to_hosts(settings.cluster_listen, read_keys(settings.cluster_key, "scheduler"))
    server = SchedulerServer(settings.max_waiting, settings.recovery_timeout_s)
    adapters = server.serve_adapters(settings, store)
    poller = Poller(socket, actor.control)
    actor.report_ready()
    while True:
        actor.poll_supervisor(poller)
        server.now_s, server.actors = time.monotonic(), actor.actors or [actor.info]
        for count, (peer, message) in enumerate(socket.receive()):
            server.dropped_frames = socket.dropped_frames
            if isinstance(message, ReadAdapter):
                socket.send(peer, store.read_piece(message))
            else:
                server.handle(peer, message)
            if isinstance(message, StepResult):  # scheduled at once, while its sequences are in the processor's cache
                for receiver, reply in server.flush(hold_steps=count >= _EAGER_FRAMES):
                    socket.send(receiver, reply)
        for peer, message in server.flush():
            socket.send(peer, message)
        adapters.tidy(server.now_s)
        poller.wait(0 if server.has_backlog else math.inf)


if __name__ == "__main__":
    run_actor("scheduler", main)
