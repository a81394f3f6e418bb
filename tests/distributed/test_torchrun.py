"""Whole jobs, started as users start them."""

import re

import pytest
import ranks
from example_runs import CHECKOUT, data_folder, figures, run_example
from processes import python

MOVIELENS = CHECKOUT / "examples" / "movielens.py"
ONE_BAD_ID = """
import torch, torch.distributed as dist, dense_emb

dist.init_process_group("gloo")
bags = dense_emb.EmbeddingBags({"user": dense_emb.Table(10, 4)})
model = torch.nn.parallel.DistributedDataParallel(bags)
for step in range(3):
    user = 77 if (step, dist.get_rank()) == (1, 1) else 7
    model(*bags.pack({"user": [[user]]})).sum().backward()
print("finished")
"""


def torchrun(*arguments):
    on_loopback = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", *on_loopback
    return python(*launcher, *arguments, **ranks.LOOPBACK)


@pytest.mark.parametrize("options", [[], ["--shard"]], ids=["replicated", "sharded"])
def test_movielens_on_two_ranks_learns_as_one_process_does(options):
    folder = data_folder("ml-latest-small")
    job = torchrun(MOVIELENS, folder, *options)
    assert job.returncode == 0, job.stderr
    assert "dense_emb" not in job.stderr  # no warning of a dense gradient
    (auc,) = figures("AUC", job.stdout)
    assert auc >= 0.755
    losses = figures("loss", run_example("movielens.py", folder, "--steps", "40"))
    assert figures("loss", job.stdout)[0] == pytest.approx(sum(losses) / 40, abs=1e-4)


def test_one_ranks_bad_id_is_named_and_ends_the_job(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(ONE_BAD_ID)
    job = torchrun(script)
    assert job.returncode != 0
    assert re.search(r"\[rank1\]: IndexError: .*'user'.*77.*10 rows", job.stderr), job.stderr
    assert "finished" not in job.stdout
