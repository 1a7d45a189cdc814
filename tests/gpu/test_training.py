"""Training on GPUs: every strategy and precision, against references and through stops."""

import pytest
import torch

from tests.by_hand import assert_as_by_hand, command, stopped_after
from tests.core.test_large_models import DECODER, WIDE
from tests.gpu.devices import ONE, SOME, needs, on
from tests.reference import assert_matches_reference

pytestmark = pytest.mark.gpu

CNN = f"{ONE} model=cnn model.dropout=0.1 train.epochs=2"
STACK = f"experiment=plain {ONE} model=null +model._target_=on_gpu.Stack"


@needs(4)
@pytest.mark.slow
def test_ddp_in_mixed_precision_on_four_gpus(project):
    """It runs as a user starts it, in new interpreters."""
    project.warm = False
    run = "strategy=ddp precision=16-mixed devices=4 train.epochs=3"
    output = project.run(f"{run} name=a +callbacks.footprint._target_=on_gpu.Footprint")
    assert "strategy ddp | cuda:0,1,2,3 | 16-mixed" in output
    assert project.result("a")["metrics"]["val/accuracy"] > 0.9
    assert "set_float32_matmul_precision" not in output
    for note in project.notes("footprint"):
        assert note["contexts"] == [note["rank"]]
        assert not [process for process in note["siblings"] if "forkserver" in process]


@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"),
    [
        ("32-true", "torch.float32", 2e-5),
        ("tf32", "torch.float32", 1e-2),
        ("bf16-mixed", "torch.bfloat16", 5e-2),
        ("16-mixed", "torch.float16", None),  # loss scaling may skip the first steps
    ],
)
def test_each_precision_on_plain_torch_ddp_and_fsdp(project, precision, dtype, tolerance):
    run = f"experiment=plain task=spy precision={precision}"
    project.run(f"{run} {ONE} name=s/without")
    assert {note["dtype"] for note in project.notes("passes")} == {dtype}
    project.run(f"-m {run} strategy=ddp,fsdp {SOME} name=s")
    # Where a batch is cut, the trial of the loss runs in fp32, in eval mode.
    assert {note["dtype"] for note in project.notes("passes") if note["training"]} == {dtype}
    jobs = project.jobs("s")
    assert [job["execution"]["strategy"] for job in jobs.values()] == ["ddp", "fsdp", "none"]
    for name, result in jobs.items():
        assert result["execution"]["device"].startswith("cuda")
        expected = jobs["without"]["metrics"]["val/loss"]
        assert result["metrics"]["val/loss"] == pytest.approx(expected, rel=0.05)
        if tolerance:
            assert_matches_reference(project.folder("s") / name, result, False, tolerance)


@needs(4)
def test_replicas_give_the_gradient_of_the_whole_batch_over_several_micro_batches(project):
    """The simulator raises if a stream may reuse a buffer that another still needs."""
    layout = "strategy=fsdp devices=4 strategy.replicas=2 dataloader.micro_batch_size=2"
    project.run(f"experiment=plain accelerator=gpu {layout} name=a")
    assert_matches_reference(project.folder("a"), project.result("a"), weighted=False)


def test_an_lstm_learns_the_same_on_a_cpu_and_under_each_strategy(project):
    run = "experiment=plain model=recurrent ~parameter_groups"
    project.run(f"-m {run} strategy=ddp,fsdp {SOME} name=s")
    project.run(f"{run} accelerator=cpu name=cpu")
    expected = torch.load(project.folder("cpu") / "weights.pt")
    for job in project.jobs("s"):
        found = torch.load(project.folder("s") / job / "weights.pt")
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_each_cudnn_mode_learns_and_deterministic_repeats_its_bits(project):
    project.run(f"-m {CNN} name=s cudnn=fast,default,disabled,deterministic")
    assert all(job["metrics"]["val/accuracy"] > 0.8 for job in project.jobs("s").values())
    project.run(f"{CNN} name=again cudnn=deterministic")
    assert project.sha("again") == project.sha("s/cudnn-deterministic")


def test_one_gpu_falls_back_to_plain_torch_and_keeps_its_precision(project):
    first = project.gpu_variables["CUDA_VISIBLE_DEVICES"].split(",")[0]
    project.environment["CUDA_VISIBLE_DEVICES"] = first
    output = project.run("debug=quick strategy=ddp precision=16-mixed name=a")
    ran = project.result("a")["execution"]
    assert (ran["backend"], ran["world_size"], ran["precision"]) == ("torch", 1, "16-mixed")
    assert "strategy.force=true" in output


@pytest.mark.parametrize("strategy", ["none", "ddp", "fsdp"])
def test_a_stop_and_resume_changes_no_bit(project, strategy):
    run = f"experiment=noisy {on(strategy)} cudnn=deterministic precision=16-mixed"
    run += " train.ema=0.9"
    project.run(f"{run} name=whole")
    project.run(f"{run} name=a", status=143, env={"LAB_TROUBLE": "SIGTERM:6:0"})
    project.run(f"{run} name=a")
    assert project.sha("a") == project.sha("whole")


