"""The scheduler's process."""

from octavo.protocol.actor import Actor, run_actor
from octavo.protocol.sockets import Hub, Waiter
from octavo.scheduler.scheduler import Inbound, Scheduler


def main(actor: Actor) -> None:
    hub = Hub(actor.folder.address("scheduler"), Inbound)
    scheduler = Scheduler(actor.settings.max_waiting)
    waiter = Waiter(hub, actor.control)
    while True:
        for peer, message in hub.receive():
            scheduler.dropped_frames = hub.dropped_frames
            scheduler.handle(peer, message)
        for peer, message in scheduler.flush():
            hub.send(peer, message)
        actor.tend()
        if scheduler.capacity:
            actor.report_ready()
        waiter.wait()


if __name__ == "__main__":
    run_actor("scheduler", main)
