"""Checks for config values that have the right type but are out of range or contradict others."""

from operator import attrgetter
from typing import Any

from app.config.optimizers import check_optimizers
from app.config.schema import AUTO_KEYS, MODES, Config, flatten, has_target, require_target
from app.config.scripts import check_script
from app.errors import Refusal, suggest

MAX_RANKS_A_NODE = 64
MAX_NODES = 256
MAX_WORKERS = 64
MAX_THREADS = 512
_MAX_COUNT = 10**12

_CHOICES = {
    "mode": list(MODES),
    "dataloader.shuffle": ["samples", "none", "shards"],
    "code": ["current", "stored"],
    "batch_norm": ["micro_batch", "global"],
    "goal": ["min", "max"],
    "safeguards": ["error", "warn", "off"],
    "accelerator": ["auto", "cpu", "gpu"],
    "strategy.name": ["none", "auto", "ddp", "fsdp"],
    "precision.name": ["32-true", "tf32", "16-mixed", "bf16-mixed"],
    "cudnn.name": ["fast", "deterministic", "default", "disabled"],
}
# The least and the greatest value of each key. None stands for `_MAX_COUNT`.
_RANGES: dict[str, tuple[int, int | None]] = {
    "seed": (0, 2**32 - 1),
    "nodes": (1, MAX_NODES),
    "threads": (1, MAX_THREADS),
    "dataloader.batch_size": (1, None),
    "dataloader.micro_batch_size": (1, None),
    "dataloader.eval_batch_size": (1, None),
    "dataloader.streams": (1, MAX_RANKS_A_NODE * MAX_NODES),
    "dataloader.shuffle_window": (1, None),
    "strategy.replicas": (1, MAX_RANKS_A_NODE * MAX_NODES),
    "dataloader.num_workers": (0, MAX_WORKERS),
    "dataloader.prefetch_factor": (1, 1024),
    "train.epochs": (1, None),
    "train.max_steps": (1, None),
    "train.patience": (1, None),
    "train.validate_every": (1, None),
    "train.checkpoint_every": (1, None),
    "train.keep_every": (1, None),
    "train.stop_at": (1, None),
    "train.stall_seconds": (1, 10**6),
    "replay.step": (1, None),
    "train.log_every": (1, None),
    "train.max_bad_steps": (0, None),
    "debug.eval_batches": (1, None),
    "tune.seconds": (1, 86_400),
    "profile.steps": (1, 100),
}


def check_config(config: Config) -> None:
    """Raise a `Refusal` for the first value, or combination of values, that cannot run."""
    for key, choices in _CHOICES.items():
        value = attrgetter(key)(config)
        if value is not None and value not in choices:
            raise Refusal(f"{key}={value} is not valid. {suggest(value, choices)}")
    _check_auto(config)
    for key, (least, most) in _RANGES.items():
        value = attrgetter(key)(config)
        if value not in (None, "auto") and not least <= value <= (most or _MAX_COUNT):
            if most is None and value < least:
                allowed = f"{least} or more"
            else:
                allowed = f"from {least} to {most or _MAX_COUNT}"
            raise Refusal(f"{key}={value} is out of range. Make it {allowed}.")
    if config.train.clip_norm is not None and not config.train.clip_norm > 0:
        raise Refusal("train.clip_norm must be above 0, or null for no clipping.")
    if config.train.ema is not None and not 0 < config.train.ema < 1:
        raise Refusal(
            "train.ema must be a decay between 0 and 1, such as 0.999, or null for no average."
        )
    if (limit := config.dataloader.cache_gigabytes) is not None and not 0 < limit <= 10**4:
        raise Refusal("dataloader.cache_gigabytes must be above 0 and at most 10,000, or null.")
    for name, node in config.callbacks.items():
        if node is not None and not has_target(node):
            raise Refusal(
                f"callbacks.{name} has no `_target_`. Give each callback a name, as in "
                "`tracker: {_target_: mine.Tracker}`."
            )
    for key, node in config.loggers().items():
        if not has_target(node):
            raise Refusal(f"{key} has no `_target_`. Choose logger=wandb, mlflow or csv first.")
    if config.script:
        check_script(config)
    else:
        _check_components(config)
    for key in ("init_skip", "init_rename"):
        if getattr(config, key) and config.init is None:
            raise Refusal(f"{key} has no effect without weights to start from. Add init=PATH.")
    renamed = {} if config.init_rename is None else config.init_rename
    if not isinstance(renamed, dict) or not all(
        type(each) in (str, int) for each in flatten(renamed).values()
    ):
        raise Refusal("init_rename takes old and new names, as in init_rename={encoder:backbone}.")
    if config.mode in ("eval", "predict") and config.resume is None and config.init is None:
        use = "score" if config.mode == "eval" else "predict with"
        raise Refusal(f"mode={config.mode} needs weights to {use}. Name a run with resume=PATH.")
    if config.mode == "replay" and None in (config.resume, config.replay.step):
        raise Refusal("mode=replay needs a run and a step, as in resume=outputs/a replay.step=120.")
    if config.mode != "replay" and config.replay.step is not None:
        raise Refusal(f"replay.step has no effect under mode={config.mode}. Add mode=replay.")
    if config.mode == "verify" and config.nodes > 1:
        raise Refusal("mode=verify runs on one node. Add nodes=1.")
    if config.portable and (config.compile or "mixed" in config.precision.name):
        setting = "compile=true" if config.compile else f"precision={config.precision.name}"
        raise Refusal(
            f"portable=true cannot run with {setting}, whose kernels depend on the processor. "
            "Leave out one of the two."
        )
    _check_devices(config)
    _check_strategy(config)
    if fault := _fault_of_objective(config, config.is_lightning() or bool(config.script)):
        raise Refusal(fault)


