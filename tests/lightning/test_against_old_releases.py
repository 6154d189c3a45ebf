"""Each program's results were recorded beside it under the release in its name (1.9.5 and 0.7.3), with torch 2.13."""

import json
from pathlib import Path

import pytest
from programs import run


def leaves(value, path=()):
    if isinstance(value, (dict, list)):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: leaf for step, part in parts for key, leaf in leaves(part, (*path, step)).items()}
    return {path: value}


@pytest.mark.parametrize("name", ["lightning_1_9", "torchmetrics_0_7"])
def test_run_gives_what_the_old_release_gave(tmp_path, name):
    program = Path(__file__).parent / "programs" / f"{name}.py"
    ended = run(tmp_path, program, "--target", "cpu", arguments=["results.json"])
    assert ended.returncode == 0, ended.stderr
    old, new = (
        leaves(json.loads(path.read_text())) for path in (program.with_suffix(".json"), tmp_path / "results.json")
    )
    assert new.keys() == old.keys()
    assert [path for path in old if new[path] != pytest.approx(old[path], abs=2e-4, nan_ok=True)] == []
