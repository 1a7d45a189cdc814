"""Writes a run's metrics.jsonl and TensorBoard event files, and reads metrics.jsonl back."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from app.config.schema import Config, config_to_dict, flatten
from app.errors import Refusal

_METRICS = "metrics.jsonl"


def read_metrics(folder: Path) -> Iterator[dict[str, Any]]:
    """Yield each valid row of a run's metrics.jsonl: a dict of a step and its metrics."""
    return parse_metrics(metric_lines(folder).split(b"\n"))


def metric_lines(folder: Path) -> bytes:
    """Return the content of a run's metrics.jsonl, which is empty if it has none yet."""
    with suppress(FileNotFoundError):
        return (folder / _METRICS).read_bytes()
    return b""


def parse_metrics(lines: list[bytes]) -> Iterator[dict[str, Any]]:
    rows = []
    try:  # all at once is several times faster
        rows = json.loads(b"[%b]" % b",".join(filter(None, lines)))
    except ValueError:  # a process that was killed may have left half a line
        for line in lines:
            with suppress(ValueError):
                rows.append(json.loads(line))
    return (row for row in rows if isinstance(row, dict) and isinstance(row.get("step"), int))


class Logs:
    """Appends to a run's logs, after cutting them back to the sizes that a checkpoint noted.

    The steps after that checkpoint are about to be done again, and must not show twice.
    """

    def __init__(self, folder: Path, config: Config, step: int, sizes: dict[str, int]) -> None:
        # Imported here, because reading the logs needs no torch.
        from torch.utils.tensorboard import SummaryWriter, summary

        self._folder = folder
        for name, size in self._sizes().items():
            if name not in sizes:
                (folder / name).unlink()
            elif size > sizes[name]:
                os.truncate(folder / name, sizes[name])
        self._metrics_file = (folder / _METRICS).open("ab", buffering=0)
        # `purge_step` makes a running TensorBoard drop the events that were just cut off.
        self._tensorboard = SummaryWriter(
            folder / "tensorboard", purge_step=step + 1, flush_secs=10
        )
        settings = {
            key: value if isinstance(value, bool | int | float | str) else str(value)
            for key, value in flatten(config_to_dict(config)).items()
        }
        # The file writer is used directly, because `add_hparams` would log each metric a second
        # time, in a TensorBoard run of its own.
        assert self._tensorboard.file_writer is not None
        self._events: Any = self._tensorboard.file_writer
        for part in summary.hparams(settings, dict.fromkeys([config.objective, "train/loss"], 0)):
            self._events.add_summary(part)

    def write(self, step: int, values: dict[str, Any]) -> None:
        """Log numbers to both logs, and text and matplotlib figures to TensorBoard only."""
        if scalars := only_numbers(values):
            line = json.dumps({"step": step} | finite_or_none(scalars)) + "\n"
            self._metrics_file.write(line.encode())
        self.write_to_tensorboard(step, values)

    def write_to_tensorboard(self, step: int, values: dict[str, Any]) -> None:
        """Log numbers, text and matplotlib figures to TensorBoard, and not to metrics.jsonl."""
        from tensorboard.compat.proto.summary_pb2 import Summary

        for name, value in values.items():
            if isinstance(value, str):
                # TensorBoard renders text as Markdown, which leaves indented lines as they are.
                self._tensorboard.add_text(name, "    " + "\n    ".join(value.splitlines()), step)
            elif hasattr(value, "savefig"):
                self._tensorboard.add_figure(name, value, step)
            elif is_image(value):
                self._tensorboard.add_image(name, value, step)
        # One event for all numbers, since each event costs a tenth of a millisecond to write.
        if scalars := [
            Summary.Value(tag=n, simple_value=v) for n, v in only_numbers(values).items()
        ]:
            self._events.add_summary(Summary(value=scalars), step)

    def flush(self) -> dict[str, int]:
        """Flush both logs, and return each file's size by its path within the run's folder."""
        self._tensorboard.flush()
        os.fsync(self._metrics_file.fileno())
        return self._sizes()

    def close(self) -> None:
        self._metrics_file.close()
        self._tensorboard.close()

    def _sizes(self) -> dict[str, int]:
        files = [*self._folder.glob(_METRICS), *self._folder.glob("tensorboard/events.out.*")]
        return {str(file.relative_to(self._folder)): file.stat().st_size for file in files}


def loggable(values: object, source: str) -> dict[str, Any]:
    """Check the values that the user's code wants logged, and convert its numbers to floats.

    `source` names that code in error messages.
    """
    if not isinstance(values, Mapping) or "step" in values:
        raise Refusal(f"{source} must give a dict of names and values. The name 'step' is taken.")
    checked = {}
    for name, value in values.items():
        try:
            is_shown = isinstance(value, str) or hasattr(value, "savefig")
            if is_image(value):
                checked[str(name)] = _as_bytes(value)
            else:
                checked[str(name)] = value if is_shown else float(value)
        except (TypeError, ValueError, RuntimeError):
            raise Refusal(
                f"{source} gave a {type(value).__name__} for `{name}`. Give one number, a string, "
                "a matplotlib figure, or an image tensor with its 1, 3 or 4 channels first."
            ) from None
    return checked


def is_image(value: Any) -> bool:
    """Tell whether the value is a tensor of shape (channels, height, width), and no one number."""
    shape = list(value.shape) if hasattr(value, "detach") else []
    return len(shape) == 3 and shape[0] in (1, 3, 4) and math.prod(shape) > 1


def _as_bytes(image: Any) -> Any:
    """Return an image's values from 0 to 255. Floats are taken to lie between 0 and 1."""
    image = image.detach().cpu()
    scaled = image.float() * 255 + 0.5 if image.is_floating_point() else image.float()
    return scaled.nan_to_num().clamp(0, 255).byte()


def training_losses(values: Mapping[str, Any]) -> dict[str, Any]:
    """Pick out `train/loss`, or else the `train/NAME/loss` of each of `train.updates`."""
    if "train/loss" in values:
        return {"train/loss": values["train/loss"]}
    return {name: v for name, v in values.items() if re.fullmatch(r"train/[^/]+/loss", name)}


def only_numbers(values: dict[str, Any]) -> dict[str, float]:
    """Pick out the values that are numbers, and leave out text and figures."""
    return {name: value for name, value in values.items() if isinstance(value, int | float)}


def finite_or_none(scalars: dict[str, float]) -> dict[str, float | None]:
    """Replace NaN and infinity with None, since JSON has neither."""
    return {name: value if math.isfinite(value) else None for name, value in scalars.items()}
