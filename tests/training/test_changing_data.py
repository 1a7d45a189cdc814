"""`set_epoch`, code that changes the data during a run, and a `__getitems__` that gives a batch."""

import pytest
import torch
from torch.utils.data import DataLoader, StackDataset, Subset

import samerun
from app.core.loading.wrappers import EpochSetter
from tests.by_hand import stopped_after
from tests.harness import metrics_of
from tests.lab import changing

RUN = "experiment=changing"
IN_ORDER = "dataloader.shuffle=none"


def assert_as_a_plain_loop(folder, loader, before_epoch=lambda epoch: None):
    torch.manual_seed(0)
    model = changing.net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(3):
        before_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            changing.fit(model, batch)["loss"].backward()
            optimizer.step()
    torch.testing.assert_close(torch.load(folder / "weights.pt"), dict(model.state_dict()))


def notices_in(output):
    """Advice about workers is left out, since it depends on the machine's load."""
    return [line for line in output.splitlines() if "note:" in line and "waiting" not in line]


def meddling(does):
    return f"{RUN} task._target_=changing.Meddling task._partial_=false +task.does={does}"


def test_set_epoch_is_called_as_in_a_plain_loop(here, monkeypatch):
    run = f"{RUN} data._target_=changing.shared +data.kind=StagedRows {IN_ORDER}"
    here.run(f"{run} dataloader.num_workers=1 name=a")
    whole = changing.StagedRows()
    assert_as_a_plain_loop(
        here.folder("a"), DataLoader(Subset(whole, range(16)), 8), whole.set_epoch
    )
    here.run("mode=eval resume=outputs/a name=e")
    assert here.result("e")["metrics"]["val/loss"] == here.result("a")["metrics"]["val/loss"]
    monkeypatch.chdir(here.path)
    monkeypatch.syspath_prepend(here.lab)
    assert samerun.load(here.folder("a")).batch(5)[0].equal(3 * changing.table()[0][:8])


@pytest.mark.parametrize("kind", ["Staged", "StagedTogether"])
def test_set_epoch_gives_the_same_bits_with_workers_and_after_a_pause(here, kind):
    run = f"{RUN} data._target_=changing.shared +data.kind={kind}"
    assert not notices_in(here.run(f"{run} name=whole"))
    run += (
        " dataloader.num_workers=2 dataloader.cache=true +callbacks.reads._target_=changing.Reads"
    )
    assert "set_epoch may change any sample" in here.run(f"{run} train.stop_at=3 name=a")
    here.run(f"{run} name=a")
    assert here.sha("a") == here.sha("whole")
    assert metrics_of(here.folder("a"))[-1] == metrics_of(here.folder("whole"))[-1]


def test_each_dataset_gets_one_call_an_epoch_through_any_wrapper():
    calls = []

    class Noting(changing.Scaled):
        def set_epoch(self, epoch):
            calls.append(epoch)

    class Forwarding:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    inner = Noting()
    EpochSetter(StackDataset(inner, Subset(inner, range(24))), 0).advance_to(1)
    EpochSetter(Subset(Forwarding(inner), [0]), 0).advance_to(0)
    assert calls == [0, 1, 0]
    assert not EpochSetter(pytest.importorskip("datasets").Dataset.from_dict({"x": [1]}), 0)


def test_set_epoch_must_keep_the_length(here):
    here.refused(f"{RUN} data._target_=changing.growing", "set_epoch(1)", "from 8 to 16")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (meddling("scale") + " dataloader.num_workers=1", "data.train.scale has changed"),
        (meddling("label") + " dataloader.cache=true", "data.train.labels has changed"),
        (meddling("weights"), "data.sampler.weights has changed"),
        (meddling("switch"), "data.val.scale has changed"),
        (meddling("global"), "the samples of data.train changed"),
        (meddling("scale") + " data._target_=changing.streamed", "data.train.scale has been"),
        (f"{RUN} +callbacks.a._target_=changing.Rescaling", "data.train.scale has changed"),
    ],
)
def test_a_change_of_the_data_stops_the_run(here, command, words):
    here.refused(command, words, "set_epoch")


@pytest.mark.slow
def test_all_ranks_stop_for_a_change_on_one(project):
    run = f"{RUN} +callbacks.a._target_=changing.Rescaling strategy=ddp"
    project.refused(run, "data.train.scale has changed")


@pytest.mark.parametrize(("setting", "count"), [("warn", 1), ("off", 0)])
def test_the_key_safeguards_lets_the_run_go_on(here, setting, count):
    assert here.run(f"{meddling('scale')} safeguards={setting}").count("has changed") == count


@pytest.mark.parametrize("data", ["plain", "unrepeatable"])
def test_hooks_that_only_read_or_prepare_the_data_get_no_notice(here, data):
    reads = "+callbacks.reads._target_=changing.Reads"
    assert not notices_in(here.run(f"{meddling('reads')} data._target_=changing.{data} {reads}"))


def test_a_change_that_no_trial_can_judge_gets_a_notice(here):
    output = here.run(f"{meddling('scale')} data._target_=changing.unrepeatable")
    assert output.count("data.train.scale has changed") == 1


def test_the_cache_gives_way_under_safeguards_warn(here):
    run = "experiment=large data.train._target_=reading.Drifting dataloader.cache=true"
    with pytest.warns(UserWarning, match="differs from its copy"):
        assert "one of them has changed" in here.run(f"{run} safeguards=warn")


@pytest.mark.parametrize(("kind", "workers"), [("Ready", 0), ("ReadyOrSingle", 1)])
def test_a_ready_batch_trains_as_under_a_dataloader(here, kind, workers):
    run = f"{RUN} data._target_=changing.ready +data.kind={kind} objective=train/loss {IN_ORDER}"
    assert not notices_in(here.run(f"{run} dataloader.num_workers={workers} name=a"))
    data = changing.ready(kind)
    assert_as_a_plain_loop(
        here.folder("a"), DataLoader(data["train"], 8, collate_fn=data["collate"])
    )


@pytest.mark.parametrize("size", [24, 160])
def test_a_dataset_that_caches_its_own_random_samples_is_named_and_not_stopped(here, size):
    # The run reads every sample, since a busy machine's trial compares only a few of them.
    run = f"experiment=parts data.train._target_=parts.Caching +data.train.size={size}"
    output = here.run(f"{run} train.max_steps=20 {stopped_after(99)}")
    assert output.count("data.train gives other samples once it has been read") == 1
