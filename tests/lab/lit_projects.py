"""What real Lightning projects use beyond steps: callbacks, hooks around updates, odd loaders."""

import dataclasses

import lightning
import pandas
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.utilities import CombinedLoader
from lit import Plain, Points
from recipes import net, points
from torch import nn
from torch.nn import functional
from torch.utils import data


class Annealing(lightning.Callback):
    """Sets the module's temperature from the losses so far. It has no `state_dict`."""

    def __init__(self):
        self.losses, self.labels, self.hits = [], 0, []

    def setup(self, trainer, module, stage):
        assert trainer.state.fn == "fit" and self in trainer.callbacks
        assert trainer.strategy.local_rank == trainer.local_rank

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.labels += int(batch[1].sum())

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        assert outputs["logits"].shape == (len(batch[0]), 3)
        assert abs(trainer.callback_metrics["train_loss_step"] - outputs["loss"]) < 1e-5
        self.losses.append(outputs["loss"].item())
        module.temperature = sum(self.losses) / len(self.losses) + self.labels / 100

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.hits.append(outputs)

    def on_validation_epoch_end(self, trainer, module):
        self.log("val_count", float(len(torch.cat(self.hits))))
        self.hits.clear()


class Tempered(Plain):
    """Its epoch's end reads that epoch's validation, and it keeps an object in its checkpoint."""

    def __init__(self):
        super().__init__()
        self.temperature, self.memory = 1.0, Memory()

    def configure_callbacks(self):
        return [Annealing(), callbacks.TQDMProgressBar(), callbacks.ModelSummary()]

    @property
    def position(self):
        return self.trainer.fit_loop.epoch_loop.total_batch_idx * self.trainer.limit_train_batches

    def training_step(self, batch, batch_idx):
        logits = self(batch[0]) / self.temperature
        loss = functional.cross_entropy(logits, batch[1]) * (self.memory.scale + self.position / 9)
        self.log("train_loss", loss, on_epoch=True)
        return {"loss": loss, "logits": logits}

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        assert len(self.trainer.val_dataloaders) == len(self.trainer.num_val_batches) == 1
        return batch[1]

    def on_train_epoch_end(self):
        self.memory.scale = self.trainer.callback_metrics["val_loss"].item()
        self.log("gap", self.memory.scale - self.trainer.callback_metrics["train_loss"])

    def on_save_checkpoint(self, checkpoint):
        checkpoint.update(scale=self.memory.scale, criterion=nn.MSELoss())

    def on_load_checkpoint(self, checkpoint):
        assert isinstance(checkpoint["criterion"], nn.MSELoss) and checkpoint["state_dict"]
        self.memory.scale = checkpoint["scale"]

    def on_epoch_end(self):
        raise AssertionError("Lightning 2 never calls this")


class Memory:
    scale = 1.0


class Remembering(Points):
    def __init__(self):
        super().__init__()
        self.epochs = 0

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]


class CountsEpochs(Plain):
    def on_train_epoch_start(self):
        self.trainer.datamodule.epochs += 1

    def training_step(self, batch):
        return super().training_step(batch) * self.trainer.datamodule.epochs**2


class EditsGradients(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(3))

    def training_step(self, batch, batch_idx):
        if self.global_step == 5:
            return None
        return functional.cross_entropy(self(batch[0]) + self.average, batch[1])

    def on_before_zero_grad(self, optimizer):
        if self.global_step != 5:
            self.average.lerp_(self.net[-1].bias.detach(), 0.5)

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(set_to_none=True)

    def on_after_backward(self):
        gradient = self.net[0].weight.grad
        gradient.data -= gradient.mean(0)

    def on_before_optimizer_step(self, optimizer):
        if self.global_step != 5:
            self.log("bias_gradient", self.net[-1].bias.grad.norm())
            optimizer.param_groups[0]["params"][1].grad.mul_(3)

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.clip_gradients(optimizer, 0.3 / (1 + self.current_epoch), "norm")

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.param_groups[0]["momentum"] = min(0.9, self.global_step / 4)
        optimizer.step(closure=optimizer_closure)

    def lr_scheduler_step(self, scheduler, metric):
        scheduler.step(epoch=self.current_epoch)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.3, momentum=0.1)
        return [optimizer], [ByEpoch(optimizer)]


