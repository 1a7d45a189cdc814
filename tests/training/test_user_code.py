"""Callbacks, EMA, init, whole-split metrics and seeded samples, on every strategy and resumed."""

import numpy as np
import pytest
import torch

from app.core.distributed.ranks import Ranks
from app.core.loading.batches import split_batch, with_sample_seeds
from app.core.loading.readers.reader import Reader
from tests.harness import board_of, commands_in, metrics_of
from tests.lab import lab
from tests.reference import assert_matches_reference

EVERYWHERE = "strategy=auto,ddp,fsdp"


def test_the_average_is_what_is_validated_and_stored_from_given_weights(here):
    torch.manual_seed(5)
    torch.save(lab.Net().state_dict(), init := here.path / "start.pt")
    here.run(f"-m experiment=plain name=s train.ema=0.7 init={init} {EVERYWHERE}")
    for name, result in here.jobs("s").items():
        assert_matches_reference(here.folder("s") / name, result, False, ema=0.7, init=init)

    run = here.folder("s/strategy-fsdp")
    here.run(f"mode=eval name=a resume={run}/checkpoints/step-00000009 strategy=none")
    here.run(f"mode=eval name=b experiment=plain init={run}")
    assert here.sha("a") == here.sha("b") == here.sha("s/strategy-fsdp")
    here.refused(f"experiment=plain init={run} model.width=8", "another model")
    here.refused(f"resume={run} init={run}", "Give one of them")
    here.refused(f"mode=eval resume={run} init={run}", "Give one of them")
    torch.save(torch.load(run / "weights.pt"), init, _use_new_zipfile_serialization=False)
    if torch.__version__ < "2.16":
        here.run(f"mode=eval name=c experiment=plain init={init}")
        assert here.sha("c") == here.sha("b")
    else:
        here.refused(f"mode=eval experiment=plain init={init}", "since 1.6", "weights_only=False")
    for content in (b"", b"hello", b"not weights", (run / "weights.pt").read_bytes()[:500]):
        init.write_bytes(content)
        here.refused(f"experiment=plain init={init}", "start.pt")
    torch.save(torch.ones(1), init)
    here.refused(f"experiment=plain init={init}", "state_dict")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["none", "ddp", "fsdp"])
def test_all_of_them_through_a_stop_and_resume(project, strategy):
    torch.save(lab.Net(norm=True).state_dict(), init := project.path / "start.pt")
    run = (
        f"experiment=noisy strategy={strategy} train.ema=0.8 init={init} "
        "data.train._target_=lab.Seeded train.epochs=3"
    )
    project.run(f"{run} name=without dataloader.num_workers=1")
    project.run(f"{run} name=a callbacks=mine", status=143, env={"LAB_TROUBLE": "SIGTERM:6:0"})
    init.unlink()  # it is needed at step 0 alone
    project.run(f"{run} name=a callbacks=mine")
    assert project.sha("a") == project.sha("without")

    calls = [(n["rank"], n["method"], n["step"], n["known"]) for n in project.notes("calls")]
    stages = [("start", 0), ("interrupted", 6), ("start", 6), ("finished", 12)]
    assert calls == [(0, method, step, step) for method, step in stages]
    rows = metrics_of(project.folder("a"))
    losses = [row["train/loss"] for row in rows if "train/loss" in row]
    means = [row["mean_loss"] for row in rows if "mean_loss" in row]
    assert means == pytest.approx([sum(losses[:step]) / step for step in range(1, 13)])
    tracked = {name for note in project.notes("tracked") for name in note["names"]}
    assert {"train/loss", "val/loss", "memory/host_bytes", "mean_loss", "drawing"} <= tracked

    model = lab.Net(norm=True).eval()
    model.load_state_dict(torch.load(project.folder("a") / "weights.pt"))
    probes = [row["probe"] for row in rows if "probe" in row]
    assert probes[2:] == pytest.approx([model.predict(torch.ones(1, 4)).sum().item()], rel=1e-5)
    board = board_of(project.folder("a"))
    assert [image.step for image in board.Images("drawing")] == [4, 8, 12]
    assert board.Tensors("remark/text_summary")[0].tensor_proto.string_val[0].startswith(b"    **")


def test_a_seeded_dataset_gets_a_new_seed_for_each_sample_whatever_the_layout(project):
    project.run(
        "-m experiment=plain name=s strategy=ddp data.train._target_=lab.Points,lab.Seeded "
        "devices=1,3 exact=true"
    )
    hashes = [job["weights_sha256"] for job in project.jobs("s").values()]
    assert hashes[0] == hashes[1] != hashes[2] == hashes[3]


def test_a_helper_that_is_called_get_sample_is_left_alone():
    class Helped(list):
        def get_sample(self, index, augment=False):
            return -1

    (micro_batch,) = split_batch(with_sample_seeds(np.arange(3), 0), 3, Ranks(), 0).micro_batches
    assert Reader(Helped([5, 6, 7]), list)[micro_batch] == [5, 6, 7]


def test_get_batch_is_told_from_a_helper_by_its_parameters():
    class Helped(list):
        def get_batch(self, split, seed=None):
            return -1

    class Only(torch.utils.data.Dataset):
        def get_batch(self, rows, keys):
            return rows + 5

    (micro_batch,) = split_batch(with_sample_seeds(np.arange(3), 0), 3, Ranks(), 0).micro_batches
    for dataset in (Helped([5, 6, 7]), Only()):
        assert Reader(dataset, None)[micro_batch].tolist() == [5, 6, 7]


@pytest.mark.slow
def test_metrics_over_a_whole_split(project):
    project.run(
        "-m experiment=plain task=ranked name=s strategy=ddp,fsdp devices=1,3 "
        "dataloader.eval_batch_size=2 objective=val/auroc goal=max"
    )
    val, model = lab.Points(13, offset=1), lab.Net()
    for name, result in project.jobs("s").items():
        model.load_state_dict(torch.load(project.folder("s") / name / "weights.pt"))
        scores, is_positive = model.predict(val.inputs)[:, 0], val.targets[:, 0] > 0
        auroc = (scores[is_positive, None] > scores[None, ~is_positive]).float().mean()
        found = [result["metrics"][f"val/{metric}"] for metric in ("auroc", "median", "whole")]
        assert found == pytest.approx([auroc.item(), scores.median().item(), 1], abs=1e-5)
        assert result["best"]["value"] >= found[0]


@pytest.mark.parametrize(
    ("callback", "words"),
    [
        ("{_target_:lab.Misspelt}", "Did you mean 'on_validation'?"),
        ("{_target_:lab.Tempered}", "none of the methods"),
        ("{_target_:lab.Prober,every_rank:false}", "every_rank = True"),
    ],
)
def test_a_callback_that_cannot_work_is_refused(here, callback, words):
    here.refused(f"experiment=plain '+callbacks.mine={callback}'", words)


def test_the_callback_on_its_page(project):
    for command in commands_in("reference/callbacks.md", project):
        project.run(command)
    rows = metrics_of(project.folder("counted"))
    assert [row["val/streak"] for row in rows if "val/streak" in row] == [1, 2]
