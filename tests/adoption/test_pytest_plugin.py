"""A project's GPU tests, on a machine without one."""

import subprocess
import sys

from programs import ENVIRONMENT, write

TESTS = """
    import pytest, torch
    from marks import needs_two

    HAS_GPU = torch.cuda.is_available()

    @pytest.mark.crosstrain
    @pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
    def test_marked():
        assert torch.ones(2).cuda().is_cuda

    @pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    def test_unmarked():
        assert torch.ones(2).cuda().is_cuda

    @needs_two
    @pytest.mark.crosstrain(devices=2)
    def test_two():
        assert torch.ones(2, device="cuda:1").device.index == 1

    @needs_two
    @pytest.mark.crosstrain
    def test_too_few():
        raise AssertionError

    @pytest.mark.crosstrain
    @pytest.mark.skipif(True, reason="another reason")
    def test_skipped_anyway():
        raise AssertionError

    def test_fault(virtual_device):
        torch.ones(2, device=virtual_device) + torch.ones(2)

    def test_plain():
        assert not torch.cuda.is_available()
"""
MARKS = "import pytest, torch\nneeds_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason='two')"


def outcomes(folder, *flags):
    command = [sys.executable, "-m", "pytest", "-p", "crosstrain.pytest_plugin", "-v", "--strict-markers", *flags]
    environment = {**ENVIRONMENT, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    output = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True).stdout
    rows = [line.split("::test_")[1].split() for line in output.splitlines() if line.startswith("test_gpu.py::")]
    return {name: outcome for name, outcome, *_ in rows}, output


def test_the_marker_the_fixture_and_the_flag(tmp_path):
    write(tmp_path, TESTS, "test_gpu.py")
    write(tmp_path, MARKS, "marks.py")
    found, output = outcomes(tmp_path)
    expected = dict.fromkeys(("marked", "two", "plain"), "PASSED") | {"fault": "FAILED"}
    expected |= dict.fromkeys(("unmarked", "too_few", "skipped_anyway"), "SKIPPED")
    assert found == expected, output
    assert "Expected all tensors to be on the same device" in output
    found, output = outcomes(tmp_path, "--crosstrain")
    assert found == {**expected, "unmarked": "PASSED", "plain": "FAILED"}, output


def test_unused_it_imports_no_torch(tmp_path):
    write(tmp_path, "import sys\ndef test_light():\n    assert 'torch' not in sys.modules", "test_gpu.py")
    assert outcomes(tmp_path)[0] == {"light": "PASSED"}
