"""The modules that a script has set up, under the run's strategy."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from app.config.schema import Config
from app.core.checkpoint.stored import Stateful
from app.core.checkpoint.weights import ModuleState
from app.core.distributed.base import Runtime
from app.core.gradients.buffers import BufferSync
from app.errors import Refusal
from app.scripts.rank_checks import first_that_differs, meet_at
from app.training.model.compiling import Compiler
from app.training.model.layers import refuse_max_norm_embeddings, refuse_narrow_strided_convs
from app.training.model.modes import in_eval_mode
from app.training.model.recompute import recompute_blocks


class Modules:
    """Sets up a script's modules, and knows their parameters and buffers."""

    def __init__(self, config: Config, runtime: Runtime) -> None:
        self._config, self._runtime = config, runtime
        self.by_name = nn.ModuleDict()
        self.parameters: dict[str, nn.Parameter] = {}  # of all modules, as in "model.0.weight"
        self.buffers = BufferSync(self.by_name, runtime.ranks)
        self._compiler = Compiler() if config.compile else None
        self._unused_names: set[str] = set()  # of the modules that no loop or scoring has run yet
        # The parameters that have ever been trainable. The set never shrinks, since the order in
        # which DDP adds up a gradient depends on it.
        self._trained: dict[str, nn.Parameter] = {}
        self._frozen: list[nn.Parameter] = []  # all the others
        self._is_expected = False  # whether the runtime knows of `_trained`
        self._is_in_forward = False

    @property
    def root(self) -> nn.Module:
        """The module whose `state_dict` is in weights.pt."""
        modules = list(self.by_name.values())
        return modules[0] if len(modules) == 1 else self.by_name

    def add(self, name: str, module: nn.Module) -> None:
        """Put a module under the strategy, in place. It is a collective."""
        config, runtime = self._config, self._runtime
        self._check_new(name, module)
        self.by_name[name] = module
        self._unused_names.add(name)
        named = nn.ModuleDict({name: module})
        self._take_weights_of_rank_0(named)
        runtime.precision.widen_float16_weights(named, trains=True)
        if not runtime.keeps_forward_writes:
            refuse_max_norm_embeddings(named, runtime.notices)
        if config.channels_last and runtime.device.type == "cpu":
            refuse_narrow_strided_convs(named)
        runtime.share_batch_norm(named)
        if config.strategy.recompute:
            recompute_blocks(named, config, runtime)
        if self._compiler:
            self._compiler.compile_calls_of(module)
        runtime.add_module(name, module)
        runtime.precision.work_around_autocast(module)
        if runtime.shards_weights:
            self._gather_for_lone_calls(name, module)
        self._list_parameters()

    def refresh(self) -> None:
        """Take in what the script has done to its modules since the last loop or scoring."""
        self._unused_names.clear()
        before = set(self.parameters.values())
        self._list_parameters()
        new = [name for name, each in self.parameters.items() if each not in before]
        if new and self._runtime.shards_weights:
            raise Refusal(
                f"{new[0]} was made after session.setup, so FSDP has not sharded it. Make the new "
                "part a module of its own and set that up, or use strategy=ddp."
            )
        self._runtime.share_batch_norm(self.by_name)
        self.buffers = BufferSync(self.by_name, self._runtime.ranks)
        self.buffers.broadcast()  # a call in train mode on one rank may have changed them

    def trained(self) -> dict[str, nn.Parameter]:
        """Return the parameters that a pass may give gradients. It is a collective."""
        if self.has_unfrozen():
            self._choose_trained({n for n, p in self.parameters.items() if p.requires_grad})
        if not self._trained:
            raise Refusal(
                "there is nothing to train, since no module with a trainable parameter has been "
                "set up. Write model = session.setup(model) before the loop."
            )
        if not self._is_expected:
            self._runtime.expect_gradients(dict(self.by_name), list(self._trained.values()))
            self._is_expected = True
        return self._trained

    def has_unfrozen(self) -> bool:
        """Tell whether a parameter has become trainable since the last call of `trained`."""
        return any(parameter.requires_grad for parameter in self._frozen)

    def begin_forward(self, trains: bool) -> None:
        if self._compiler:
            self._compiler.note_frozen(self.parameters.values())
        self._is_in_forward = True
        self._runtime.begin_forward(trains)

    def end_forward(self) -> None:
        """Note that a pass is over, with its backward pass if it has one."""
        self._is_in_forward = False

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """Put all modules in eval mode and turn off gradients, within the block."""
        with ExitStack() as undo:
            undo.enter_context(in_eval_mode(self.by_name))
            undo.enter_context(torch.no_grad())
            undo.callback(self._runtime.reshard)
            undo.callback(self.end_forward)
            yield

    def stateful_parts(self) -> dict[str, Stateful]:
        return {"model": ModuleState(self.root, self._runtime), "flags": self}

    def state_dict(self) -> dict[str, Any]:
        """Return the flags, which an epoch that a continued run skips may have set."""
        return {
            "training": {name: each.training for name, each in self.by_name.named_modules()},
            "requires_grad": {name: each.requires_grad for name, each in self.parameters.items()},
            "trained": list(self._trained),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, module in self.by_name.named_modules():
            module.training = state["training"].get(name, module.training)
        for name, parameter in self.parameters.items():
            parameter.requires_grad = state["requires_grad"].get(name, parameter.requires_grad)
        self._choose_trained(set(state["trained"]))

    def _check_new(self, name: str, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise Refusal(
                f"session.setup takes an nn.Module, and got {type(module).__name__}. Give anything "
                "else that has state to session.track."
            )
        if name not in self.by_name and (not name.isidentifier() or hasattr(self.by_name, name)):
            raise Refusal(f"'{name}' cannot be the name of a module. Choose another plain word.")
        if name in self._unused_names:
            raise Refusal(
                f"a module called '{name}' is set up already. Give each its own name, as in "
                'session.setup(teacher, name="teacher").'
            )
        own = set(module.parameters())
        if shared := [path for path, each in self.parameters.items() if each in own]:
            raise Refusal(
                f"{shared[0]} has been set up already. Set up each module once. Put modules that "
                "share parameters into one nn.ModuleDict, and set that up."
            )

    def _take_weights_of_rank_0(self, module: nn.Module) -> None:
        """Start all ranks alike, as DDP does, even if the script seeds them differently."""
        ranks = self._runtime.ranks
        tensors = dict(itertools.chain(module.named_parameters(), module.named_buffers()))
        if first_that_differs(tensors, ranks):
            for tensor in tensors.values():
                ranks.broadcast_into([tensor.detach()])

    def _gather_for_lone_calls(self, name: str, module: nn.Module) -> None:
        """Let the script call a sharded module outside the session's passes, as for a sample."""
        runtime, are_lone = self._runtime, list[bool]()  # one for each call that is under way

        def before(*_: Any) -> None:
            are_lone.append(not self._is_in_forward)
            if are_lone[-1]:
                meet_at(f"a call of {name}, for which FSDP needs all ranks", runtime.ranks)
                self.begin_forward(trains=False)

        def after(*_: Any) -> None:
            if are_lone.pop():
                runtime.end_scoring()
                runtime.reshard()
                self.end_forward()

        uncompiled: Any = torch.compiler.disable
        module.register_forward_pre_hook(uncompiled(before), prepend=True)
        module.register_forward_hook(uncompiled(after))

    def _list_parameters(self) -> None:
        self.parameters = dict(self.by_name.named_parameters())
        self._choose_trained(set())

    def _choose_trained(self, more_names: set[str]) -> None:
        before, names = self._trained, self._trained.keys() | more_names
        self._trained = {name: each for name, each in self.parameters.items() if name in names}
        self._frozen = [each for name, each in self.parameters.items() if name not in names]
        self._is_expected &= list(map(id, before.values())) == list(map(id, self._trained.values()))
