"""Importing the user's modules, before anything is seeded for building."""

import importlib
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from app.config.building import build, explained
from app.config.definitions import names_in_main
from app.config.job import Job
from app.config.schema import Config, flatten, untyped
from app.errors import Refusal
from app.runs.provenance.stored_code import import_from

_COMPONENTS = ("task", "data", "model", "optimizer", "optimizers", "parameter_groups", "scheduler")


def import_targets(config: Config, workdir: Path) -> None:
    """A module that draws or seeds on import would otherwise do so in a sweep's first job alone."""
    from app.core.seeding import seed_host

    import_modules(config.imports, workdir)
    # `python -m` does this by itself, but a console script does not.
    if str(workdir) not in sys.path:
        sys.path.insert(0, str(workdir))
    seed_host(0)
    used = [*_COMPONENTS, *["callbacks"] * (config.mode == "train")]
    components = {name: getattr(config, name) for name in used}
    require_definitions(components)
    for key, target in flatten(components).items():
        if key.endswith("._target_"):
            build(key.removesuffix("._target_"), {"_target_": target, "_partial_": True})


def pickled_definitions(config: Config) -> bytes:
    """The targets that the caller's script or notebook defines, for its ranks."""
    main = sys.modules["__main__"]
    names = [name for name in names_in_main(untyped(config)) if hasattr(main, name)]
    try:
        return bytes(cloudpickle.dumps({name: getattr(main, name) for name in names}))
    except Exception as error:
        raise Refusal(_move_it(", ".join(names), f"another process ({error})")) from None


def import_as_the_launcher_has(job: Job, definitions: bytes) -> None:
    """Give a new process the user's code that its launcher had loaded before the job began.

    Call it before the runtime is built. The modules of `imports` may change torch's settings, and
    a rank would otherwise run with others than a plain run in the launcher's own process.
    """
    import_from(job.stored_code)
    import_modules(job.config.imports, job.workdir)
    vars(sys.modules["__main__"]).update(cloudpickle.loads(definitions))


def require_definitions(components: dict[str, Any]) -> None:
    for name in names_in_main(components):
        if not hasattr(sys.modules["__main__"], name):
            raise Refusal(_move_it(name, "this process"))


def refuse_definitions(config: Config, who: str) -> None:
    for name in names_in_main(untyped(config)):
        raise Refusal(_move_it(name, who))


def _move_it(name: str, who: str) -> str:
    return (
        f"{name} is defined in a script or notebook, and {who} cannot get at it. Move it into a "
        "file, and import it from there."
    )


def import_modules(names: Iterable[str], workdir: Path) -> None:
    """Those of the key `imports`, which may register resolvers that the config needs."""
    for name in names:
        if name in sys.modules:
            continue
        from app.core.seeding import seed_host  # not above: a refusal should not wait for torch

        seed_host(0)
        sys.path.insert(0, str(workdir))
        try:
            _import_anew(name)
        except Exception as error:
            raise explained("imports", error) from None
        finally:
            sys.path.remove(str(workdir))  # ranks inherit it, and an app.py would shadow this one


def _import_anew(name: str) -> None:
    """A launcher may have handed this process the resolvers that the module goes on to register."""
    cleared: set[str] = set()
    while True:
        try:
            importlib.import_module(name)
            return
        except ValueError as error:
            clash = re.fullmatch(r"resolver '(.*)' is already registered", str(error))
            if not clash or clash[1] in cleared:
                raise
            cleared.add(clash[1])
            OmegaConf.clear_resolver(clash[1])


class ImportFirst(Callback):
    """Hydra resolves the run's folder, and so its `name`, before it calls samerun."""

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        with suppress(Exception):  # Hydra would make a warning of it. The job meets it again
            import_modules(config.imports, Path.cwd())

    on_multirun_start = on_run_start
