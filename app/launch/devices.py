"""Decides the strategy, the number of ranks and the GPUs that a config gets on this machine."""

from app.config.checks import requested_ranks
from app.config.schema import Config
from app.core.distributed.allocation import Allocation, allocation
from app.core.distributed.placement import Placement
from app.errors import Refusal
from app.launch import portable
from app.launch.gpus import find_gpus


def choose_placement(config: Config) -> Placement:
    """Look at this machine's GPUs, and return the config's placement on them or on the CPU.

    A config that needs a GPU which torch cannot drive is refused.
    """
    started = allocation()
    if config.portable:
        portable.check_processor()
    if config.accelerator == "cpu":
        return resolve(config, 0, started)
    found = find_gpus()
    if found.why_none and (config.accelerator == "gpu" or isinstance(config.devices, list)):
        raise Refusal(f"this run needs a GPU, but {found.why_none}")
    is_count_given = started or requested_ranks(config)
    placement = resolve(config, found.count if is_count_given else found.by_default, started)
    for gpu in placement.gpus:
        if gpu in found.faults:
            raise Refusal(
                f"{found.faults[gpu]}\nTo train without GPU {gpu}, list other GPUs in `devices`, "
                "or use accelerator=cpu."
            )
    if found.why_none:
        placement.notices.append(
            f"THIS RUN USES NO GPU: {found.why_none}\n"
            "To train on the CPU without this notice, use accelerator=cpu."
        )
    if found.has_slices and found.count > 1:
        placement.notices.append(
            "NCCL does not support MIG slices, so devices=auto takes only the first of the "
            f"{found.count} devices; choose with CUDA_VISIBLE_DEVICES"
        )
    return placement


def usable_gpu_count() -> int:
    """Return how many of the visible GPUs one run can use together."""
    return find_gpus().by_default


def resolve(config: Config, gpu_count: int, started: Allocation | None) -> Placement:
    """Return the config's placement on nodes that have `gpu_count` GPUs each.

    `started` describes the ranks that srun or torchrun has already started, if any.
    """
    asked, notices = config.strategy.name, []
    if started:
        ranks, nodes = started.ranks_per_node, started.nodes
        _check_allocation(config, started)
        if nodes != config.nodes:
            notices.append(f"running with nodes={nodes}, as torchrun's command line says")
    elif config.nodes > 1:
        raise Refusal(
            f"nodes={config.nodes}, but only 1 process was started. Use -m hydra/launcher=slurm, "
            "or start the ranks on each node with srun or torchrun."
        )
    else:
        ranks, nodes = requested_ranks(config) or ranks_by_default(config, gpu_count), 1
    gpus = _choose_gpus(config, ranks, gpu_count)
    if gpus and config.portable:
        raise Refusal(
            "portable=true holds only for CPUs, and this run would use a GPU. Add accelerator=cpu, "
            "or use exact=true, which gives the same bits on any number of GPUs of one kind."
        )
    strategy = "ddp" if asked == "auto" else asked
    if ranks * nodes == 1 and not config.strategy.force:
        strategy = "none"
        if asked in ("ddp", "fsdp"):
            notices.append(
                f"strategy={asked} has only one rank here, so this run is plain torch; to use "
                f"{asked} anyway, add strategy.force=true"
            )
    if strategy == "fsdp":
        _check_replicas(config.strategy.replicas, ranks * nodes)
    elif config.strategy.replicas > 1 or config.strategy.low_precision:
        notices.append("without FSDP, strategy.replicas and strategy.low_precision have no effect")
    if config.exact and not config.script:  # whose batch is not known yet
        _check_every_rank_has_work(config, ranks * nodes)
    return Placement(strategy, ranks, nodes, gpus, notices)


def ranks_by_default(config: Config, gpus_per_node: int) -> int:
    """Return the number of ranks that devices=auto gives each node."""
    if config.strategy.name == "none":
        return 1
    if gpus_per_node:
        return gpus_per_node
    # On the CPU of a single node, ddp and fsdp get two ranks, since one would be a plain run.
    return 2 if config.strategy.name != "auto" and config.nodes == 1 else 1


def _choose_gpus(config: Config, ranks: int, gpu_count: int) -> list[int]:
    """Return the id of the GPU for each rank of a node, or an empty list on the CPU."""
    listed = isinstance(config.devices, list)
    if not gpu_count:
        if config.accelerator == "gpu" or listed:
            asked = f"devices={config.devices}" if listed else "accelerator=gpu"
            raise Refusal(
                f"{asked} needs a GPU, but torch sees none. Check the driver, the build of torch "
                "and CUDA_VISIBLE_DEVICES, or use accelerator=cpu with a count of devices."
            )
        return []
    gpus: list[int] = config.devices if listed else list(range(ranks))
    if max(gpus) >= gpu_count:
        raise Refusal(
            f"devices={config.devices} needs {max(gpus) + 1} GPUs, and torch sees {gpu_count}. Ask "
            "for fewer, or use accelerator=cpu. GPU ids count from 0 within CUDA_VISIBLE_DEVICES, "
            "and under SLURM each task must see all of its node's GPUs."
        )
    return gpus


def _check_allocation(config: Config, started: Allocation) -> None:
    """Refuse a config that disagrees with the ranks that srun or torchrun has started."""
    world, by = started.ranks_per_node * started.nodes, started.starter
    if config.strategy.name == "none" and world > 1:
        raise Refusal(f"strategy=none runs one rank, but {by} started {world}. Use strategy=ddp.")
    if requested_ranks(config) not in (None, started.ranks_per_node):
        raise Refusal(
            f"devices={config.devices}, but {by} started {started.ranks_per_node} per node. Make "
            "them agree, or use devices=auto."
        )
    # torchrun's command line already names the nodes, so the default of nodes=1 gives way to it.
    if config.nodes != started.nodes and (config.nodes > 1 or by != "torchrun"):
        raise Refusal(
            f"nodes={config.nodes}, but {by} started ranks on {started.nodes}. Make them agree."
        )


def _check_replicas(replicas: int, world_size: int) -> None:
    if world_size % replicas:
        raise Refusal(
            f"strategy.replicas={replicas} does not divide the {world_size} ranks into equal "
            "groups. Give a count that does, such as the number of nodes."
        )
    if replicas == world_size > 1:
        raise Refusal(
            f"strategy.replicas={replicas} leaves only one rank in each group, so nothing is "
            "sharded. Use strategy=ddp, or fewer replicas."
        )


def _check_every_rank_has_work(config: Config, world_size: int) -> None:
    batch_size, size = config.dataloader.batch_size, config.micro_batch_size(world_size)
    pieces = config.micro_batches(world_size)
    if pieces < world_size and "batch_size" not in config.of_loader:
        raise Refusal(
            f"exact=true cuts the batch of {batch_size} into {pieces} micro-batches of at most "
            f"{size}, too few for {world_size} ranks. Use at most {pieces} ranks, or a smaller "
            "dataloader.micro_batch_size."
        )
