"""The settings that decide how a runtime runs a model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RuntimeOptions:
    precision: str = "32-true"  # or tf32, 16-mixed or bf16-mixed
    exact: bool = False  # whether gradients must have the same bits on any number of ranks
    channels_last: bool = False
    trains: bool = True  # False if the run only evaluates
    # The rest are for FSDP only.
    blocks: list[str] | None = None  # the classes that it gathers one at a time; None finds them
    replicas: int = 1  # groups of ranks, each of which holds a sharded copy of the model
    low_precision: bool = False  # whether it gathers the weights in half precision
