"""A worker's process."""

import logging

from octavo.protocol.actor import Actor, run_actor
from octavo.protocol.adapters import DropAdapter, FetchAdapter
from octavo.protocol.errors import OctavoError
from octavo.protocol.sockets import Link, Waiter, Welcome
from octavo.protocol.steps import Join, Step
from octavo.worker.engines import start_engine
from octavo.worker.loop import StepLoop


def main(actor: Actor) -> None:
    settings = actor.settings
    if actor.rank:  # the other ranks would only repeat what the first says
        logging.getLogger("octavo").setLevel(logging.DEBUG if settings.log_level == "debug" else logging.ERROR)
    engine = start_engine(settings, actor.rank, actor.folder.path)
    loop = StepLoop(engine.runner, alone=settings.tensor_parallel == 1)
    link = Link(actor.folder.address("scheduler"), actor.name, Step | FetchAdapter | DropAdapter)
    adapters = engine.adapters
    waiter = Waiter(link, actor.control, *([adapters.wake_fd] if adapters else []))

    def answer(may_wait: bool) -> None:
        for reply in loop.replies(may_wait):
            if actor.rank == 0:
                link.send(reply)

    while True:
        for message in link.receive():
            if isinstance(message, Step):
                loop.launch(message)
                answer(may_wait=False)
            elif isinstance(message, FetchAdapter) and adapters:
                adapters.fetch(message.digest, link.send)
            elif isinstance(message, DropAdapter) and adapters:
                adapters.images.pop(message.digest, None)
            elif isinstance(message, Welcome):
                if adapters:
                    adapters.forget()
                link.send(Join(0, actor.rank, settings.tensor_parallel, engine.capacity))
                actor.report_ready(engine.peak_device_bytes(), engine.weight_bytes)
            elif settings.tensor_parallel > 1:
                raise OctavoError("it lost the scheduler, so the ranks may no longer agree on the next step")
            else:
                while loop.busy:  # replies to a lost session must not reach the next one
                    answer(may_wait=True)
        answer(may_wait=True)
        if adapters:
            adapters.collect()
        actor.tend()
        if not loop.busy and not waiter.wait() and link.up:
            actor.report_ready(engine.peak_device_bytes(), engine.weight_bytes)


if __name__ == "__main__":
    run_actor("worker", main)
