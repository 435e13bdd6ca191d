"""A step while it is being planned."""

from array import array

from octavo.protocol import codec
from octavo.protocol.steps import Admission, Step
from octavo.scheduler.groups import Lane


class Draft:
    def __init__(self, budget_tokens: int) -> None:
        self.budget_tokens = budget_tokens
        self.admissions: list[Admission] = []
        self.admitted_tokens = 0
        self.encoded_tokens = 0
        self.adapter_loads: dict[int, str] = {}
        self.new_pages = array("i")
        self.lanes: list[Lane] = []
        self.counts: list[int] = []
        self.epochs: list[int] = []
        self.decode_rows = 0

    def add_row(self, lane: Lane, count: int) -> None:
        self.lanes.append(lane)
        self.counts.append(count)
        self.epochs.append(lane.epoch)
        self.budget_tokens -= count
        lane.scheduled += count

    def add_page(self, lane: Lane, page: int) -> None:
        self.new_pages.extend((lane.slot, len(lane.pages), page))
        lane.pages.append(page)

    def step(self, step_id: int, releases: list[int]) -> Step:
        slots = codec.pack([lane.slot for lane in self.lanes])
        return Step(
            step_id,
            codec.pack(releases),
            self.admissions,
            self.new_pages.tobytes(),
            slots,
            codec.pack(self.counts),
            self.decode_rows,
            self.adapter_loads,
        )
