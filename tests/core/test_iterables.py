"""An IterableDataset keeps the promises."""

import json
import random

import pytest

import samerun
from tests.by_hand import stopped_after
from tests.harness import metrics_of
from tests.samples import write_parquet

RUN = "experiment=large"


def seen(project, training=True):
    notes = [note for note in project.notes("passes") if note["training"] == training]
    return [index for note in notes for index in note["indices"]]


@pytest.mark.slow
def test_one_that_shards_itself_is_not_sharded_twice(here):
    run = f"{RUN} exact=true '+data.val={{_target_: large.Stream, size: 11}}' objective=val/loss"
    here.run(f"{run} name=whole safeguards=off")  # whose trials would be seen too
    passes = [seen(here)[n : n + 22] for n in (0, 22, 44)]
    assert [sorted(each) for each in passes] == [list(range(22))] * 3 and passes[0] != passes[1]
    assert sorted(seen(here, training=False)) == sorted(3 * list(range(11)))
    here.run(f"{run} name=a strategy=ddp dataloader.num_workers=2 {stopped_after(4)}", status=143)
    here.run(f"{run} name=a strategy=fsdp devices=3")
    assert here.sha("a") == here.sha("whole")
    assert metrics_of(here.folder("a")) == metrics_of(here.folder("whole"))


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ("data.train._target_=large.Counting", 9),
        ("data.train._target_=large.Bookmarked dataloader.drop_last=true", 6),
        ("data.train._target_=large.Sticking +data.train.size=60 train.max_steps=20", 20),
        ("train.max_steps=8", 8),
        ("+data.train.size=null train.max_steps=7", 7),
    ],
)
def test_a_stop_within_an_epoch_or_at_its_end(here, settings, steps):
    here.run(f"{RUN} {settings} name=whole")
    for step in (3, 5):
        assert "differ from those" not in here.run(
            f"{RUN} {settings} name=a {stopped_after(step)}", 143
        )
    assert "differ from those" not in here.run(f"{RUN} {settings} name=a")
    assert here.sha("a") == here.sha("whole") and here.result("a")["step"] == steps


def test_generators_of_its_own_and_samples_that_are_objects(here):
    run = (
        f"{RUN} data.train._target_=large.Examples +data.val._target_=large.Examples "
        "'+data.collate={_target_: large.collate_examples, _partial_: true}' objective=val/loss"
    )
    here.run(f"{run} name=whole")
    assert seen(here, training=False)[-22:] == random.Random(0).sample(range(22), 22)
    here.run(f"{run} name=a {stopped_after(5)}", status=143)
    here.run(f"{run} name=a")
    assert here.sha("a") == here.sha("whole")
    assert metrics_of(here.folder("a")) == metrics_of(here.folder("whole"))


def test_a_state_dict_spares_reading_forward(here):
    run = f"{RUN} data.train._target_=large.Bookmarked +data.train.size=9999 train.max_steps=40"
    here.run(f"{run} name=a {stopped_after(38)}", status=143)
    (here.path / "made.jsonl").unlink()
    here.run(f"{run} name=a")
    assert seen(here) == list(range(320)) and len(here.notes("made")) < 200


@pytest.mark.slow
@pytest.mark.parametrize("buffer", [0, 10])
def test_hugging_faces_whose_state_lacks_the_shuffle_buffer(here, buffer):
    write_parquet(here.path / "set", shards=4, rows=10)
    data = f"+data.train.files=set/*.parquet +data.train.buffer={buffer}"
    run = f"{RUN} data.train._target_=large.hugging_face {data} train.epochs=2"
    here.run(f"{run} name=whole")
    first, second = seen(here)[:40], seen(here)[40:]
    assert sorted(first) == sorted(second) == list(range(40)) and (first != second) == bool(buffer)
    here.run(f"{run} name=a {stopped_after(3)}", status=143)
    assert ("read forward" in here.run(f"{run} name=a")) == bool(buffer)
    assert here.sha("a") == here.sha("whole")


def test_an_error_in_the_stream_saves_the_steps_before_it(here):
    run = f"{RUN} data.train._target_=large.Breaking train.max_steps=5"
    here.run(f"{run} name=whole")
    (here.path / "broken").touch()
    output = here.run(f"{run} name=a", status=1)
    assert "sample 17 of data.train" in output and here.result("a")["step"] == 2
    (here.path / "broken").unlink()
    here.run(f"{run} name=a")
    assert here.sha("a") == here.sha("whole")


def test_the_other_modes_read_it_too(here, monkeypatch):
    run = f"{RUN} '+data.val={{_target_: large.Stream}}' dataloader.micro_batch_size=auto"
    here.run(f"{run} name=a")
    indices = seen(here)[-14:-6]
    here.run("mode=replay resume=outputs/a replay.step=8 name=replay")
    assert json.loads((here.folder("replay") / "replay.json").read_text())["indices"] == [
        *range(8, 16)
    ]
    assert "to the bit" in (here.folder("replay") / "run.log").read_text()
    monkeypatch.syspath_prepend(here.lab)
    monkeypatch.chdir(here.path)
    assert samerun.load("outputs/a").batch(8)["index"].tolist() == indices
    here.run(f"{RUN} debug=overfit train.epochs=2 name=overfit")
    assert seen(here)[-8:] == seen(here)[-16:-8]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("data.train._target_=large.Once", "each iter() starts over"),
        ("'+data.val={_target_: large.Once}'", "data.val can be read only once"),
        ("+data.train.size=0", "data.train is empty"),
        ("dataloader.shuffle=shards", "decides its own order"),
        pytest.param(
            "data.train._target_=large.ByProcess strategy=ddp train.max_steps=2",
            "gives the ranks different samples",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_what_cannot_keep_them_is_refused(here, settings, words):
    here.refused(f"{RUN} {settings}", words)
