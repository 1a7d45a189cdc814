"""Models of five libraries, unchanged. tests/real_projects/run installs them and runs this."""

import contextlib
from unittest import mock

import pytest
import torch

from app.adapters.overridden import package_of
from tests.real_projects import libraries

pytestmark = pytest.mark.filterwarnings("ignore")

LIBRARIES = ["chemprop", "darts", "neuralforecast", "pytorch_forecasting", "scvi"]
# scVI draws its latent variables, and always shuffles. No two loops draw those alike.
WITHOUT_DRAWS = """
import torch
torch.distributions.Normal.rsample = lambda self, shape=(): self.loc + self.scale / 2
torch.utils.data.RandomSampler.__iter__ = lambda self: iter(range(len(self)))
"""


def command(library):
    parts = (
        f"{part}=null +{part}._target_={libraries.__name__}.{part} +{part}.library={library}"
        for part in ("model", "data")
    )
    return f"task=lightning {' '.join(parts)} train.epochs=3"


@pytest.mark.parametrize("library", LIBRARIES)
def test_it_agrees_with_the_trainer(project, library):
    project.write("without_draws.py", WITHOUT_DRAWS)
    with (
        contextlib.chdir(project.path),
        mock.patch.object(torch.distributions.Normal, "rsample"),
        mock.patch.object(torch.utils.data.RandomSampler, "__iter__"),
    ):
        exec(WITHOUT_DRAWS, {})
        module, data = libraries.model(library), libraries.data(library)
        if isinstance(data, libraries.Loaders):
            loaders = data.train_dataloader(), data.val_dataloader()
        else:
            loaders = (data,)
        quiet = {"enable_progress_bar": False, "enable_checkpointing": False}
        trainer = package_of(module).Trainer(max_epochs=3, num_sanity_val_steps=0, **quiet)
        trainer.fit(module, *loaders)
    project.run(f"{command(library)} imports=[without_draws] dataloader.shuffle=none name=a")
    found = torch.load(project.folder("a") / "weights.pt")
    # An attention key's bias has no gradient, so Adam moves it by rounding errors alone.
    torch.testing.assert_close(found, dict(module.state_dict()), atol=1e-3, rtol=1e-3)
    expected = {name: float(value) for name, value in trainer.callback_metrics.items()}
    metrics = project.result("a")["metrics"]
    assert {name: metrics.get(name) for name in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("library", LIBRARIES)
def test_it_has_one_hash_through_a_stop_and_on_two_ranks(project, library):
    run = f"{command(library)} exact=true"
    project.run(f"{run} name=whole")
    project.run(f"{run} name=moved train.stop_at=5")
    print(project.run(f"{run} name=moved strategy=ddp"))
    assert project.sha("moved") == project.sha("whole")
