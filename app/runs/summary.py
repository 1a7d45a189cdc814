"""Prints the closing lines of a job."""

import re
import signal
from typing import Any

from app import terminal
from app.config.job import Job

# A shorter wait for data is not worth the time that it takes to measure and start workers.
_LEAST_SECONDS_WAITED = 10
# Below these, starting ranks and their messages would cost more than they gain.
_LEAST_SECONDS_ON_ONE_CORE, _LEAST_STEP_SECONDS = 60, 0.02


def objective_of(result: dict[str, Any]) -> float | None:
    """Return the value of the run's objective metric, or None if it has none."""
    value: float | None = result["metrics"].get(result.get("objective"))
    return value


def summarize(result: dict[str, Any], job: Job) -> None:
    """Print how the job ended, its metrics and its folder, and how to continue it if it stopped."""
    ending = result["status"]
    if ending == "interrupted":
        ending += f" by {signal.Signals(result['signal']).name}"
    elif result.get("stopped_early"):
        ending = f"stopped early ({result['objective']} no longer improves)"
    if job.config.mode == "train":
        ending += f" at step {result['step']}"
    if speed := result["speed"].get("samples_per_second"):
        ending += f", {terminal.format_speed(speed)} samples/s"
    terminal.say(ending, "bold green" if result["status"] == "finished" else "bold yellow")
    if metrics := _format_finite(result["metrics"]):
        terminal.say(f"  {metrics}")
    if best := result.get("best"):
        terminal.say(f"  best {result['objective']} {best['value']:.4g} at step {best['step']}")
        scores = _format_finite(best.get("metrics", {}))
        if scores and best["step"] != result["step"]:
            terminal.say(f"    best.pt: {scores}")
    terminal.say(f"  {terminal.short_path(job.folder)}")
    if result["status"] == "interrupted":
        terminal.say(f"To continue: {job.continue_command}")
    if result["status"] == "paused" and not job.rung:
        command, was_typed = re.subn(r" train\.stop_at=\d+(?!\S)", "", job.continue_command)
        how = "" if was_typed else ", raise train.stop_at or leave it out"
        is_call = command.startswith("repeat ")  # from Python, it is advice and no command
        terminal.say(f"To continue{how}{', and' if is_call else ':'} {command}")


def advise_on_workers(result: dict[str, Any], job: Job, batch_size: int) -> None:
    """Print a notice if the attempt that has just ended was long, and mostly waited for data."""
    waited = result["speed"].get("data_wait_fraction") or 0
    if waited <= 0.5:
        return
    samples = batch_size * (result["step"] - result["attempts"][-1]["first_step"])
    if waited * samples / result["speed"]["samples_per_second"] >= _LEAST_SECONDS_WAITED:
        was_measured = job.config.dataloader.num_workers == "auto"
        advice = "mode=profile" if was_measured else "dataloader.num_workers=auto"
        terminal.notice(f"{waited:.0%} of the training time went to waiting for data; try {advice}")


def advise_on_cores(result: dict[str, Any], job: Job, batch_size: int, cores: int) -> None:
    """Print a notice if a long attempt under exact=true has used one of several cores."""
    layout, speed = result["execution"], result["speed"].get("samples_per_second")
    ranks = min(cores, layout["accumulation"])
    is_on_one_core = (layout["device"], layout["world_size"], layout["threads"]) == ("cpu", 1, 1)
    if not (job.config.exact and is_on_one_core and speed and ranks > 1) or job.in_sweep:
        return
    samples = batch_size * (result["step"] - result["attempts"][-1]["first_step"])
    if samples / speed >= _LEAST_SECONDS_ON_ONE_CORE and batch_size / speed >= _LEAST_STEP_SECONDS:
        terminal.notice(
            f"exact=true has trained on one core; strategy=ddp devices={ranks} uses {ranks}, and "
            "gives the same bits"
        )


def _format_finite(metrics: dict[str, float | None]) -> str:
    return terminal.format_metrics({name: v for name, v in metrics.items() if v is not None})
