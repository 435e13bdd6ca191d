"""The scheduler's process."""

import time

from octavo.protocol.actor import Actor, run_actor
from octavo.protocol.adapter_store import AdapterStore
from octavo.protocol.adapters import ReadAdapter
from octavo.protocol.keys import read_keys
from octavo.protocol.sockets import Hub, Waiter
from octavo.protocol.steps import StepResult
from octavo.scheduler.scheduler import Inbound, Scheduler


def main(actor: Actor) -> None:
    settings, store = actor.settings, AdapterStore(actor.commons.path)
    hub = Hub(actor.commons.address("scheduler"), Inbound | ReadAdapter, settings.stall_timeout_s)
    if settings.cluster_listen and settings.cluster_key:
        hub.open_to_hosts(settings.cluster_listen, read_keys(settings.cluster_key, "scheduler"))
    scheduler = Scheduler(settings.max_waiting, settings.recovery_timeout_s)
    waiter = Waiter(hub, actor.control)

    def flush() -> None:
        for peer, message in scheduler.flush():
            hub.send(peer, message)

    actor.report_ready()
    while True:
        actor.tend()
        scheduler.now_s, scheduler.roster = time.monotonic(), actor.roster or [actor.info]
        for peer, message in hub.receive():
            scheduler.dropped_frames = hub.dropped_frames
            if isinstance(message, ReadAdapter):
                hub.send(peer, store.read_piece(message))
            else:
                scheduler.handle(peer, message)
            if isinstance(message, StepResult):  # at once, while that replica's lanes are in the processor's cache
                flush()
        flush()
        waiter.wait()


if __name__ == "__main__":
    run_actor("scheduler", main)
