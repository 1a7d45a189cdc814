"""Continuing, extending and branching runs, against a run that was never disturbed."""

import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from tests.harness import ROOT, WITHOUT_TORCH, app_after, files_of, finish, metrics_of, wait_until

# 16 steps in epochs of 4.
RUN = "experiment=noisy"


@pytest.fixture(scope="module")
def undisturbed(shared):
    shared.run(f"{RUN} name=whole")
    return shared.folder("whole")


@pytest.fixture(scope="module")
def stopped(shared):
    """A run with checkpoints of steps 6, 8 and 9."""
    run = f"{RUN} name=stopped train.checkpoint_every=2"
    shared.run(run, status=143, env={"LAB_TROUBLE": "SIGTERM:9:0"})
    return shared.folder("stopped")


def copied(run, project):
    return shutil.copytree(run, project.folder("a"))


def board_steps(folder, tag):
    files = sorted(folder.glob("tensorboard/events*"))
    events = [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]
    return sorted(e.step for e in events for value in e.summary.value if value.tag == tag)


def assert_same_run(folder, expected):
    for name in ("weights.pt", "best.pt"):
        torch.testing.assert_close(
            torch.load(folder / name), torch.load(expected / name), atol=0, rtol=0
        )
    assert metrics_of(folder) == metrics_of(expected)
    for tag in ("train/loss", "val/loss"):
        assert board_steps(folder, tag) == [r["step"] for r in metrics_of(expected) if tag in r]


def test_stops_in_mid_epoch_at_an_epochs_end_and_twice_in_a_row(project, undisturbed):
    steps = []
    for trouble, status, settings in [
        ("SIGTERM:3:0", 143, ""),
        ("SIGINT:1:0", 130, "dataloader.num_workers=2"),
        ("SIGUSR2:1:0", 140, "train.checkpoint_every=2"),
        ("SIGKILL:5:0", -9, "train.checkpoint_every=7 dataloader.num_workers=1"),
    ]:
        project.run(f"{RUN} name=a {settings}", status, env={"LAB_TROUBLE": trouble})
        steps.append(project.result("a")["step"])
    assert steps == [3, 4, 5, 7]
    assert "continuing from checkpoint step-00000007" in project.run(f"{RUN} name=a")
    assert_same_run(project.folder("a"), undisturbed)
    assert len(list(project.folder("a").glob("checkpoints/*"))) == 3


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["auto", "fsdp"])
def test_fp16_continues_after_its_scale_has_moved(project, strategy):
    run = (
        f"-m {RUN} strategy={strategy} precision=16-mixed task.weighted=true optimizer=adamw,sgd "
        "model.width=64"
    )
    project.run(f"{run} name=whole")
    for _ in range(2):  # each stops one job
        project.run(f"{run} name=a", status=143, env={"LAB_TROUBLE": "SIGTERM:9:0"})
    project.run(f"{run} name=a")
    for job in ("optimizer-adamw", "optimizer-sgd"):
        state = torch.load(project.folder("a") / job / "checkpoints/step-00000009/state.pt")
        assert state["scaler"]["scale"] < 65536
        assert_same_run(project.folder("a") / job, project.folder("whole") / job)


def test_a_checkpoint_of_any_layout_continues_under_any_other(project):
    run = f"{RUN} optimizer.lr=0.003 +optimizer.eps=1e-3 dataloader.micro_batch_size=6"
    project.run(f"{run} name=whole")
    for layout in ("strategy=fsdp devices=3", "strategy=fsdp", "strategy=ddp", "strategy=none"):
        project.run(f"{run} name=a {layout}", status=143, env={"LAB_TROUBLE": "SIGTERM:3:0"})
    project.run(f"{run} name=a strategy=fsdp")
    found, expected = (torch.load(project.folder(name) / "weights.pt") for name in ("a", "whole"))
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)

    last = project.folder("a") / "checkpoints/step-00000016"
    key = "optimizer/model.blocks.0.0.weight/exp_avg"
    assert [len(torch.load(last / f"shard-{rank}.pt")[key]) for rank in (0, 1)] == [4, 3]
    assert key not in torch.load(last / "state.pt")["whole"]


def test_channels_last_may_change_when_a_run_is_continued(here):
    run = "model=cnn scheduler=constant +optimizer.eps=1e-3"
    here.run(f"{run} name=whole train.max_steps=6")
    here.run(f"{run} name=a train.max_steps=3 channels_last=false")
    output = here.run(f"{run} name=a train.max_steps=6")
    assert "rounding may differ from here on: channels_last" in output
    found, expected = (torch.load(here.folder(name) / "weights.pt") for name in ("a", "whole"))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


def test_a_finished_run_is_left_alone_and_other_experiments_are_refused(here, undisturbed):
    before = files_of(copied(undisturbed, here))
    output = here.run(f"{RUN} name=a strategy=ddp", program=WITHOUT_TORCH)
    assert "already finished" in output
    here.refused(f"{RUN} name=a seed=1 optimizer.lr=1.0", "seed: 0 -> 1", "optimizer.lr: 0.01")
    here.refused(f"{RUN} name=a train.epochs=3", "train.epochs: 4 -> 3")
    here.refused(f"{RUN} name=a mode=verify", "mode=train")
    here.refused(f"{RUN} name=a train.epochs=5", "size", "60", "61", env={"LAB_SIZE": "61"})
    assert files_of(here.folder("a")) == before


