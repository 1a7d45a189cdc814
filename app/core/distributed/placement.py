"""What a runtime is made from: where the ranks are, and how they run the model."""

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


@dataclass(frozen=True)
class RuntimeOptions:
    """The settings that decide how a runtime runs a model."""

    precision: str = "32-true"  # or tf32, 16-mixed or bf16-mixed
    exact: bool = False  # whether gradients must have the same bits on any number of ranks
    batch_norm: str = "micro_batch"  # or global, for the statistics of the whole batch
    channels_last: bool = False
    trains: bool = True  # False if the run only evaluates
    safeguards: str = "error"  # or warn or off
    # The rest are for FSDP only.
    blocks: list[str] | None = None  # the classes that it gathers one at a time; None finds them
    replicas: int = 1  # groups of ranks, each of which holds a sharded copy of the model
    low_precision: bool = False  # whether it gathers the weights in half precision
