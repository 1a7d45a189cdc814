"""What differs between Lightning's loggers: how they name a run, and take text and images."""

import io
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from app.core.optional_methods import signature_of
from app.runs.logs import read_metrics


class RunNames(NamedTuple):
    """What a tracker is told of a run."""

    folder: Path
    name: str
    group: str | None  # the sweep's name
    id: str | int | None  # the tracker's own, from an earlier attempt
    has_save_dir: bool  # whether the config names a folder, which other runs may share


class AnyLogger:
    """Serves any of Lightning's loggers. Each subclass serves the one that `kind_of` names."""

    client: str | None = None  # the package that it needs
    _ID_PARAMETERS = ("experiment_key", "run_id", "id", "version")

    def arguments(self, make: Any, run: RunNames) -> dict[str, Any]:
        """Return the constructor's arguments for which the config need not give a value."""
        parameters = signature_of(make)
        found: dict[str, Any] = {"save_dir": str(run.folder)} if "save_dir" in parameters else {}
        return found | dict.fromkeys(
            [n for n in self._ID_PARAMETERS if n in parameters][:1], run.id
        )

    def join_group(self, logger: Any, group: str) -> None:
        """Mark the run as a job of this sweep, unless `arguments` has done that."""

    def begin(self, logger: Any, folder: Path, config: dict[str, Any], is_new: bool) -> None:
        logger.log_hyperparams(config)

    def log_numbers(self, logger: Any, numbers: dict[str, float], step: int) -> None:
        logger.log_metrics(numbers, step)

    def log_media(self, logger: Any, name: str, value: Any, step: int) -> bool:
        """Log text or a PIL image, and return whether this logger can."""
        return False

    def end(self, logger: Any, status: str) -> None:
        """`status` is that of result.json."""
        logger.finalize("failed" if status == "failed" else "success")


class _Wandb(AnyLogger):
    client = "wandb"

    def arguments(self, make: Any, run: RunNames) -> dict[str, Any]:
        return {"save_dir": str(run.folder), "id": run.id, "name": run.name, "group": run.group}

    def log_media(self, logger: Any, name: str, value: Any, step: int) -> bool:
        if isinstance(value, str):
            logger.log_text(name, columns=["text"], data=[[value]], step=step)
        else:
            logger.log_image(name, [value], step)
        return True

    def end(self, logger: Any, status: str) -> None:
        super().end(logger, status)
        # Or the next job of this process would log to the same run.
        logger.experiment.finish(exit_code=int(status == "failed"))


class _MLflow(AnyLogger):
    client = "mlflow"

    def arguments(self, make: Any, run: RunNames) -> dict[str, Any]:
        return {"run_id": run.id, "run_name": run.name}

    def join_group(self, logger: Any, group: str) -> None:
        logger.experiment.set_tag(logger.run_id, "group", group)

    def begin(self, logger: Any, folder: Path, config: dict[str, Any], is_new: bool) -> None:
        if is_new:  # MLflow lets no parameter change
            logger.log_hyperparams(config)
        else:
            logger.experiment.update_run(logger.run_id, status="RUNNING")

    def log_media(self, logger: Any, name: str, value: Any, step: int) -> bool:
        log = logger.experiment.log_text if isinstance(value, str) else logger.experiment.log_image
        log(logger.run_id, value, _file_name(name, value, step))
        return True

    def end(self, logger: Any, status: str) -> None:
        logger.finalize({"finished": "success", "failed": "failed"}.get(status, "KILLED"))


class _CSV(AnyLogger):
    def arguments(self, make: Any, run: RunNames) -> dict[str, Any]:
        if run.has_save_dir:
            return {"version": run.id}  # for a new run, the logger takes the next free number
        return {"save_dir": str(run.folder), "name": "", "version": "csv"}

    def begin(self, logger: Any, folder: Path, config: dict[str, Any], is_new: bool) -> None:
        """Write the earlier steps again, since this logger begins by deleting its file."""
        logger.log_hyperparams(config)
        for row in read_metrics(folder):
            step = row.pop("step")
            logger.experiment.log_metrics(row, step)
        logger.save()

    def log_numbers(self, logger: Any, numbers: dict[str, float], step: int) -> None:
        logger.log_metrics(numbers, step)
        logger.save()

    def log_media(self, logger: Any, name: str, value: Any, step: int) -> bool:
        path = Path(logger.log_dir, _file_name(name, value, step))
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(value, str):
            path.write_text(value, encoding="utf-8")
        else:
            value.save(path)
        return True


def kind_of(make: type) -> AnyLogger:
    kinds = {"WandbLogger": _Wandb, "MLFlowLogger": _MLflow, "CSVLogger": _CSV}
    return next((kinds[b.__name__] for b in make.__mro__ if b.__name__ in kinds), AnyLogger)()


def as_text_or_picture(value: Any) -> Any:
    """Return text as it is, and a matplotlib figure or an image tensor as a PIL image."""
    from PIL import Image

    if isinstance(value, str):
        return value
    if hasattr(value, "savefig"):
        file = io.BytesIO()
        value.savefig(file, format="png")
        return Image.open(file)
    return Image.fromarray(value.permute(1, 2, 0).squeeze(2).numpy())


def _file_name(name: str, value: Any, step: int) -> str:
    folder = quote(name.replace("/", "-"), safe="").replace(".", "-")
    return f"{folder}/step-{step:08d}.{'txt' if isinstance(value, str) else 'png'}"
