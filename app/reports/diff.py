"""Compares two runs by what their folders hold, and names the likely cause of a difference."""

from pathlib import Path
from typing import Any

from app import terminal
from app.config.kinds import Change, KeyKind, changes
from app.config.schema import Config, flatten
from app.reports.runs import read_run
from app.reports.versions import code_and_data_differences
from app.runs.folder import RunFolder
from app.runs.logs import read_metrics, training_losses


def compare(a: RunFolder, b: RunFolder) -> bool:
    """Print the comparison, and return whether the runs have the same weights."""
    results = a.result(), b.result()
    hashes = [result["weights_sha256"] for result in results]
    same = hashes[0] is not None and hashes[0] == hashes[1]
    follows_validation = all(result.get("follows_validation") for result in results)
    changed = [c for c in changes(a.config(), b.config(), follows_validation) if c.key != "name"]
    environment = _changed_values(a.environment(), b.environment())

    if None in hashes:
        terminal.say(
            "The weights cannot be compared, since at least one run has saved none.", "bold"
        )
    else:
        terminal.say("The weights are the same." if same else "The weights differ.", "bold")
    for label, run, result in zip("AB", (a, b), results, strict=True):
        weights = (result["weights_sha256"] or "none")[:12]
        terminal.say(
            f"  {label}: {run.path}, {result['status']} at step {result['step']}, weights {weights}"
        )
    for later, earlier, words in [(b, a, "B was resumed from A."), (a, b, "A was resumed from B.")]:
        origin = later.config().resume
        if origin and Path(origin).expanduser().resolve().is_relative_to(earlier.path.resolve()):
            terminal.say(f"  {words}")
    sections = {kind.value: [c for c in changed if c.kind is kind] for kind in KeyKind}
    for title, entries in (sections | {"environment": environment}).items():
        terminal.say(f"{title.capitalize()}:{'' if entries else ' the same'}", "bold")
        for change in entries:
            terminal.say(f"  {change}")
    code_and_data = code_and_data_differences(read_run(a.path, "A"), read_run(b.path, "B"))
    for what, names in code_and_data.items():
        terminal.say(f"The {what} differs: {names}", "bold")
    terminal.say(_compare_losses(a, b))
    if same:
        terminal.say("Nothing that differs between these runs changed what they learned.")
    else:
        cause = _likely_cause(a.config(), results, changed, code_and_data, environment)
        terminal.say(f"Likely cause: {cause}.")
    return same


def _changed_values(a: dict[str, Any], b: dict[str, Any]) -> list[Change]:
    """Return the values that differ between two nested dicts. The changes' kind is not used."""
    a, b = flatten(a), flatten(b)
    return [Change(k, KeyKind.ROUNDING, a.get(k), b.get(k)) for k in a | b if a.get(k) != b.get(k)]


def losses_by_step(run: RunFolder) -> dict[int, dict[str, Any]]:
    rows = read_metrics(run.path)
    return {row["step"]: losses for row in rows if (losses := training_losses(row))}


def _compare_losses(a: RunFolder, b: RunFolder) -> str:
    """Return a sentence that names the first step at which the logged losses differ, if any."""
    first, second = losses_by_step(a), losses_by_step(b)
    shared = sorted(first.keys() & second.keys())
    for step in shared:
        for one, other in zip(first[step].values(), second[step].values(), strict=False):
            if one != other:
                return f"The logged losses first differ at step {step}: {one} against {other}."
    if not shared:
        return "There is no step at which both runs logged a loss."
    return f"The losses agree at all {len(shared)} steps that both runs logged."


def _likely_cause(
    config: Config,
    results: tuple[dict[str, Any], dict[str, Any]],
    changed: list[Change],
    code_and_data: dict[str, str],
    environment: list[Change],
) -> str:
    """Return the likeliest reason why the weights differ, trying the largest effects first."""
    a, b = results
    execution_keys = {c.key for c in _changed_values(a["execution"], b["execution"])}
    for label, result in zip("AB", results, strict=True):
        if result["weights_sha256"] is None:
            return f"run {label} has saved no weights"
    if experiment := [c.key for c in changed if c.kind is KeyKind.EXPERIMENT]:
        return f"these are different experiments ({', '.join(experiment)})"
    if code_and_data:
        return " and ".join(
            f"the {what} differs ({names})" for what, names in code_and_data.items()
        )
    if a["step"] != b["step"]:
        return f"the runs stopped at different steps ({a['step']} and {b['step']})"
    if a.get("data_sizes") != b.get("data_sizes"):
        return "the data differs in size"
    if rounding := [c.key.removesuffix(".name") for c in changed if c.kind is KeyKind.ROUNDING]:
        return f"different rounding, from {', '.join(rounding)}"
    written = a.get("changed_by_forward") or b.get("changed_by_forward")
    if written and execution_keys & {"micro_batch_size", "world_size", "strategy"}:
        return (
            f"the forward pass changes {written[0]}, as for a momentum copy, so the result depends "
            "on which micro-batches each rank runs"
        )
    if "micro_batch_size" in execution_keys:
        sizes = " and ".join(str(result["execution"]["micro_batch_size"]) for result in results)
        return (
            f"the micro-batch size differs ({sizes}), which changes rounding, batch norm and "
            "dropout; exact=true gives the same bits on any layout"
        )
    if execution_keys & {"world_size", "strategy"} and not config.exact:
        return "the ranks add gradients in a different order, which exact=true prevents"
    has_code_hashes = all("code_sha256" in result for result in results)
    has_other_commit = any(c.is_under("git") for c in environment)
    if has_other_commit and not has_code_hashes:
        return "the code differs (git)"
    if environment := [c for c in environment if not c.is_under("git")]:
        return f"different rounding, from the environment ({', '.join(c.key for c in environment)})"
    if any(c.is_under("resume") for c in changed):
        return "the runs started from different checkpoints"
    for label, result in zip("AB", results, strict=True):
        if result.get("safeguards", "error") != "error" and len(result.get("attempts", [])) > 1:
            return (
                f"run {label} was continued under safeguards={result['safeguards']}, so it may "
                "have lost state that no checkpoint held"
            )
    if any(c.is_under("paths", "data.root") for c in changed):
        return "the data was read from different places, and may differ"
    if a["execution"].get("device") == "cuda" and a["execution"]["cudnn"] != "deterministic":
        return "non-deterministic GPU kernels, which cudnn=deterministic rules out"
    if has_other_commit:
        return "code that the hash does not cover may differ (git)"
    edited = "an edited library or sample" if has_code_hashes else "edited code"
    return f"{edited}, or randomness that the seed does not reach, which mode=verify finds"
