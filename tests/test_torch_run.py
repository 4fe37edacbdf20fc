"""`jnpu run`, in processes of their own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

TRAIN = Path(__file__).parents[1] / "examples" / "train_torch.py"

SERVE = """import sys, torch, torch_npu
torch.manual_seed(0)
layer = torch.nn.Linear(64, 136).npu()
for tokens in (33, 48):
    hidden = layer(torch.ones(1, 64, device="npu"))
    total = hidden[:, :tokens].expand(2, -1).sum(1)
total.long().sort()
sys.exit(int(sys.argv[1]))
"""

FOR_CUDA = """import sys, torch, torch_npu
from torch_npu.contrib import transfer_to_npu
import neighbour
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = torch.nn.Linear(2, 2).to(device)
with torch.autocast("cuda"):
    y = model(torch.ones(1, 2, device="cuda:0") + torch.ones(2).cuda())
torch.cuda.synchronize()
print(y.device, y.dtype, y.is_cuda, torch.cuda.get_device_name(), __name__, sys.argv[1:])
raise KeyError("mine")
"""


def run(*arguments, **environment):
    command = [sys.executable, "-m", "jnpu", "run", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_a_script_for_cuda_runs_as_python_would(tmp_path):
    (tmp_path / "main.py").write_text(FOR_CUDA)
    (tmp_path / "neighbour.py").touch()
    done = run("--soc", "910B3", tmp_path / "main.py", "--level", "x")
    assert done.stdout == "npu:0 torch.float16 True Ascend910B3 __main__ ['--level', 'x']\n"
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "KeyError: 'mine'")
    assert done.stderr.count('File "') == 1


def test_the_audit_of_a_run(tmp_path):
    (script := tmp_path / "serve.py").write_text(SERVE)
    done = run("--soc", "toy", "--level", 1, "--audit", "--max-rows", 64, script, 0)
    report = " ".join(done.stderr.split())
    assert (done.returncode, done.stdout) == (1, "")
    assert "serve.py:5 (<module>), 2 times: matmul f32[b,64]" in report
    assert re.search(r"serve.py:6 \(<module>\) summed from 33 to 48 terms", report)
    assert re.search(r"aicpu: sort\(int64\) at \S*serve.py:7", report)
    assert "Not examined: whether the script itself couples samples" in report
    assert run("--soc", "toy", "--level", 3, "--audit", "--max-rows", 64, script, 0).returncode == 0


@pytest.mark.slow
def test_findings_leave_a_failing_status_alone(tmp_path):
    (script := tmp_path / "serve.py").write_text(SERVE)
    assert run("--soc", "toy", "--audit", script, 7).returncode == 7


@pytest.mark.slow
def test_training_repeats_at_level_1_on_any_host_and_at_level_0_by_its_key():
    plain = {"OMP_NUM_THREADS": "1", "ATEN_CPU_CAPABILITY": "default"}
    ordered = [run("--level", 1, TRAIN, **host).stdout for host in ({}, plain)]
    assert "weights" in ordered[0]
    assert ordered[0] == ordered[1]

    first, second = run(TRAIN), run("--audit", TRAIN)
    assert first.stdout != second.stdout
    assert re.search(r"train_torch.py:\d+ \(forward\), in embed.*embedding_backward", second.stderr)
    key = re.search(r"--key (\d+)", first.stderr)[1]
    assert run("--key", key, TRAIN).stdout == first.stdout