@pytest.mark.slow
def test_an_extended_run_equals_the_longer_one_in_a_sweep_too(project):
    run = f"-m {RUN} scheduler=constant task=tempered seed=0,1"
    project.run(f"{run} name=whole")
    project.run(f"{run} name=a train.epochs=1")
    project.run(f"{run} name=a train.max_steps=16")
    for job in ("seed-0", "seed-1"):
        assert_same_run(project.folder("a") / job, project.folder("whole") / job)


def test_a_run_continues_after_its_folder_and_its_places_have_moved(project):
    run = f"{RUN} '+data.note=${{paths.data}}/notes' +data.root=here '+data.more=${{data.root}}/x'"
    project.run(f"{run} hydra.run.dir=old", status=143, env={"LAB_TROUBLE": "SIGTERM:2:0"})
    (project.path / "old").rename(project.path / "new")
    output = project.run(f"{run} hydra.run.dir=new paths.data=/moved data.root=there")
    assert "continuing from" in output
    assert "note: /moved/notes" in (project.path / "new/config.yaml").read_text()


def test_a_second_process_on_a_live_folder_is_refused(project, undisturbed):
    (project.path / "hold").touch()
    first = project.start(f"{RUN} name=a")
    project.wait_for_step("a", 2, first)
    project.refused(f"{RUN} name=a", "another process")
    assert "running" in project.run("report outputs/a")
    (project.path / "hold").unlink()
    finish(first)
    assert_same_run(project.folder("a"), undisturbed)


def test_resume_takes_the_stored_config_and_the_overrides_win(here, stopped, undisturbed):
    before = files_of(stopped)
    output = here.run(f"-m name=s resume={stopped} optimizer.lr=0.01,0.0")
    assert "changed optimizer.lr: 0.01 -> 0.0" in output
    same, frozen = (
        torch.load(here.folder(f"s/optimizer.lr-{lr}") / "weights.pt") for lr in (0.01, 0.0)
    )
    torch.testing.assert_close(same, torch.load(undisturbed / "weights.pt"), atol=0, rtol=0)
    assert torch.equal(frozen["last.weight"], torch.load(stopped / "weights.pt")["last.weight"])
    assert f"resume={stopped}" in here.result("s/optimizer.lr-0.0")["overrides"]

    output = here.run(f"name=b resume={stopped}/checkpoints/step-00000006 optimizer=sgd")
    assert "optimizer has been replaced" in output and metrics_of(here.folder("b"))[0]["step"] == 7
    here.refused(f"name=b resume={stopped} optimizer=sgd", "did not start from")
    here.refused(f"resume={stopped} model.width=9", "another model")
    here.refused(f"resume={stopped} optimizer=zzz", "Choose from: adam")
    assert files_of(stopped) == before


@pytest.mark.slow
def test_eval_scores_stored_weights_under_any_strategy(shared, project, undisturbed):
    test = "+data.test._target_=lab.Points +data.test.size=13 +data.test.offset=1"
    paths = f"{undisturbed},{undisturbed}/best.pt"
    project.run(f"-m name=s mode=eval resume={paths} strategy=auto,ddp,fsdp {test}")
    trained, jobs = shared.result("whole"), project.jobs("s")
    assert len(jobs) == 6
    for result in jobs.values():
        is_best = any("best.pt" in override for override in result["overrides"])
        expected = trained["best"]["value"] if is_best else trained["metrics"]["val/loss"]
        assert result["metrics"]["val/loss"] == pytest.approx(expected, rel=1e-6)
        assert result["metrics"]["test/loss"] == pytest.approx(expected, rel=1e-6)


def test_a_truncated_checkpoint_is_passed_over_and_kept(here, stopped, undisturbed):
    state = copied(stopped, here) / "checkpoints/step-00000009/state.pt"
    state.write_bytes(state.read_bytes()[:1000])
    output = here.run(f"{RUN} name=a")
    assert "step-00000009 is damaged" in output and "falling back to step-00000008" in output
    assert_same_run(here.folder("a"), undisturbed)
    assert list(here.folder("a").glob("checkpoints/step-00000009.damaged*/state.pt"))


def test_with_no_good_checkpoint_nothing_is_deleted(here, stopped):
    for state in copied(stopped, here).glob("checkpoints/*/state.pt"):
        state.write_bytes(b"")
    before = files_of(here.folder("a"))
    here.refused(f"{RUN} name=a", "no good checkpoint")
    assert files_of(here.folder("a")) == before


@pytest.mark.slow
def test_a_full_disk_loses_only_the_steps_since_the_last_checkpoint(project, stopped, undisturbed):
    copied(stopped, project)
    # Enough for the logs and the weights, but not for a checkpoint.
    limited = app_after("import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (15000, 15000))")
    output = project.run(f"{RUN} name=a", status=1, program=limited)
    assert "could not write" in output and "Traceback" not in output
    assert "continuing from checkpoint step-00000009" in project.run(f"{RUN} name=a")
    assert_same_run(project.folder("a"), undisturbed)


