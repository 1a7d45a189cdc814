"""A user's code for GPUs, and callbacks that note what a run does with its device."""

import warnings

import psutil
import torch
from lab import Net, fit, note
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook


class Waits:
    """Notes each wait of the host, with the number of optimizer steps before it."""

    every_rank = True

    def on_start(self, run):
        self.steps = 0
        register_optimizer_step_post_hook(self.count_step)
        warnings.filterwarnings("always", "called a synchronizing CUDA operation")
        warnings.showwarning = self.note_wait
        torch.cuda.set_sync_debug_mode("warn")

    def count_step(self, *_):
        self.steps += 1

    def note_wait(self, message, category, filename, lineno, *_):
        if "called a synchronizing" in str(message):
            note("waits", after_step=self.steps, line=f"{filename}:{lineno}")


class Footprint:
    """Notes what the rank has taken of its machine."""

    every_rank = True

    def on_end(self, run):
        gpus = range(torch.cuda.device_count())
        note(
            "footprint",
            contexts=[gpu for gpu in gpus if torch._C._cuda_hasPrimaryContext(gpu)],
            pinned_peak=torch.cuda.host_memory_stats()["allocated_bytes.peak"],
            siblings=[" ".join(each.cmdline()) for each in psutil.Process().parent().children()],
        )


def hungry(model, batch, **options):
    """`fit`, which really takes 64 MiB of a GPU for each sample in training."""
    if model.training:
        torch.empty(len(batch["x"]), 2**26, dtype=torch.uint8, device=batch["x"].device)
    return fit(model, batch, **options)


def leave_room(size):
    """From now on this process may have that much more of its GPU than it holds."""
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + size
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])


class Crowding:
    def on_step(self, run):
        if run.step == 3:
            leave_room(2**29)


class NetOnACrowdedGpu(Net):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        leave_room(2**29)


class Centred(Net):
    """Its extra state has a tensor on its own device, and one that it keeps on the CPU."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.centre, self.count = None, torch.zeros(1)

    def predict(self, x):
        centre = torch.zeros_like(x[0]) if self.centre is None else self.centre
        if self.training:
            self.centre, self.count = centre.lerp(x.mean(0), 0.1), self.count + 1
        return super().predict(x - centre) * (1 + self.count.numpy().item() / 100)

    def get_extra_state(self):
        return {"centre": self.centre, "count": self.count}

    def set_extra_state(self, state):
        self.centre, self.count = state["centre"], state["count"]


class Remembering:
    """A task with an attribute that holds a tensor of the GPU beside one of the CPU."""

    def __init__(self):
        self.last = None

    def __call__(self, model, batch):
        outcome = fit(model, batch)
        if self.last:
            on_gpu, on_cpu = self.last
            outcome["loss"] = outcome["loss"] * (1 + on_gpu * on_cpu.numpy().item())
        return outcome

    def after_step(self, model, progress):
        self.last = (model.last.bias[:1].square(), model.last.bias[1:2].square().cpu())


class WithMetric(nn.Module):
    def __init__(self):
        super().__init__()
        from torchmetrics import MeanSquaredError

        self.error = MeanSquaredError(num_outputs=3, sync_on_compute=False)

    def forward(self, model, batch):
        self.error.update(model.predict(batch["x"]).detach(), batch["y"][0])
        return fit(model, batch)


class ManyOutputs:
    """Keeps 256 KiB for each sample of a split."""

    def __call__(self, model, batch):
        return fit(model, batch) | {"outputs": {"wide": batch["x"].repeat(1, 2**14)}}

    def score_split(self, outputs):
        return {"rows": len(outputs["wide"]), "sum": outputs["wide"][:, :4].sum()}


class Pooling(nn.Sequential):
    """Adds up many messages for each feature with a kernel that uses atomics."""

    def __init__(self):
        super().__init__(nn.Linear(4, 400), nn.Tanh())

    def forward(self, x):
        messages = super().forward(x)
        index = torch.arange(400, device=x.device) % 4
        return x + torch.zeros_like(messages[:, :4]).index_add(1, index, messages) / 100


class FaintBranch(nn.Sequential):
    """A residual block whose small branch is masked by a generator that samerun does not know."""

    generator = torch.Generator()

    def __init__(self):
        super().__init__(nn.Linear(4, 4))

    def forward(self, x):
        mask = torch.rand(x.shape, generator=self.generator).to(x.device) < 0.5
        return x + 0.02 * super().forward(x) * mask


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 4, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, x):
        return self.lstm(x.unsqueeze(2))[0][:, -1]


class Stack(nn.Sequential):
    def __init__(self, block):
        super().__init__(globals()[block](), globals()[block](), nn.Linear(4, 3))

    predict = nn.Sequential.forward
