"""Runs the recipes of docs/trainers.md, beside a plain loop on the batches that they drew."""

import contextlib
import os
import re
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from distributed_tables import whole
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from training import Reference, is_lazy

from dense_emb import optim

GUIDE = Path(__file__).parents[2] / "docs/trainers.md"
TITLES = {
    "lightning": "Lightning",
    "accelerate": "Accelerate",
    "transformers": "Hugging Face's Trainer",
}
MIXED_PRECISION = r'(precision="bf16-mixed"|mixed_precision="bf16"|bf16=True),'
SAMPLES, BATCH, ACCUMULATED, MAX_NORM = 256, 32, 2, 0.1


def block(title):
    section = GUIDE.read_text().split(f"\n## {title}\n")[1]
    return re.search(r"^```py\n(.*?)^```", section, flags=re.DOTALL | re.MULTILINE)[1]


def admitting_line(library):
    name = TITLES[library].split()[-1]
    return re.search(rf"^\| {name} \|.*\| `(.*)` \|$", GUIDE.read_text(), flags=re.MULTILINE)[1]


def recipe(library, changes=()):
    """The names that it defines. `changes` are pairs of a pattern and its replacement."""
    code = block("What the recipes share") + block(TITLES[library])
    for pattern, replacement in changes:
        code, count = re.subn(pattern, replacement, code)
        assert count == 1, pattern
    exec(compile(code, str(GUIDE), "exec"), names := {})
    return names


def samples():
    """A sample's user is its number."""
    generator = torch.Generator().manual_seed(0)
    bags = [torch.randint(40, (n % 4,), generator=generator).tolist() for n in range(SAMPLES)]
    return [{"user": n, "items": b, "label": float(sum(b) > 55)} for n, b in enumerate(bags)]


def stay_on_this_machine():
    """For a fresh rank. The ranks have met already, and gloo's sockets are not Python's."""

    def refuse(event, arguments):
        if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
            attempts.append(arguments)
            raise OSError("the tests contact no host")

    os.environ.update(CUDA_VISIBLE_DEVICES="", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    attempts = []
    sys.addaudithook(refuse)
    return attempts


@contextlib.contextmanager
def as_a_script():
    """A single rank stands for a process that nothing has launched."""
    from accelerate.state import AcceleratorState, GradientState

    environment, is_alone = dict(os.environ), dist.get_world_size() == 1
    if is_alone:
        dist.destroy_process_group()
        for name in "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE":
            del os.environ[name]
    yield
    if is_alone:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    os.environ.clear()
    os.environ.update(environment)
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    dist.barrier()


class Run:
    """One call of a recipe's `train`.

    Attributes:
        first: the model's state dict at the first forward, on rank 0.
        rounds: for each forward, every rank's inputs and loss.
        result: what `train` returned.
    """

    def __init__(self, library, folder, changes=(), resume=None, dataset=None):
        self.library = library
        self.names, self._seen, self._lazy = recipe(library, changes), [], []
        size = dist.get_world_size()
        options = {"devices": size} if library == "lightning" else {}
        torch.manual_seed(dist.get_rank() + 10 * bool(resume))
        with (
            as_a_script(),
            nn.modules.module.register_module_forward_hook(self._note_forward, with_kwargs=True),
            register_optimizer_step_post_hook(self._note_step),
        ):
            self.result = self.names["train"](dataset or samples(), str(folder), resume, **options)
        assert self._lazy == [[True, True]] * (len(self._seen) // ACCUMULATED)
        dist.all_gather_object(every := [None] * size, (self.first, self._seen))
        self.first, self.rounds = every[0][0], list(zip(*[s for _, s in every], strict=True))

    def _note_forward(self, module, _, inputs, output):
        if type(module) is self.names["Ranker"] and module.training:
            if not self._seen:
                self.model = module
                self.first = state_of(module)
            self._seen.append((inputs, output["loss"].item()))

    def _note_step(self, optimizer, *_):
        if type(optimizer) is optim.RowwiseAdagrad:
            self._lazy.append([is_lazy(p.grad) for p in optimizer.param_groups[0]["params"]])


def state_of(model):
    return {name: whole(tensor).clone() for name, tensor in model.state_dict().items()}


def users(rounds):
    batches = [inputs["batch"] for each in rounds for inputs, _ in each]
    return [user for batch in batches for user in batch.indices[:BATCH].tolist()]


def plain_loop(model, rounds, decays, mixed):
    """Each forward's loss. With torch's lookups, in float64 or under autocast to `mixed`."""
    model.to(torch.float32 if mixed else torch.float64)
    optimizers = [
        Reference(optim.RowwiseAdagrad, model.bags.parameters(), lr=0.05),
        torch.optim.AdamW(model.head.parameters(), lr=0.01),
    ]
    steps, losses = len(rounds) // ACCUMULATED, []
    factor = (lambda step: 1 - step / steps) if decays else (lambda _: 1)
    schedulers = [torch.optim.lr_scheduler.LambdaLR(each, factor) for each in optimizers]
    for number, each in enumerate(rounds, 1):
        for inputs, _ in each:
            with torch.autocast("cpu", mixed, enabled=bool(mixed)):
                loss = _loss(model, **inputs)
            (loss / len(each) / ACCUMULATED).backward()
            losses.append(loss.item())
        if number % ACCUMULATED == 0:
            norm = nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
            assert norm > MAX_NORM or number > ACCUMULATED
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
    return losses


def _loss(model, labels, batch):
    pooled = []
    for table, bounds in zip(model.bags.parameters(), [0, BATCH], strict=True):
        offsets = batch.offsets[bounds : bounds + BATCH + 1]
        ids = batch.indices[offsets[0] : offsets[-1]]
        pooled.append(
            nn.functional.embedding_bag(ids, table, offsets[:-1] - offsets[0], mode="sum")
        )
    logits = model.head(torch.cat(pooled, 1)).squeeze(1)
    return nn.functional.binary_cross_entropy_with_logits(logits, labels.to(table.dtype))
