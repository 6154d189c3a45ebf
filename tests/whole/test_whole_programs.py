"""Five programs with several faults each, as their authors might have left them."""

import re
from pathlib import Path

import pytest
from programs import check, crosstrain, python, run

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parent
TWO_RANKS = ("--nproc-per-node", "2")


def source(name, ending=""):
    return (FOLDER / f"{name}.py").read_text() + ending


def printed(ended, mark):
    assert ended.returncode == 0, ended.stderr[-3000:]
    return re.findall(rf"{mark} (\S+)", ended.stdout)


@pytest.mark.parametrize(
    ("name", "where", "words"),
    [
        ("ipu_digits", ("--target", "ipu"), ["as `datamodule`", "`validation_epoch_end`", "no validation loader"]),
        ("hpu_text_encoder", ("--target", "hpu"), ["with a cpu tensor", "`mul` mixes"]),
        ("dp_recommender", ("--devices", "2"), ["updates a metric", "from_argparse_args", "by position", "`task`"]),
        ("ragged_ontology_tagger", (), ["items, sample", "post_init", "add_argparse_args", "torchmetrics.F1"]),
        (
            "hpu_syncbn_unet",
            ("--target", "hpu", *TWO_RANKS),
            ["SyncBatchNorm", "cross_entropy", "whole data set", "does not average"],
        ),
    ],
)
def test_one_check_reports_every_fault(tmp_path, name, where, words):
    checked = check(tmp_path, source(name), *where)
    assert (checked.verdict, checked.report["reason"]) == ("fail", None)
    messages = "\n".join(finding["message"] for finding in checked.findings)
    assert [word for word in words if word not in messages] == [], messages


def test_the_ipu_program_learns(tmp_path):
    ending = "print('accuracy', float(reader.cpu().share_correct(draw_digits(200, seed=1).tensors)))"
    ended = run(tmp_path, source("ipu_digits", ending), "--repair", "all", "--virtual", "--target", "ipu")
    assert float(*printed(ended, "accuracy")) > 0.5


def test_the_gaudi_encoder_gives_the_cpus_vector(tmp_path):
    program = source("hpu_text_encoder", "    print('vector', repr(encoder('hello').tolist()).replace(' ', ''))")
    places = (("--target", "cpu"), ("--virtual", "--target", "hpu"))
    on_cpu, on_hpu = (printed(run(tmp_path, program, "--repair", "all", *where), "vector") for where in places)
    assert on_cpu == on_hpu != []


@pytest.mark.parametrize("where", [("--target", "cpu"), ("--virtual", "--target", "hpu")])
def test_the_unets_ranks_end_equal(tmp_path, where):
    ending = "print(f'state {hash(tuple(v for t in net.state_dict().values() for v in t.flatten().tolist()))} ')"
    first, second = printed(
        run(tmp_path, source("hpu_syncbn_unet", ending), "--repair", "all", *where, *TWO_RANKS), "state"
    )
    assert first == second


def test_the_recommenders_metrics_on_two_gpus_are_one_devices(tmp_path):
    program = source("dp_recommender").replace("trainer.fit(model)", WATCHED_FIT)
    ended = run(tmp_path, program, "--repair", "all", "--virtual", "--target", "cuda", "--devices", "2")
    assert printed(ended, "replicas") == ["2"]
    merged, whole = map(float, printed(ended, "top-14"))
    assert merged == pytest.approx(whole, abs=1e-6)


WATCHED_FIT = """hits, devices, plain = [], set(), NextProduct.validation_step
    def validation_step(self, batch, batch_idx):
        devices.add(batch[2].device)
        hits.extend((self(batch[:2]).topk(SHORTLIST).indices == batch[2][:, None]).any(1).tolist())
        return plain(self, batch, batch_idx)
    trainer.fit(model)
    NextProduct.validation_step = validation_step
    model.hit_rate.reset()
    trainer.validate(model)
    print("replicas", len(devices), "top-14", float(model.hit_rate.compute()), "top-14", sum(hits) / len(hits))"""


def test_a_batch_of_one_is_traced_to_the_squeeze(tmp_path):
    program = source("ragged_ontology_tagger").replace(
        '"--gpus 1 --max_epochs 6', '"--gpus 1 --batch_size 1 --max_epochs 1'
    )
    finding = check(tmp_path, program).finding("missing-axis")
    assert "`cat`" in finding["message"]
    assert ".squeeze()" in program.splitlines()[finding["notes"][0]["location"]["line"] - 1]


def test_the_fixed_tagger_reaches_the_repaired_ones_weights_under_plain_python(tmp_path):
    last = "    trainer.save_checkpoint("
    program = source("ragged_ontology_tagger").replace("--max_epochs 6", "--max_epochs 2")
    program = program.replace(
        last, f"    print('weights', sum(float(w.double().sum()) for w in tagger.parameters()))\n{last}"
    )
    repaired = printed(run(tmp_path, program, "--repair", "all", "--target", "cpu"), "weights")
    fixed = crosstrain(tmp_path, "fix", "--unsafe", "train.py")
    assert fixed.returncode == 0, fixed.stdout
    assert printed(python(tmp_path, tmp_path / "train.py"), "weights") == repaired != []
