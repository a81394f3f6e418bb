"""The recipes of docs/trainers.md train as a plain loop does, with lazy gradients."""

import copy
import os
from importlib.util import find_spec

import pytest
import ranks
import recipes
import torch
import torch.distributed as dist
from recipes import MIXED_PRECISION, SAMPLES, Run
from training import is_lazy

import dense_emb
from dense_emb import optim

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
ranks.preload("lightning", "transformers.trainer")

LIBRARIES = list(recipes.TITLES)
pytestmark = pytest.mark.skipif(not all(map(find_spec, LIBRARIES)), reason=f"needs {LIBRARIES}")

IN_FLOAT32 = [(MIXED_PRECISION, "")]
NO_CHECKPOINTS = {
    "lightning": (r"callbacks=.*", "enable_checkpointing=False,"),
    "accelerate": (r"accelerator.save_state.*", ""),
    "transformers": (r"save_strategy=.*", "save_strategy='no',"),
}


def sharding(library):
    name = "model.bags.items_weight" if library == "lightning" else "bags.items_weight"
    return r"(distribute_tables\(\w+)\)", rf"\1, ['{name}'])"


def dynamic(library):
    line = recipes.admitting_line(library)
    subclass = f"""class Admitting(transformers.Trainer):
        def training_step(self, model, inputs, *others):
            {line}
            return super().training_step(model, inputs, *others)

    trainer = Admitting("""
    places = {
        "lightning": (r"(def training_step.*\n)", rf"\1        {line}\n"),
        "accelerate": (r"(for inputs in loader:\n)", rf"\1            {line}\n"),
        "transformers": (r"trainer = transformers.Trainer\(", subclass),
    }
    return [(r"Table\(1000, 16,", "Table(128, 16, dynamic=True,"), places[library]]


def with_plain_tables(run, state):
    """A dynamic table becomes a plain one, with each id's present or first values in its row."""
    if state.keys() == {"bags.user_weight", "bags.items_weight", "head.weight", "head.bias"}:
        return state
    model = run.names["Ranker"]()
    model.load_state_dict(state)
    in_use = run.names["collate"](model.bags.pack, recipes.samples())["batch"]
    model.bags.admit(in_use, optim.SGD(model.parameters()))
    batch = model.bags.pack(dict.fromkeys(["user", "items"], torch.arange(1000)))
    user, items = model.bags(*batch).detach().chunk(2, 1)
    head = {name: tensor for name, tensor in state.items() if name.startswith("head")}
    return {"bags.user_weight": user, "bags.items_weight": items, **head}


