"""SARIF, GitHub's annotations, the action that asks for them, and the pre-commit hook."""

import json
import subprocess
import sys
from pathlib import Path

import yaml
from programs import ENVIRONMENT, crosstrain, write

# No torch, so that these are quick. The text tries to break out of an annotation and into a link.
PROGRAM = """
    print("::error::printed")
    raise ValueError("100% {0} [a](b)\\r::error::x")
"""


def test_sarif(tmp_path):
    write(tmp_path, PROGRAM, "my train.py")
    ended = crosstrain(tmp_path, "check", "--format", "sarif", "my train.py")
    [run] = json.loads(ended.stdout)["runs"]
    [result] = run["results"]
    assert (ended.returncode, result["level"]) == (1, "error")
    assert run["tool"]["driver"]["rules"][result["ruleIndex"]]["id"] == result["ruleId"] == "program-error"
    assert result["message"]["text"].startswith(r"ValueError: 100% {{0}} \[a\](b)")
    place = result["locations"][0]["physicalLocation"]
    assert (place["artifactLocation"]["uri"], place["region"]["startLine"]) == ("my%20train.py", 2)


def test_the_action_annotates_and_gives_no_input_to_a_shell(tmp_path):
    write(tmp_path, PROGRAM, "a,b.py")
    step = yaml.safe_load((Path(__file__).parents[2] / "action.yml").read_text())["runs"]["steps"][-1]
    inputs = dict(zip(step["env"], ("--strict", "a,b.py $(touch harmed)"), strict=True))
    command = [sys.executable, "-c", step["run"]]
    ended = subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT | inputs, capture_output=True, text=True)
    finding, verdict = ended.stdout.splitlines()
    assert finding.startswith("::error title=crosstrain program-error,file=a%2Cb.py,line=2")
    assert "::ValueError: 100%25 {0} [a](b)%0Ahelp: " in finding
    assert "fail: 1 error" in verdict
    assert (ended.returncode, (tmp_path / "harmed").exists()) == (1, False)


def test_the_hook_fails_a_commit_with_the_finding(tmp_path):
    write(tmp_path, PROGRAM, "train.py")
    [hook] = yaml.safe_load((Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_text())
    command, *arguments = hook["entry"].split()
    ended = crosstrain(tmp_path, *arguments, "train.py")
    assert (command, hook["pass_filenames"], ended.returncode) == ("crosstrain", False, 1)
    assert "error[program-error]" in ended.stdout
