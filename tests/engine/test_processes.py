import subprocess
import sys

LEAVING = """
import weakref
import torch
from detectron2.utils import comm
import aerodet.training  # first, as in training: parts of PyTorch keep the group they see on import
from aerodet.engine.processes import torchrun_group

with torchrun_group("cpu"):
    group = weakref.ref(torch.distributed.group.WORLD)
    assert comm.all_gather(comm.get_rank()) == [0, 1]
    cycle = [torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))]
    cycle.append(cycle)
    del cycle
assert group() is None
"""


def test_no_group_is_left_to_abort_a_process_as_it_exits(tmp_path):
    (script := tmp_path / "leave.py").write_text(LEAVING)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    done = subprocess.run([*launcher, "--local-addr=127.0.0.1", script], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
