"""Every config key, with its type and default. The comments in conf/ say what each one means."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any

from app.core.distributed.placement import RuntimeOptions
from app.errors import Refusal, suggest

# A `_target_` with its arguments. The schema cannot check them; only that target can.
Component = dict[str, Any]
MODES = ("train", "eval", "predict", "verify", "tune", "profile", "replay")
# The sections whose keys are the user's own.
FREE_FORM = (
    "paths",
    "args",
    "task",
    "data",
    "model",
    "optimizer",
    "optimizers",
    "parameter_groups",
    "scheduler",
    "callbacks",
    "logger",
)
# The keys of `dataloader` that take `auto`.
AUTO_KEYS = ("micro_batch_size", "eval_batch_size", "num_workers")
_LIGHTNING_TASK = "app.adapters.lightning.LightningTask"


@dataclass
class Strategy:
    name: str = "none"
    force: bool = False
    blocks: list[str] | None = None
    recompute: bool = False
    replicas: int = 1
    low_precision: bool = False


@dataclass
class Precision:
    name: str = "32-true"


@dataclass
class Cudnn:
    name: str = "fast"


@dataclass
class Loading:
    batch_size: int = 64
    micro_batch_size: int | str | None = None
    eval_batch_size: int | str | None = None
    drop_last: bool = False
    shuffle: str = "samples"
    streams: int = 8
    shuffle_window: int = 4
    num_workers: int | str | None = 0  # for a script, None leaves it to each DataLoader
    pin_memory: bool = True
    prefetch_factor: int | None = 2
    persistent_workers: bool = True
    cache: bool = False
    cache_gigabytes: float | None = None

    @property
    def workers(self) -> int:
        """Return the number of workers, which is 0 until `auto` has been measured."""
        return self.num_workers if isinstance(self.num_workers, int) else 0


@dataclass
class Train:
    epochs: int = 20
    max_steps: int | None = None
    clip_norm: float | None = None
    patience: int | None = None
    ema: float | None = None
    validate_every: int | None = None
    checkpoint_every: int | None = None
    keep_every: int | None = None
    stop_at: int | None = None
    stall_seconds: float | None = 1800
    log_every: int = 20
    max_bad_steps: int = 0
    updates: list[str] | None = None
    scheduler_interval: str | None = None


@dataclass
class Debug:
    eval_batches: int | None = None
    overfit: bool = False
    anomaly: bool = False


@dataclass
class Tune:
    seconds: float = 60


@dataclass
class Profile:
    steps: int = 3


@dataclass
class Replay:
    step: int | None = None


@dataclass
class Config:
    """The whole config of one run."""

    mode: str = "train"
    name: str | None = None
    script: str | None = None
    args: dict[str, Any] = field(default_factory=dict)
    resume: str | None = None
    code: str = "current"
    init: str | None = None
    init_skip: list[str] = field(default_factory=list)
    init_rename: Any = None
    seed: int = 0
    exact: bool = False
    portable: bool = False
    batch_norm: str = "micro_batch"
    safeguards: str = "error"
    objective: str = "val/loss"
    goal: str | None = None
    imports: list[str] = field(default_factory=list)

    accelerator: str = "auto"
    devices: Any = "auto"  # OmegaConf has no union of a list and a scalar
    nodes: int = 1
    threads: int | None = None
    channels_last: bool = False
    compile: bool = False

    strategy: Strategy = field(default_factory=Strategy)
    precision: Precision = field(default_factory=Precision)
    cudnn: Cudnn = field(default_factory=Cudnn)
    dataloader: Loading = field(default_factory=Loading)
    train: Train = field(default_factory=Train)
    debug: Debug = field(default_factory=Debug)
    tune: Tune = field(default_factory=Tune)
    profile: Profile = field(default_factory=Profile)
    replay: Replay = field(default_factory=Replay)
    paths: dict[str, Any] = field(default_factory=dict)

    task: Component = field(default_factory=dict)
    data: Component = field(default_factory=dict)
    model: Component = field(default_factory=dict)
    optimizer: Component = field(default_factory=dict)
    optimizers: Any = None
    parameter_groups: Any = None
    scheduler: Component = field(default_factory=dict)
    callbacks: dict[str, Any] = field(default_factory=dict)
    logger: dict[str, Any] = field(default_factory=dict)

    # The user sets neither of the last two fields.
    # The keys of `dataloader` that were left for a Lightning data module to decide.
    of_loader: list[str] = field(default_factory=list)
    # In a stored config, the digest of each value that was left as a reference to the environment.
    env_digests: dict[str, str] = field(default_factory=dict)

    def trains(self) -> bool:
        return self.mode not in ("eval", "predict")

    def loggers(self) -> dict[str, Any]:
        """Return the entries of `logger` by their keys. It is one logger, or several by name."""
        if "_target_" in self.logger:
            return {"logger": self.logger}
        return {f"logger.{name}": node for name, node in self.logger.items() if node is not None}

    def renamed_prefixes(self) -> dict[str, str]:
        """Return `init_rename` as text by dotted key. A dot stands for the empty beginning."""
        pairs = flatten(self.init_rename or {}).items()
        return {old.strip("."): str(new).strip(".") for old, new in pairs}

    def pins_micro_batch(self) -> bool:
        """Tell whether the micro-batch size is the same on any number of ranks."""
        return self.exact or isinstance(self.dataloader.micro_batch_size, int)

    def is_lightning(self) -> bool:
        """Tell whether the task is `LightningTask` or a subclass, without importing anything.

        A subclass is recognised only once its module has been imported, as by `import_targets`.
        """
        target = str(self.task.get("_target_"))
        kind, base = _if_imported(target), _if_imported(_LIGHTNING_TASK)
        is_subclass = isinstance(kind, type) and base is not None and issubclass(kind, base)
        return is_subclass or target == _LIGHTNING_TASK

    def micro_batch_size(self, ranks: int) -> int:
        """Return the most samples that one forward pass may hold."""
        batch_size, asked = self.dataloader.batch_size, self.dataloader.micro_batch_size
        if isinstance(asked, int):
            return min(asked, batch_size)
        if not self.exact:
            return math.ceil(batch_size / ranks)
        # Under exact=true the size must not depend on the ranks. This gives enough micro-batches
        # for a node's GPUs, and a size of at least 2 for batch norm.
        pieces = 8 if batch_size >= 128 else 4
        return min(batch_size, max(2, math.ceil(batch_size / pieces)))

    def micro_batches(self, ranks: int) -> int:
        """Return the number of micro-batches in a full global batch, over all ranks."""
        return math.ceil(self.dataloader.batch_size / self.micro_batch_size(ranks))

    def eval_batch_size(self, ranks: int) -> int:
        asked = self.dataloader.eval_batch_size
        return asked if isinstance(asked, int) else self.micro_batch_size(ranks)

    def cudnn_mode(self) -> str:
        """Return the cuDNN mode in effect. exact=true makes it deterministic, unless it is off."""
        return "deterministic" if self.exact and self.cudnn.name != "disabled" else self.cudnn.name

    def runtime_options(self) -> RuntimeOptions:
        return RuntimeOptions(
            precision=self.precision.name,
            exact=self.exact,
            batch_norm=self.batch_norm,
            channels_last=self.channels_last,
            trains=self.trains(),
            safeguards=self.safeguards,
            blocks=self.strategy.blocks,
            replicas=self.strategy.replicas,
            low_precision=self.strategy.low_precision,
        )

    def with_dataloader(self, **settings: Any) -> "Config":
        """Return a copy of the config with the given keys of `dataloader` changed."""
        return replace(self, dataloader=replace(self.dataloader, **settings))


def _if_imported(target: str) -> Any:
    """Return the object of this dotted name, or None if its module has not been imported."""
    owner, _, name = target.rpartition(".")
    return getattr(sys.modules.get(owner) or _if_imported(owner), name, None) if owner else None


def config_from_dict(tree: dict[str, Any]) -> Config:
    """Build a `Config` from nested dicts. A key that they lack takes its default."""
    config: Config = _filled(Config(), tree, "")
    for key in AUTO_KEYS:
        # OmegaConf does not convert the value of a union, and ${oc.env:...} gives a string.
        if isinstance(value := getattr(config.dataloader, key), str) and value.isdecimal():
            setattr(config.dataloader, key, int(value))
    config.exact = config.exact or config.portable
    if str(config.safeguards) == "False":  # YAML reads a bare `off` as a boolean
        config.safeguards = "off"
    return config


def config_to_dict(config: Config) -> dict[str, Any]:
    """Return the config as nested dicts, without `env_digests` or an empty `of_loader`.

    The dicts are the config's own, not copies.
    """
    hidden = ["env_digests"]
    if not config.of_loader:
        hidden.append("of_loader")
    keys = {key: value for key, value in vars(config).items() if key not in hidden}
    return {key: vars(value) if is_dataclass(value) else value for key, value in keys.items()}


def _filled(section: Any, tree: dict[str, Any], prefix: str) -> Any:
    """Set the fields of the dataclass `section` from `tree`, and refuse an unknown key."""
    for key, value in tree.items():
        if key not in vars(section):
            hint = suggest(prefix + str(key), [prefix + name for name in vars(section)])
            raise Refusal(f"there is no key '{prefix}{key}'. {hint}")
        default = getattr(section, key)
        if is_dataclass(default):
            value = _filled(default, value, f"{key}.")
        setattr(section, key, value)
    return section


def has_target(node: object) -> bool:
    return isinstance(node, dict) and "_target_" in node


def require_target(key: str, node: object) -> None:
    if not has_target(node):
        raise Refusal(f"the {key} config has no `_target_`. Name the class to build there.")


def leaves(value: Any) -> list[Any]:
    """Return all the values in nested dicts and lists as one flat list."""
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return [leaf for part in parts for leaf in leaves(part)]
    return [value]


def flatten(tree: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaves of nested dicts under their dotted keys. A list counts as a leaf."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def targets_in(value: Any) -> Iterator[str]:
    """Yield every `_target_` in nested dicts and lists."""
    if isinstance(value, dict):
        if isinstance(value.get("_target_"), str):
            yield value["_target_"]
        for part in value.values():
            yield from targets_in(part)
    elif isinstance(value, list):
        for part in value:
            yield from targets_in(part)
