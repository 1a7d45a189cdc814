"""Where a run's ranks are, and the strategy that joins them."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Placement:
    """The strategy, nodes and devices of a run. The default is one process on the CPU."""

    strategy: str = "none"  # or ddp or fsdp
    ranks_per_node: int = 1
    nodes: int = 1
    gpus: list[int] = field(default_factory=list)  # one for each rank of a node, or none on a CPU
    notices: list[str] = field(default_factory=list)

    @property
    def world_size(self) -> int:
        return self.ranks_per_node * self.nodes

    @property
    def backend(self) -> str:
        return "torch" if self.strategy == "none" else "fabric"