class ByEpoch:
    """A scheduler in the style of timm's."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self, epoch):
        self.optimizer.param_groups[0]["lr"] = 0.3 / (2 + epoch)

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class OwnModes(Plain):
    """It validates in train mode, and moves its batches itself."""

    def forward(self, inputs):
        return self.net(inputs) * (2 if self.training else 1)

    def on_validation_model_eval(self):
        pass

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch[0].to(device) + 1, batch[1].to(device)


class Adversarial(Plain):
    """Manual optimization with two optimizers, one of which adds up two steps' gradients."""

    def __init__(self):
        super().__init__()
        self.critic, self.automatic_optimization = nn.Linear(3, 1), False

    def training_step(self, batch, batch_idx):
        own, critics = self.optimizers()
        self.toggle_optimizer(critics)
        self.manual_backward((self.critic(self(batch[0])) - batch[1][:, None]).square().mean())
        if batch_idx % 2:
            critics.step()
            critics.zero_grad()
        self.untoggle_optimizer(critics)
        with own.toggle_model():
            own.zero_grad()
            logits = self(batch[0])
            loss = functional.cross_entropy(logits, batch[1]) + self.critic(logits).mean() / 9
            self.manual_backward(loss * (1 + self.global_step / 9))
            self.clip_gradients(own, gradient_clip_val=0.8, gradient_clip_algorithm="norm")
            own.step()
        self.lr_schedulers().step()
        self.log("train_loss", loss, on_epoch=True)

    def on_train_epoch_end(self):
        with torch.enable_grad():
            self.manual_backward(self.critic.weight.square().sum())
        self.optimizers()[1].step()

    def configure_optimizers(self):
        own = torch.optim.Adam(self.net.parameters(), 0.05, eps=0.01)
        critics = torch.optim.SGD(self.critic.parameters(), 0.02, momentum=0.5)
        return [own, critics], [torch.optim.lr_scheduler.ExponentialLR(own, 0.9)]


class StopsItself(Plain):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.trainer.should_stop = self.global_step == 6

    def on_train_epoch_end(self):
        self.net[-1].bias.data += 1


class WarmsUp(lightning.Callback):
    """Its flag is set at each start, and cleared later."""

    def __init__(self):
        self.is_warming = False

    def on_train_start(self, trainer, module):
        self.is_warming = True

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self.is_warming = False
            trainer.optimizers[0].param_groups[0]["betas"] = (0.5, 0.9)
        module.gain = 3.0 if self.is_warming else 1.0


class Averaged(Plain):
    def configure_callbacks(self):
        return [WarmsUp(), callbacks.WeightAveraging()]

    def training_step(self, batch):
        return super().training_step(batch) * self.gain

    def on_load_checkpoint(self, checkpoint):
        assert checkpoint["global_step"] > 0

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["optimizer_states"]


class NewOptimizer(Plain):
    def on_train_epoch_start(self):
        self.trainer.optimizers = [torch.optim.SGD(self.parameters())]


class Pairs(Plain):
    def training_step(self, batch):
        return super().training_step(batch["first"]) + super().training_step(batch["second"])


class Loaders(Points):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def train_dataloader(self):
        return self.loader(points(23), 7)

    def val_dataloader(self):
        return self.loader(points(13, seed=1), 4, self.kind.replace("combined", "ready"))

    def loader(self, dataset, size, kind=None):
        ordinary = data.DataLoader(dataset, size)
        return {
            "lists": data.DataLoader(dataset, batch_size=None, sampler=ordinary.batch_sampler),
            "ready": data.DataLoader(list(ordinary), batch_size=None),
            "iterable": Batches(list(ordinary)),
            "combined": {"first": ordinary, "second": data.DataLoader(points(9, seed=5), 5)},
        }[kind or self.kind]


class Combined(Points):
    """Its loaders are within Lightning's own container, and one has a sampler with `set_epoch`."""

    def train_dataloader(self):
        sampler = data.DistributedSampler(range(23), num_replicas=1, rank=0)
        first = data.DataLoader(points(23), 7, sampler=sampler)
        return CombinedLoader(
            {"first": first, "second": data.DataLoader(points(9), 5)}, "max_size_cycle"
        )

    def val_dataloader(self):
        loaders = [data.DataLoader(points(size, seed=size), 4) for size in (13, 5)]
        return CombinedLoader(loaders, "sequential")


@dataclasses.dataclass(slots=True)
class Graphs:
    """A batch that cannot be built again from its fields, as chemprop's."""

    samples: dataclasses.InitVar[list]
    inputs: torch.Tensor = dataclasses.field(init=False)
    labels: torch.Tensor = dataclasses.field(init=False)

    def __post_init__(self, samples):
        self.inputs, self.labels = data.default_collate(samples)


class Tables(Points):
    """Its batches also hold the names of columns, whose object fills a cache when it is used."""

    columns = pandas.Index(list("abcdef"))

    def train_dataloader(self):
        def collate(samples):
            return {"graphs": Graphs(samples), "columns": self.columns}

        return data.DataLoader(points(23), 7, collate_fn=collate)


class OfTables(Plain):
    def training_step(self, batch):
        assert batch["columns"].get_loc("b") == 1
        return super().training_step((batch["graphs"].inputs, batch["graphs"].labels))


class SkipsZeros(Plain):
    def training_step(self, batch):
        return None if batch[1][0] == 0 else super().training_step(batch)


class Batches:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


class Hopeless(Adversarial):
    def configure_callbacks(self):
        return callbacks.StochasticWeightAveraging(0.1)

    def validation_epoch_end(self, outputs):
        print(outputs)


class AsksForTooMuch(Plain):
    @property
    def signals(self):
        return self.trainer._signal_connector

    def training_step(self, batch):
        return self.signals


class Saved(lightning.LightningModule):
    def __init__(self, gain):
        super().__init__()
        self.save_hyperparameters()
        self.net = net()

    def forward(self, inputs):
        return self.net(inputs) * self.hparams.gain

    training_step, validation_step = Plain.training_step, Plain.validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)