def test_a_run_goes_from_the_cpu_to_gpus_and_back(project):
    run = "experiment=plain train.ema=0.9 name=a"
    project.run(f"{run} accelerator=cpu {stopped_after(2)}", status=143)
    project.run(f"{run} {on('fsdp')} {stopped_after(4)}", status=143)
    project.run(f"{run} {ONE} {stopped_after(7)}", status=143)
    project.run(f"{run} accelerator=cpu")
    result = project.result("a")
    assert [each["layout"]["device"] for each in result["attempts"]] == [
        "cpu",
        "cuda",
        "cuda",
        "cpu",
    ]
    assert_matches_reference(project.folder("a"), result, weighted=False, ema=0.9)


def test_exact_fsdp_and_recompute_have_the_bits_of_plain_torch(project):
    run = f"{DECODER} exact=true precision=bf16-mixed train.clip_norm=0.1"
    project.run(f"{run} {ONE} name=plain")
    project.run(f"{run} name=a {on('fsdp')} strategy.recompute=true")
    assert project.sha("a") == project.sha("plain")


@needs(4)
@pytest.mark.slow
def test_any_gpus_have_the_bits_of_one_under_exact(project):
    run = f"{WIDE} accelerator=gpu exact=true train.clip_norm=0.1"
    project.run(f"{run} name=one devices=1")
    project.run(f"{run} name=ddp devices=2 strategy=ddp")
    project.run(f"{run} name=fsdp devices=4 strategy=fsdp strategy.replicas=2")
    assert project.sha("ddp") == project.sha("fsdp") == project.sha("one")


def test_low_precision_only_rounds(project):
    run = f"experiment=plain precision=bf16-mixed {on('fsdp')} strategy.low_precision=true"
    project.run(f"{run} name=a")
    assert_matches_reference(project.folder("a"), project.result("a"), False, tolerance=5e-2)


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-4), ("bf16-mixed", 5e-2)])
def test_recompute_accepts_kernels_that_add_atomically(project, precision, tolerance):
    run = f"{STACK} +model.block=Pooling precision={precision}"
    project.run(f"{run} name=plain")
    project.run(f"{run} name=a strategy.recompute=true")
    found, expected = (torch.load(project.folder(name) / "weights.pt") for name in ("a", "plain"))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def test_recompute_still_refuses_a_block_that_does_not_repeat_itself(project):
    run = f"{DECODER} {ONE} strategy.recompute=true"
    project.refused(run.replace("Decoder", "Unrepeatable"), "model.0 gives different outputs")
    project.refused(run.replace("Decoder", "Tallied"), "changes model.0.load in place")
    faint = f"{STACK} +model.block=FaintBranch precision=bf16-mixed strategy.recompute=true"
    project.refused(faint, "gives different outputs")


@pytest.mark.parametrize("cudnn", ["deterministic", "disabled"])
def test_recompute_keeps_the_dropout_masks_of_recurrent_layers(project, cudnn):
    run = f"{STACK} +model.block=Recurrence cudnn={cudnn}"
    project.run(f"{run} name=plain")
    output = project.run(f"{run} name=a strategy.recompute=true")
    assert ("leaves out model.1, since cuDNN" in output) == (cudnn != "disabled")
    assert project.sha("a") == project.sha("plain")


def test_a_checkpoint_that_is_written_behind_training_holds_its_own_step(project):
    run = f"{WIDE} {ONE} cudnn=deterministic train.max_steps=6 train.keep_every=2"
    project.run(f"{run} name=whole")
    project.run("resume=outputs/whole/checkpoints/step-00000002 name=a")
    assert project.sha("a") == project.sha("whole")


@pytest.mark.parametrize("optimizer", ["torch.optim.SGD", "parts.sgd"])  # fused, and not
def test_a_gradient_that_is_not_finite_fails_the_run_or_is_skipped(project, optimizer):
    run = (
        f"{command('Counting', 'faulty')} +task.what=gradient +task.indices=[14] {ONE} name=a "
        f"optimizer._target_={optimizer} +optimizer.lr=0.1 train.checkpoint_every=1"
    ) + " +optimizer.momentum=0.9" * ("torch" in optimizer)
    assert "model.head.bias is not finite at step 2" in project.run(run, status=1)
    output = project.run(f"{run} train.max_bad_steps=1")
    assert ("wait for the GPU" in output) == ("parts" in optimizer)
    assert_as_by_hand(project.folder("a"), model="Counting", skip=(2, 6))


def test_copying_ahead_changes_no_bit(project):
    project.run(
        f"-m experiment=noisy {ONE} cudnn=deterministic name=s dataloader.num_workers=0,2 "
        "dataloader.pin_memory=true,false"
    )
    assert len({job["weights_sha256"] for job in project.jobs("s").values()}) == 1


def test_data_that_is_kept_on_the_gpu_gives_the_batches_of_the_cpu(project):
    project.write(
        "images.py",
        """import torch
from app.data.images import GreyImages

def build(on_device):
    pixels = torch.randint(256, (64, 8, 8), generator=torch.Generator().manual_seed(0)).byte()
    labels = torch.arange(64) % 10
    return GreyImages(pixels, labels, mean=128, std=64, pad=1, flip=True, on_device=on_device)
""",
    )
    data = "data=null +data.train._target_=images.build +data.train.on_device=false,true"
    project.run(
        f"-m {data} {ONE} cudnn=deterministic dataloader.batch_size=16 train.epochs=2 name=s"
    )
    assert len({job["weights_sha256"] for job in project.jobs("s").values()}) == 1
