"""Begins a run's folder and keeps its result.json up to date, in every mode."""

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
from app.runs.attempt import checked_folder
from app.runs.continuing import holds_work
from app.runs.logs import finite_or_none
from app.runs.provenance.origin import DataOrigin
from app.runs.provenance.recording import environment, record_origin

# The keys of `execution()` that result.json records for each attempt.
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
    """Write the configs, environment, origin and a new attempt to the run's folder, on rank 0.

    This is the first write to the folder, so call it once nothing more can be refused. `config`
    must have no `auto` sizes left. `fields` are added to result.json.
    """
    if not runtime.ranks.is_main:
        return
    folder, settings = checked_folder(job), execution(config, runtime)
    terminal.copy_to(folder.log)
    terminal.say(_headline(settings, config), "bold")
    continues = config.mode == "train" and holds_work(folder)
    if not folder.has_begun():
        folder.write_configs(job)  # these mark the folder as a run's, even if this process dies
    origin, code = record_origin(job, data, continues, runtime.notices)
    runtime.notices.show_with(terminal.notice)
    run_environment = environment(job.workdir, _hardware(runtime.device), settings["threads"])
    hashes = {"code_sha256": origin.code_sha256, "data_sha256": data.sha256}
    attempt = {
        "first_step": fields.get("step", 0),
        "last_step": fields.get("step", 0),
        "total_steps": fields.get("total_steps"),
        "started": time.time(),
        "host": platform.node(),
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
        "layout": {key: settings[key] for key in _LAYOUT},
        "versions": run_environment["versions"],
        "code": os.path.relpath(code, job.folder) if code else None,
    }
    folder.begin(
        job,
        run_environment,
        execution=settings,
        safeguards=config.safeguards,
        notices=runtime.notices.texts,
        data_sizes=data.sizes,
        attempts=[*folder.result().get("attempts", []), attempt | hashes],
        **hashes | fields,
    )


def update_result(job: Job, runtime: Runtime, **fields: Any) -> dict[str, Any]:
    """Update result.json on rank 0, and return its content on every rank. This is collective."""
    result = {}
    if runtime.ranks.is_main:
        if "metrics" in fields:
            fields["metrics"] = finite_or_none(fields["metrics"])
        result = checked_folder(job).update_result(notices=runtime.notices.texts, **fields)
    return runtime.ranks.broadcast(result)


def execution(config: Config, runtime: Runtime) -> dict[str, Any]:
    """Return how the job really runs: its backend, devices, precision and batch sizes."""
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


def _headline(settings: dict[str, Any], config: Config) -> str:
    """Return the run's opening line, which shows its devices and how the batch is split."""
    batch_size = config.dataloader.batch_size
    ranks, size, passes = (settings[k] for k in ("world_size", "micro_batch_size", "accumulation"))
    devices = f"cuda:{','.join(map(str, settings['gpus']))}" if settings["gpus"] else "cpu"
    ranks_text = f"{ranks} ranks" if ranks > 1 else f"{ranks} rank"
    relation = "=" if ranks * size * passes == batch_size else "<="
    sameness = ", portable" if config.portable else ", exact" if config.exact else ""
    parts = [
        f"backend {settings['backend']}",
        f"strategy {settings['strategy']}",
        devices + (f" on {settings['nodes']} nodes" if settings["nodes"] > 1 else ""),
        settings["precision"] + sameness,
        f"cudnn {settings['cudnn']}",
        f"batch {batch_size} {relation} {ranks_text} × {size} micro-batch × {passes} accumulation",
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