def objective_needs_lightning(config: Config) -> bool:
    """Tell whether the objective is valid only if the user's task subclasses `LightningTask`."""
    if (
        config.script
        or config.is_lightning()
        or str(config.task.get("_target_")).startswith("app.tasks.")
    ):
        return False
    return bool(_fault_of_objective(config, False)) and not _fault_of_objective(config, True)


def requested_ranks(config: Config) -> int | None:
    """Return how many ranks `devices` asks for on each node, or None for `devices=auto`."""
    if config.devices == "auto":
        return None
    return len(config.devices) if isinstance(config.devices, list) else int(config.devices)


def _check_components(config: Config) -> None:
    """Check what the built-in loop is made from."""
    if config.args:
        raise Refusal("`args` are the flags of a script. Add script=PATH, or leave them out.")
    if config.dataloader.num_workers is None:
        raise Refusal("dataloader.num_workers=null is not valid. Give a count, or auto.")
    require_target("task", config.task)
    require_target("model", config.model)
    _check_built(config)
    check_optimizers(config)


def _check_built(config: Config) -> None:
    """Refuse `_partial_` where the run needs an object, and would not call a function."""
    nodes: dict[str, Any] = {"model": config.model, "data": config.data}
    if not has_target(config.data):
        nodes |= {f"data.{split}": config.data.get(split) for split in ("train", "val", "test")}
    for key, node in nodes.items():
        if has_target(node) and node.get("_partial_"):
            raise Refusal(
                f"{key} has `_partial_: true`, so it would never be built. Leave out `_partial_`."
            )


def _check_auto(config: Config) -> None:
    for key in AUTO_KEYS:
        if isinstance(value := getattr(config.dataloader, key), str) and value != "auto":
            raise Refusal(f"dataloader.{key}={value} is not valid. Give a count, or auto.")
    if config.batch_norm == "global" and config.dataloader.micro_batch_size == "auto":
        raise Refusal(
            "dataloader.micro_batch_size=auto saves no memory with batch_norm=global, under which "
            "a rank holds all its micro-batches at once. Leave it out."
        )
    if config.exact and config.dataloader.micro_batch_size == "auto":
        raise Refusal(
            "exact=true cannot run with dataloader.micro_batch_size=auto: the size decides the "
            "bits, and auto would make it depend on the free memory. Give a count. To find one "
            "that fits, run mode=tune without exact=true."
        )


def _check_devices(config: Config) -> None:
    devices = config.devices
    if isinstance(devices, list):
        if not all(type(gpu) is int and gpu >= 0 for gpu in devices):
            raise Refusal(f"devices={devices} is not a list of GPU ids, such as [0,2].")
        if len(set(devices)) < len(devices):
            raise Refusal(f"devices={devices} names a GPU twice. Name each one once.")
        if config.accelerator == "cpu":
            raise Refusal(f"devices={devices} names GPUs, but accelerator=cpu. Give a count.")
    elif devices != "auto" and type(devices) is not int:
        raise Refusal(f"devices={devices} is not valid. Give auto, a count, or GPU ids as [0,2].")
    ranks = requested_ranks(config)
    if ranks is not None and not 1 <= ranks <= MAX_RANKS_A_NODE:
        raise Refusal(f"devices={devices} is out of range. Ask for 1 to {MAX_RANKS_A_NODE}.")
    if config.strategy.name == "none" and (ranks or 1) * config.nodes > 1:
        asked = f"nodes={config.nodes}" if config.nodes > 1 else f"devices={devices}"
        raise Refusal(f"strategy=none runs on one device, but {asked}. Use strategy=ddp.")


def _check_strategy(config: Config) -> None:
    strategy, is_fsdp = config.strategy, config.strategy.name == "fsdp"
    if not is_fsdp and (strategy.replicas > 1 or strategy.low_precision):
        key = "replicas" if strategy.replicas > 1 else "low_precision"
        raise Refusal(f"strategy.{key} works only with FSDP. Add strategy=fsdp, or leave it out.")
    if strategy.low_precision and "mixed" not in config.precision.name:
        raise Refusal(
            "strategy.low_precision gathers the weights in half precision, which "
            f"precision={config.precision.name} does not use. Add precision=bf16-mixed, or leave "
            "out strategy.low_precision."
        )
    if not config.exact:
        return
    if strategy.low_precision:
        conflict = "strategy.low_precision=true, which rounds the weights"
    elif is_fsdp and config.compile:
        conflict = "compile=true under FSDP, which compiles block by block"
    elif is_fsdp and config.channels_last:
        conflict = "channels_last=true under FSDP, which leaves the weights' layout unchanged"
    elif strategy.recompute and config.compile:
        conflict = "both strategy.recompute and compile=true, which together fuse different kernels"
    else:
        return
    raise Refusal(
        f"exact=true cannot run with {conflict}. The results would differ in their last bits, so "
        "leave out one of these settings."
    )


def _fault_of_objective(config: Config, has_own_names: bool) -> str | None:
    split, _, metric = config.objective.partition("/")
    # A Lightning module or a script names its own metrics, which need no `train/` or `val/`.
    is_own_name = has_own_names and not split.startswith("test")
    if not is_own_name and (split not in ("train", "val") or not metric):
        return (
            f"objective={config.objective} is not valid. Name a metric of val or train, "
            "such as val/loss."
        )
    if config.goal is None and not (
        metric.endswith("loss") or (is_own_name and "loss" in config.objective)
    ):
        return (
            f"objective={config.objective} is not a loss, so samerun cannot tell whether higher or "
            "lower is better. Add goal=max or goal=min."
        )
    return None