def test_loading_weights_never_runs_code(here, undisturbed):
    class Touches:
        def __reduce__(self):
            return open, (str(here.path / "touched"), "w")

    torch.save({"weight": Touches()}, copied(undisturbed, here) / "weights.pt")
    here.refused("mode=eval resume=outputs/a", "could run code")
    assert not (here.path / "touched").exists()


def test_a_stored_run_of_the_second_release_continues(here):
    """239e0d9 wrote it, under exact FSDP. It is data: never regenerate or edit it.

    It has two optimizers, one of torch's schedulers, and a task that counts its steps.
    """
    run = shutil.copytree(ROOT / "tests/format_1/paused", here.folder("a"), symlinks=True)
    output = here.run("resume=outputs/a name=b strategy=none code=stored")
    assert "starting from checkpoint" in output
    shutil.copytree(run / "code", here.path, dirs_exist_ok=True)
    output = here.run("--config-dir conf experiment=taught exact=true name=a")
    assert "continuing from checkpoint step-00000004" in output
    expected = torch.load(ROOT / "tests/format_1/paused_finished_weights.pt")
    for name in ("a", "b"):
        found = torch.load(here.folder(name) / "weights.pt")
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    assert [r["step"] for r in metrics_of(here.folder("a")) if "val/loss" in r] == [2, 4, 6]


def test_a_stored_run_of_the_first_release_continues(here):
    """279bc5d wrote it, under FSDP on two ranks. It is data: never regenerate or edit it."""
    copied(ROOT / "tests/format_1/stopped", here)
    output = here.run("resume=outputs/a name=b strategy=none")
    assert "starting from checkpoint" in output
    run = "model.hidden=[4] train.max_steps=8 train.validate_every=2 train.log_every=1"
    assert "continuing from checkpoint step-00000004" in here.run(f"{run} name=a")
    expected = torch.load(ROOT / "tests/format_1/finished_weights.pt")
    for name in ("a", "b"):
        found = torch.load(here.folder(name) / "weights.pt")
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    assert [r["step"] for r in metrics_of(here.folder("a")) if "val/loss" in r] == [2, 4, 6, 8]


def test_a_preset_for_loading_keeps_the_resumed_runs_batch(here):
    here.run(f"{RUN} name=a dataloader.micro_batch_size=4 dataloader.drop_last=true train.epochs=1")
    output = here.run("resume=outputs/a dataloader=files train.epochs=2 name=b")
    assert "batch 16 = 1 rank × 4 micro-batch" in output and here.result("b")["step"] == 6
    assert here.result("b")["execution"]["num_workers"] == 4
    here.write("conf/dataloader/small.yaml", "batch_size: 8")
    assert "batch 8 =" in here.run("--config-dir conf resume=outputs/a dataloader=small")


def test_a_new_run_may_go_on_with_more_data(here):
    here.write("small.txt", "some words to learn, " * 20)
    here.write("bigger.txt", "some words to learn, " * 40)
    here.run(
        "experiment=shakespeare data.root=small.txt data.context=4 model.width=4 callbacks=none "
        "train.max_steps=2 name=a"
    )
    output = here.run("resume=outputs/a data.root=bigger.txt train.max_steps=3 name=b")
    assert "the data has changed in size" in output and "best weights starts over" in output
    assert here.result("b")["step"] == 3


def test_a_branchs_command_continues_it_after_its_source_is_gone(here, stopped):
    source = copied(stopped, here) / "checkpoints/step-00000006"
    branch = f"resume={source} +optimizer.eps=1e-3 ~optimizer.betas"
    here.run(f"{branch} name=whole")
    output = here.run(branch, status=143, env={"LAB_TROUBLE": "SIGTERM:2:0"})
    shutil.rmtree(source)
    output = here.run(output.partition("To continue: python -m app ")[2])
    assert "continuing from checkpoint step-00000008" in output
    (dated,) = here.folder("").glob("2*")
    assert here.sha(dated.name) == here.sha("whole")
    here.refused(f"{branch} name=new", "does not exist")


def test_a_run_whose_folder_was_deleted_writes_nothing_into_its_successor(project, undisturbed):
    (project.path / "hold").touch()
    first = project.start(f"{RUN} name=a seed=5 train.checkpoint_every=1")
    project.wait_for_step("a", 3, first)
    wait_until(lambda: project.result("a")["step"] == 3)
    shutil.rmtree(project.folder("a"))
    project.run(f"{RUN} name=a", status=143, env={"LAB_TROUBLE": "SIGTERM:2:0"})
    before = files_of(project.folder("a"))
    (project.path / "hold").unlink()
    assert "was deleted or moved" in finish(first, status=1)
    after = files_of(project.folder("a"))
    # TensorBoard's own thread may still flush what it held.
    assert {path: after[path] for path in before} == before
    assert all(path.parent.name == "tensorboard" for path in after.keys() - before.keys())
    project.run(f"{RUN} name=a")
    assert_same_run(project.folder("a"), undisturbed)
