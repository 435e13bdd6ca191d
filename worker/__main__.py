"""A worker's process."""

import logging
import time

from octavo.protocol.actor import Actor, run_actor
from octavo.protocol.adapters import DropAdapter, FetchAdapter
from octavo.protocol.errors import OctavoError
from octavo.protocol.sockets import Link, Waiter, Welcome
from octavo.protocol.steps import Join, Step
from octavo.worker import host
from octavo.worker.loop import StepLoop


def main(actor: Actor) -> None:
    settings, began_s = actor.settings, time.monotonic()
    if actor.rank:  # the other ranks would only repeat what the first says
        logging.getLogger("octavo").setLevel(logging.DEBUG if settings.log_level == "debug" else logging.ERROR)
    host.limit_threads(settings.tensor_parallel)
    from octavo.worker.memory import peak_device_bytes
    from octavo.worker.startup import start_runner

    logging.getLogger("octavo.worker").info("importing torch took %.2f s", time.monotonic() - began_s)
    runner, capacity, weight_bytes = start_runner(settings, actor.rank, actor.folder.path)
    loop = StepLoop(runner, alone=settings.tensor_parallel == 1)
    link = Link(actor.folder.address("scheduler"), actor.name, Step | FetchAdapter | DropAdapter)
    adapters = runner.network.adapters.cache
    waiter = Waiter(link, actor.control, adapters.wake_fd)

    def answer(may_wait: bool) -> None:
        for reply in loop.replies(may_wait):
            if actor.rank == 0:
                link.send(reply)

    while True:
        for message in link.receive():
            if isinstance(message, Step):
                loop.launch(message)
                answer(may_wait=False)
            elif isinstance(message, FetchAdapter):
                adapters.fetch(message.digest, link.send)
            elif isinstance(message, DropAdapter):
                adapters.images.pop(message.digest, None)
            elif isinstance(message, Welcome):
                adapters.forget()
                link.send(Join(0, actor.rank, settings.tensor_parallel, capacity))
                actor.report_ready(peak_device_bytes(runner.device), weight_bytes)
            elif settings.tensor_parallel > 1:
                raise OctavoError("it lost the scheduler, so the ranks may no longer agree on the next step")
            else:
                while loop.busy:  # replies to a lost session must not reach the next one
                    answer(may_wait=True)
        answer(may_wait=True)
        adapters.collect()
        actor.tend()
        if not loop.busy and not waiter.wait() and link.up:
            actor.report_ready(peak_device_bytes(runner.device), weight_bytes)


if __name__ == "__main__":
    run_actor("worker", main)