def assert_as_a_plain_loop(run, earlier=None, mixed=None):
    """`earlier` is the run whose first epoch this one resumed from."""
    rounds = (earlier.rounds[: len(earlier.rounds) // 2] if earlier else []) + run.rounds
    twin = recipes.recipe(run.library)["Ranker"]()
    twin.load_state_dict(with_plain_tables(run, (earlier or run).first))
    expected = recipes.plain_loop(twin, rounds, run.library == "transformers", mixed)
    losses = [loss for each in rounds for _, loss in each]
    # In bfloat16, a weight's last bit can move a logit by 2^-8 of itself.
    assert losses == pytest.approx(expected, rel=3e-4 if mixed else 1e-5)
    if not mixed:
        last = with_plain_tables(run, recipes.state_of(run.model))
        torch.testing.assert_close(last, twin.state_dict(), check_dtype=False, rtol=1e-4, atol=1e-5)
    for epoch in rounds[: len(rounds) // 2], rounds[len(rounds) // 2 :]:
        assert sorted(recipes.users(epoch)) == list(range(SAMPLES))


def train_and_resume(library, folder):
    attempts = recipes.stay_on_this_machine()
    assert_as_a_plain_loop(Run(library, folder / "mixed"), mixed=torch.bfloat16)
    for kind, changes in ("plain", IN_FLOAT32), ("dynamic", IN_FLOAT32 + dynamic(library)):
        assert_as_a_plain_loop(run := Run(library, folder / kind, changes))
        checkpoint = str(min((folder / kind).iterdir()))
        assert_as_a_plain_loop(Run(library, folder / f"{kind}, resumed", changes, checkpoint), run)
    assert len(run.model.bags.user_weight) == SAMPLES
    if dist.get_world_size() > 1:
        changes = [*IN_FLOAT32, sharding(library), NO_CHECKPOINTS[library]]
        assert_as_a_plain_loop(run := Run(library, folder / "sharded", changes))
        assert run.model.bags.items_weight.to_local().shape == (500, 16)
    assert not attempts


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_recipe_trains_and_resumes(library, size, tmp_path):
    ranks.run(size, train_and_resume, library, tmp_path, fresh=True)


def save_shards(library, folder):
    """On one rank, since others would wait for the one that raises."""
    recipes.stay_on_this_machine()
    changes = [sharding(library), (r"if \S+ > 1:", "if True:")]
    with pytest.raises(RuntimeError, match="only this rank's rows"):
        recipes.recipe(library, changes)["train"](recipes.samples(), str(folder))
    assert [path for path in folder.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_checkpoint_of_one_ranks_shard_is_refused(library, tmp_path):
    ranks.run(1, save_shards, library, tmp_path, fresh=True)


EVALUATIONS = {
    "lightning": """
    Task.test_step = lambda self, inputs: self.log(
        "loss", self.model(**inputs)["loss"], sync_dist=True
    )
    return trainer.test(task, make_loader(task.model, samples))[0]["loss"]""",
    "transformers": """
    return trainer.evaluate(samples)["eval_loss"]""",
}


def train_and_evaluate(library, folder):
    recipes.stay_on_this_machine()
    changes = [*IN_FLOAT32, (r"\n    return (task\.)?model", EVALUATIONS[library])]
    run = Run(library, folder, changes)
    inputs = run.names["collate"](run.model.bags.pack, recipes.samples())
    with torch.no_grad():
        expected = run.model.forward(**inputs)["loss"].item()
    assert run.result == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("library", EVALUATIONS)
def test_evaluation_follows_training(library, tmp_path):
    ranks.run(2, train_and_evaluate, library, tmp_path, fresh=True)


STREAMS = {
    "accelerate": [("shuffle=True,", "")],
    "transformers": [("num_train_epochs=2", "max_steps=4")],
}


def train_on_a_stream(library, folder):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(recipes.samples())

    recipes.stay_on_this_machine()
    changes = [*IN_FLOAT32, *STREAMS[library]]
    assert_as_a_plain_loop(Run(library, folder, changes, dataset=Stream()))


@pytest.mark.parametrize("library", STREAMS)
def test_each_rank_packs_its_part_of_a_stream(library, tmp_path):
    ranks.run(2, train_on_a_stream, library, tmp_path, fresh=True)


def scale_gradients(folder):
    recipes.stay_on_this_machine()
    scaler = "torch.amp.GradScaler('cpu', init_scale=1024)"
    plugin = f"plugins=lightning.pytorch.plugins.MixedPrecision('16-mixed', 'cpu', {scaler}),"
    run = Run("lightning", folder, [(MIXED_PRECISION, plugin)])
    assert_as_a_plain_loop(run, mixed=torch.float16)


def test_lightnings_grad_scaler(tmp_path):
    ranks.run(1, scale_gradients, tmp_path, fresh=True)


def train_a_converted_bert(folder):
    import transformers

    recipes.stay_on_this_machine()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 50, "num_hidden_layers": 1}
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(num_attention_heads=1, **sizes, **no_dropout)
    model = transformers.BertForSequenceClassification(config)
    twin = copy.deepcopy(model).double()
    dense_emb.convert(model, embeddings=True)
    inputs = {"input_ids": torch.randint(50, (8, 5)), "labels": torch.arange(8) % 2}
    tables, others = dense_emb.split_parameters(model)
    optimizer = optim.Combined(optim.SGD(tables, lr=0.1), torch.optim.SGD(others, lr=0.1))
    lazy = []
    optimizer.register_step_post_hook(lambda *_: lazy.extend(is_lazy(t.grad) for t in tables))
    with recipes.as_a_script():
        arguments = transformers.TrainingArguments(folder, use_cpu=True, num_train_epochs=1)
        samples = torch.utils.data.StackDataset(**inputs)
        trainer = transformers.Trainer(
            model, arguments, None, samples, optimizers=(optimizer, None)
        )
        trainer.train()
    assert lazy == [True] * 3
    twin(**inputs).loss.backward()
    torch.nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
    torch.optim.SGD(twin.parameters(), lr=0.1).step()
    saved = transformers.BertForSequenceClassification.from_pretrained(folder / "checkpoint-1")
    torch.testing.assert_close(saved.state_dict(), twin.float().state_dict())


def test_trainer_takes_a_converted_model_of_its_own(tmp_path):
    ranks.run(1, train_a_converted_bert, tmp_path, fresh=True)
