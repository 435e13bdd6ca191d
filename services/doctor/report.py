"""The findings, gathered and put into words."""

import itertools
from collections.abc import Iterator
from typing import Any

import msgspec

from octavo.protocol.diagnosis import Answer, Check, Device, Fault, Versions

_FAULT_CHARS = 2000


class Report(msgspec.Struct):
    versions: dict[str, str | None] = {}
    devices: list[Device] = []
    checks: list[Check] = []
    # What went wrong outside any check.
    faults: list[str] = []

    def add(self, answer: Answer) -> None:
        match answer:
            case Versions():
                self.versions = answer.versions
            case Device():
                self.devices.append(answer)
            case Check():
                self.checks.append(answer)
            case Fault() if answer.reason not in self.faults:
                self.faults.append(answer.reason)

    @property
    def problem(self) -> str | None:
        failed = sum(check.fault is not None for check in self.checks)
        return "; ".join([*([f"{failed} of {len(self.checks)} checks failed"] if failed else []), *self.faults]) or None

    def as_json(self) -> str:
        found: dict[str, Any] = {"format": 1, "ok": self.problem is None} | msgspec.to_builtins(self)
        for entry in (*found["devices"], *found["checks"]):
            del entry["kind"]
        return msgspec.json.format(msgspec.json.encode(found)).decode()

    def lines(self) -> Iterator[str]:
        if self.versions:
            yield ", ".join(f"{name} {version or 'absent'}" for name, version in self.versions.items())
        for device in self.devices:
            yield f"\n{device.device}: {device.name}, {device.memory_bytes / 2**30:.0f} GiB"
            yield from (f"  {job}: {back_end}" for job, back_end in device.back_ends.items())
        if self.checks:
            yield ""
        for (place, back_end), group in itertools.groupby(self.checks, lambda one: (one.device, one.back_end)):
            checks = list(group)
            errors = [check.error or 0.0 for check in checks if not check.fault]
            worst = f", the worst by {max(errors):.1e}" if errors else ""
            yield f"{place}, {back_end}: {len(errors)} of {len(checks)} match their twins{worst}"
            yield from (f"  FAILED {check.case}: {check.fault[:_FAULT_CHARS]}" for check in checks if check.fault)
