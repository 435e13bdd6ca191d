"""The workloads. All of a workload's requests arrive at once, and EOS is ignored."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

from octavo.protocol.errors import OctavoError


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    new_tokens: int
    temperature: float
    beams: int
    adapter: str | None = None


@dataclass(frozen=True)
class Workload:
    name: str
    count: int
    prompt_tokens: tuple[int, int]
    new_tokens: tuple[int, int]
    temperature: float = 0.0
    beams: int = 1
    # Only the tokens after the first count, and only the time after it.
    only_decodes: bool = False

    @property
    def only_prefills(self) -> bool:
        return self.new_tokens == (1, 1)

    def requests(self, seed: int, vocab_size: int = 10_001) -> list[Request]:
        return list(itertools.islice(self.stream(seed, vocab_size), self.count))

    def stream(self, seed: int, vocab_size: int = 10_001) -> Iterator[Request]:
        """Yields requests without end. `seed` changes their ids but not their lengths, to avoid prefix cache hits."""
        lengths, ids = random.Random(self.name), random.Random(f"{self.name}/{seed}")
        while True:
            yield Request(
                [ids.randint(10, 10000) % vocab_size for _ in range(lengths.randint(*self.prompt_tokens))],
                lengths.randint(*self.new_tokens),
                self.temperature,
                self.beams,
            )

    def counted_tokens(self, requests: list[Request]) -> int:
        """The tokens that count towards throughput: one beam's output, or the prompts if it only prefills."""
        return sum(len(one.prompt) if self.only_prefills else one.new_tokens - self.only_decodes for one in requests)


GPU_WORKLOADS = [
    Workload("single", 1, (128, 128), (512, 512)),
    Workload("batch32", 32, (512, 512), (256, 256)),
    Workload("mixed", 256, (100, 1024), (100, 1024), 0.6),
    Workload("prefill", 32, (4000, 4000), (1, 1)),
]
CPU_WORKLOADS = [
    Workload("cpu-single", 1, (128, 128), (128, 128)),
    Workload("cpu-batch", 16, (128, 128), (64, 64)),
]
CPU_LONG_WORKLOADS = [
    Workload("cpu-prefill", 1, (4000, 4000), (1, 1)),
    Workload("cpu-deep", 1, (4000, 4000), (128, 128), only_decodes=True),
]
GPU_BEAM_WORKLOADS = [
    Workload("beams", 1, (512, 512), (64, 64), beams=4),
    Workload("beams32", 32, (512, 512), (64, 64), beams=4),
]
CPU_BEAM_WORKLOADS = [replace(workload, name=f"{workload.name}-beams", beams=4) for workload in CPU_WORKLOADS]
WORKLOADS = {
    one.name: one
    for one in (*GPU_WORKLOADS, *CPU_WORKLOADS, *CPU_LONG_WORKLOADS, *GPU_BEAM_WORKLOADS, *CPU_BEAM_WORKLOADS)
}


def named(names: list[str]) -> list[Workload]:
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise OctavoError(f"there is no workload {unknown[0]!r}. These are: {', '.join(WORKLOADS)}")
    return [WORKLOADS[name] for name in names]
