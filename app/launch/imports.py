"""Imports the user's modules, before the generators are seeded to build the model and data."""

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

from app.config.building import build_error, import_target
from app.config.definitions import names_in_main
from app.config.job import Job
from app.config.schema import Config, config_to_dict, flatten, targets_in
from app.core.optional_methods import is_lightning_class
from app.errors import Failure, Refusal
from app.runs.provenance.stored_code import import_from

_COMPONENTS = ("task", "data", "model", "optimizer", "optimizers", "parameter_groups", "scheduler")


def import_targets(config: Config, workdir: Path) -> None:
    """Import the modules of `imports`, and the module of every `_target_` that the job uses.

    A module may draw random numbers or set a seed when it is imported. If it were imported while
    the job is built, that would affect a sweep's first job and none of the others.
    """
    from app.core.seeding import seed_host

    import_modules(config.imports, workdir)
    # `python -m` does this by itself, but a console script does not.
    if str(workdir) not in sys.path:
        sys.path.insert(0, str(workdir))
    seed_host(0)
    used = (*_COMPONENTS, "callbacks") if config.mode == "train" else _COMPONENTS
    components = {name: getattr(config, name) for name in used}
    require_definitions(components)
    for key, target in flatten(components).items():
        if key.endswith("._target_"):
            import_target(key.removesuffix("._target_"), target)
    for target in targets_in(components):  # this also finds those within lists
        with suppress(Refusal, Failure):  # whatever builds such a list reports its errors
            import_target(target, target)


def lightning_callbacks(config: Config) -> dict[str, Any]:
    """Return the entries of `callbacks` that task=lightning calls, since they are Lightning's.

    They may act on training, so every mode needs them. Call `import_targets` first.
    """
    found = {}
    for name, node in config.callbacks.items() if config.is_lightning() else []:
        with suppress(Refusal, Failure):  # only mode=train needs to import the other callbacks
            target = node and import_target(name, node["_target_"])
            if is_lightning_class(target, "Callback"):
                found[name] = node
    return found


def pickled_definitions(config: Config) -> bytes:
    """Pickle the targets that the caller's script or notebook defines, for other processes."""
    main = sys.modules["__main__"]
    names = [name for name in names_in_main(config_to_dict(config)) if hasattr(main, name)]
    try:
        return bytes(cloudpickle.dumps({name: getattr(main, name) for name in names}))
    except Exception as error:
        raise _out_of_reach(", ".join(names), f"another process ({error})") from None


def import_user_code(job: Job, definitions: bytes) -> None:
    """Load the user's code into a newly started process, such as a rank.

    That is the modules which the key `imports` lists, and the pickled `definitions` from the user's
    script or notebook. Call it before the runtime is built: importing a module may change torch's
    settings, and the runtime must have the last word on those, as it does in a single process.
    """
    import_from(job.stored_code)
    import_modules(job.config.imports, job.workdir)
    vars(sys.modules["__main__"]).update(cloudpickle.loads(definitions))


def require_definitions(components: dict[str, Any]) -> None:
    """Refuse a config that names something in `__main__` which this process does not have."""
    for name in names_in_main(components):
        if not hasattr(sys.modules["__main__"], name):
            raise _out_of_reach(name, "this process")


def refuse_definitions(config: Config, who: str) -> None:
    """Refuse a config that names anything in `__main__`, since `who` could not import it."""
    if names := names_in_main(config_to_dict(config)):
        raise _out_of_reach(names[0], who)


def _out_of_reach(name: str, who: str) -> Refusal:
    return Refusal(
        f"{name} is defined in a script or notebook, and {who} cannot load it. Move it into a "
        "file, and import it from there."
    )


def import_modules(names: Iterable[str], workdir: Path) -> None:
    """Import the modules of the key `imports`, which may register resolvers for the config."""
    for name in names:
        if name in sys.modules:
            continue
        # This imports torch, which a config without `imports` must not wait for to be refused.
        from app.core.seeding import seed_host

        seed_host(0)
        sys.path.insert(0, str(workdir))
        try:
            _import_replacing_resolvers(name)
        except Exception as error:
            raise build_error("imports", error) from None
        finally:
            # Ranks inherit sys.path, and there the user's files could hide a library.
            sys.path.remove(str(workdir))


def _import_replacing_resolvers(name: str) -> None:
    """Import a module, and let it register OmegaConf resolvers that already exist.

    A launcher may have handed this process the resolvers that the module goes on to register.
    """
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
    """A Hydra callback that imports the modules of `imports` before the run's folder is named.

    Hydra resolves the folder before it calls samerun, and `name` may use a resolver of theirs.
    """

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        # Hydra would turn an error into a warning. The job meets the error again, and reports it.
        with suppress(Exception):
            import_modules(config.imports, Path.cwd())

    on_multirun_start = on_run_start
