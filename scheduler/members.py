"""The ranks that have joined, and whether each may."""

from octavo.protocol.control import ActorInfo
from octavo.protocol.sockets import Peer
from octavo.protocol.steps import Join


class Members:
    def __init__(self) -> None:
        self.joined: dict[Peer, Join] = {}
        # The tokenizer's model, once it has said.
        self.config_digest = ""

    @property
    def actors(self) -> list[ActorInfo]:
        return [join.info for join in self.joined.values() if join.info]

    def companions(self, join: Join) -> dict[Peer, Join]:
        """The ranks of its replica."""
        return {
            peer: one for peer, one in self.joined.items() if (one.group, one.replica) == (join.group, join.replica)
        }

    def objection(self, join: Join) -> str | None:
        own = join.capacity
        if self.config_digest not in ("", own.config_digest):
            return "its config.json or --hf-overrides differ from the deployment's"
        first = next(iter(self.joined.values()), join).capacity
        if first.config_digest == own.config_digest and first.weights_digest != own.weights_digest:
            return "its weights differ from those of the replicas that are serving"
        return None
