"""Opening a run's folder and filling in its result.json, for every mode."""

import math
import os
import platform
import time
from typing import Any

import torch

from app import terminal
from app.config.job import Job
from app.config.schema import Config
from app.core.distributed.base import Runtime
from app.runs.attempt import own_folder
from app.runs.continuing import holds_work
from app.runs.logs import storable
from app.runs.provenance.environment import environment
from app.runs.provenance.origin import DataOrigin
from app.runs.provenance.recording import record_origin

_LAYOUT = (
    "strategy",
    "nodes",
    "world_size",
    "device",
    "threads",
    "micro_batch_size",
    "num_workers",
)


def begin_run(job: Job, runtime: Runtime, config: Config, data: DataOrigin, **fields: Any) -> None:
    """The first write to the folder, once nothing more can be refused. `config` has no `auto`."""
    if not runtime.ranks.is_main:
        return
    folder, ran = own_folder(job), execution(config, runtime)
    terminal.copy_to(folder.log)
    terminal.say(_headline(ran, config), "bold")
    continues = config.mode == "train" and holds_work(folder)
    if not folder.has_begun():
        folder.write_configs(job)  # which mark the folder as a run's, should this process die
    origin, code = record_origin(job, data, continues, runtime.notices)
    runtime.notices.show_with(terminal.notice)
    surroundings = environment(job.workdir, _hardware(runtime.device), ran["threads"])
    hashes = {"code_sha256": origin.code_sha256, "data_sha256": data.sha256}
    attempt = {
        "first_step": fields.get("step", 0),
        "last_step": fields.get("step", 0),
        "total_steps": fields.get("total_steps"),
        "started": time.time(),
        "host": platform.node(),
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
        "layout": {key: ran[key] for key in _LAYOUT},
        "versions": surroundings["versions"],
        "code": code and os.path.relpath(code, job.folder),
    }
    folder.begin(
        job,
        surroundings,
        execution=ran,
        notices=runtime.notices.texts,
        data_sizes=data.sizes,
        attempts=[*folder.result().get("attempts", []), attempt | hashes],
        **hashes | fields,
    )


def update_result(job: Job, runtime: Runtime, **fields: Any) -> dict[str, Any]:
    """Every rank must ask, and gets the result as rank 0 has stored it."""
    result = {}
    if runtime.ranks.is_main:
        if "metrics" in fields:
            fields["metrics"] = storable(fields["metrics"])
        result = own_folder(job).update_result(notices=runtime.notices.texts, **fields)
    return runtime.ranks.broadcast(result)


def execution(config: Config, runtime: Runtime) -> dict[str, Any]:
    """What really runs."""
    placement = runtime.placement
    micro_batches = config.micro_batches(placement.world_size)
    return {
        "backend": placement.backend,
        "strategy": placement.strategy,
        "world_size": placement.world_size,
        "nodes": placement.nodes,
        "device": runtime.device.type,
        "gpus": placement.gpus,
        "precision": config.precision.name,
        "cudnn": config.cudnn_mode(),
        "threads": torch.get_num_threads(),
        "micro_batch_size": math.ceil(config.dataloader.batch_size / micro_batches),
        "accumulation": math.ceil(micro_batches / placement.world_size),
        "eval_batch_size": config.eval_batch_size(placement.world_size),
        "num_workers": config.dataloader.workers,
    }


def _headline(ran: dict[str, Any], config: Config) -> str:
    batch_size = config.dataloader.batch_size
    ranks, size, passes = ran["world_size"], ran["micro_batch_size"], ran["accumulation"]
    devices = f"cuda:{','.join(map(str, ran['gpus']))}" if ran["gpus"] else "cpu"
    relation = "=" if ranks * size * passes == batch_size else "<="
    parts = [
        f"backend {ran['backend']}",
        f"strategy {ran['strategy']}",
        devices + (f" on {ran['nodes']} nodes" if ran["nodes"] > 1 else ""),
        ran["precision"] + (", exact" if config.exact else ""),
        f"cudnn {ran['cudnn']}",
        f"batch {batch_size} {relation} {ranks} rank{'s' * (ranks > 1)} × {size} micro-batch "
        f"× {passes} accumulation",
    ]
    return " | ".join(parts)


def _hardware(device: torch.device) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    return {
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "gpu": torch.cuda.get_device_name(device) if on_gpu else None,
        "cuda": torch.version.cuda if on_gpu else None,
        "cudnn": torch.backends.cudnn.version() if on_gpu else None,
    }
