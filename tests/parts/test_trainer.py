"""The user's own trainer class and callbacks."""

import json

import pytest

from support.cli import expspec
from support.fields import assert_every_field_is_noticed, fields_below
from support.project import Project, pairs
from support.runs import same_weights, train

OWN = """
import dataclasses, json, os, torch, transformers, trl
from trl import GRPOTrainer, SFTTrainer


def note(**values):
    with open(os.environ["NOTES"], "a") as file:
        print(json.dumps(values), file=file)


@dataclasses.dataclass
class ScaledConfig(trl.SFTConfig):
    offset: float = 0.0


def summed(outputs, labels, num_items_in_batch=None, smoothing=0.0):
    logits, labels = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return torch.nn.functional.cross_entropy(logits, labels, label_smoothing=smoothing)


class Scaled(SFTTrainer):
    def __init__(self, *args, scale, **kwargs):
        super().__init__(*args, **kwargs)
        self.scale = scale

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        return self.scale * self.compute_loss_func(model(**inputs), labels) + self.args.offset


class Twice(SFTTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = (self.compute_loss(model, dict(inputs)) + self.compute_loss(model, dict(inputs))) / 2
        self.accelerator.backward(loss)
        return loss.detach()

    def create_optimizer(self, *args, **kwargs):
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=10 * self.args.learning_rate)
        return self.optimizer


class OwnStep(GRPOTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        loss = self._compute_loss(model, self._prepare_inputs(inputs))
        self._step += 1
        self.accelerator.backward(loss)
        return loss.detach()


class OwnAdvantages(GRPOTrainer):
    def __init__(self, *args, kind, **kwargs):
        super().__init__(*args, **kwargs)
        self.kind = kind

    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        odd = (batch["completion_ids"] % 2).float().mean(dim=1)
        kinds = {"zero": 0 * odd, "odd": odd - odd.mean(), "baseline": 0 * odd + 0.5, "same": batch["advantages"]}
        kinds["rank"] = 0 * odd + self.accelerator.process_index
        return batch | {"advantages": kinds[self.kind]}


class Hidden(GRPOTrainer):
    def _prepare_inputs(self, inputs):
        return {"packed": super()._prepare_inputs(inputs)}

    def compute_loss(self, model, inputs, **kwargs):
        return super().compute_loss(model, inputs["packed"], **kwargs)


class Clashing(GRPOTrainer):
    def make_rollout(self, rows): ...


class Narrow(GRPOTrainer):
    def __init__(self, model, args, train_dataset): ...


class Freeze(transformers.TrainerCallback):
    def __init__(self, trainer, word):
        self.trainer, self.word = trainer, word

    def on_init_end(self, args, state, control, **kwargs):
        note(init=self.word)

    def on_step_end(self, args, state, control, **kwargs):
        note(step=self.trainer.state.global_step)
        control.should_save = state.global_step == 1


class Enough(transformers.TrainerCallback):
    def on_log(self, args, state, control, **kwargs):
        control.should_training_stop = True


class Plain: ...


Alias = Plain
"""
TWO = {"train.steps": 2}


@pytest.fixture(scope="module")
def own(tmp_path_factory, tiny_model):
    project = Project.create(tmp_path_factory.mktemp("own") / "project", tiny_model)
    project.write("own.py", OWN)
    return project


@pytest.fixture(scope="module")
def plain(own):
    return {method: train(own.spec(method, TWO, name=f"plain-{method}.yaml")) for method in ("sft", "grpo")}


def run_of(own, method, symbol, changes=None, name=None, **args):
    changes = TWO | {"trainer": {"function": f"own.py:{symbol}", "args": args}} | (changes or {})
    return train(own.spec(method, changes, name=f"{name or symbol}.yaml"), env={"NOTES": own / "notes.jsonl"})


def counts(run):
    return [(step.signal, step.tokens, step.effective) for step in run.record.steps]


def test_a_loss_with_its_own_arguments_config_and_callback(own, plain):
    changes = {
        "trainer.config": {"function": "own.py:ScaledConfig", "args": {"offset": 100.0}},
        "trainer.functions.compute_loss_func": {"function": "own.py:summed", "args": {"smoothing": 0.0}},
        "callbacks": [{"function": "own.py:Freeze", "args": {"word": "hello"}}],
    }
    run = run_of(own, "sft", "Scaled", changes, scale=3)
    assert run.verified().findings("warn", "signal-countable") == []
    assert run.record.steps[0].loss == pytest.approx(3 * plain["sft"].record.steps[0].loss + 100, rel=1e-5)
    assert counts(run) == counts(plain["sft"])
    notes = [json.loads(line) for line in (own / "notes.jsonl").read_text().splitlines()]
    assert notes == [{"init": "hello"}, {"step": 1}, {"step": 2}]
    assert [event["step"] for event in run.record.events("checkpoint")] == [1]
    assert fields_below("trainer", "callbacks") <= assert_every_field_is_noticed(run)


def test_a_step_that_computes_the_loss_twice_counts_each_token_once(own, plain):
    run = run_of(own, "sft", "Twice")
    run.verified()
    assert counts(run) == counts(plain["sft"])
    assert {"train.optimizer", "train.learning_rate"} <= set(run.record.last("begin")["declared"])


def test_a_step_that_never_calls_compute_loss(own, plain):
    run = run_of(own, "grpo", "OwnStep")
    assert counts(run) == counts(plain["grpo"]), run.log
    assert same_weights(run.folder / "model", plain["grpo"].folder / "model")


@pytest.mark.parametrize(
    ("kind", "reward", "effective", "warns"),
    [
        ("zero", {"function": "rewards.py:odd"}, False, False),
        ("odd", {"function": "rewards.py:constant"}, True, False),
        ("same", {"function": "rewards.py:constant", "args": {"value": 0.35}}, False, False),
        ("baseline", {"function": "rewards.py:constant"}, True, True),
    ],
)
def test_the_signal_follows_the_advantages_of_the_subclass(own, kind, reward, effective, warns):
    changes = {"grpo.rewards": [reward], "train.steps": 1, "train.weight_decay": 0.1}
    run = run_of(own, "grpo", "OwnAdvantages", changes, name=kind, kind=kind)
    (step,) = run.record.steps
    assert (step.effective, step.signal) == (effective, step.tokens if effective else 0)
    assert bool(run.verify().findings("warn", "signal-countable")) == warns


def test_a_trainer_that_hides_its_batches_is_not_called_good(own):
    run = run_of(own, "grpo", "Hidden")
    for result in (run.verify(), expspec("audit", run.folder, "--json")):
        assert result.json["verdict"] == "unverified"
        assert len(result.findings("unverified", "signal-countable")) == 1


def test_a_callback_may_end_the_run(own):
    own.rows("held.jsonl", pairs(40)[32:])
    changes = {"callbacks": [{"function": "own.py:Enough"}], "data.eval.path": "held.jsonl"}
    run = train(own.spec("sft", changes, name="enough.yaml"))
    (warning,) = run.verified().findings("warn", "job-completes")
    assert [event["step"] for event in run.record.events("evaluation")] == [0, 1]
    assert warning["message"] == "`Enough` ended the run at step 1 of 4."


@pytest.mark.slow
def test_a_group_that_spans_two_ranks_is_judged_whole(own):
    changes = {"grpo.rewards": [{"function": "rewards.py:constant"}], "target.devices_per_node": 2}
    changes |= {"grpo.group_size": 2, "grpo.prompts_per_rollout": 1, "train.steps": 1}
    (step,) = run_of(own, "grpo", "OwnAdvantages", changes, name="ranks", kind="rank").record.steps
    assert step.effective and step.signal == step.tokens


def test_mixins_wrap_the_class(own):
    run = run_of(own, "grpo", "OwnAdvantages", {"grpo.dynamic_sampling": {}}, name="mixed", kind="same")
    assert run.verified().json["updates"]["effective"] == 2


@pytest.mark.parametrize(
    ("symbol", "changes", "said"),
    [
        ("Alias", {}, "`Alias` must be a subclass of trl.GRPOTrainer, and has no base class."),
        ("OwnAdvantages", {}, "`OwnAdvantages` needs the argument `kind`."),
        ("Hidden", {"trainer.args.kidn": 1}, "`Hidden` takes no argument `kidn`."),
        ("Narrow", {}, "`Narrow` takes no argument `reward_funcs`, which this spec needs."),
        ("Clashing", {"grpo.dynamic_sampling": {}}, "`Clashing` defines `make_rollout`, and so does"),
    ],
)
def test_the_job_refuses_what_the_source_does_not_show(own, symbol, changes, said):
    (failure,) = run_of(own, "grpo", symbol, changes, name=f"refused-{symbol}").verify().findings("fail")
    assert failure["rule"] == "own-class-fits" and failure["message"].startswith(said)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"trainer.function": "own.py:Scaled"}, "subclass of trl.GRPOTrainer, and derives from SFTTrainer"),
        ({"trainer.function": "own.py:Freeze"}, "derives from TrainerCallback"),
        ({"trainer.function": "own.py:note"}, "is a function"),
        ({"callbacks": [{"function": "own.py:Plain"}]}, "transformers.TrainerCallback, and has no base class"),
        ({"trainer": {"function": "own.py:Hidden", "args": {"reward_funcs": 1}}}, "is set by the spec"),
        ({"trainer": {"function": "own.py:Hidden", "config": {"function": "own.py:ScaledConfig"}}}, "trl.GRPOConfig"),
    ],
)
def test_validate_refuses_a_class_of_the_wrong_kind(own, changes, said):
    (failure,) = own.validate("grpo", changes).findings("fail", "own-class-fits")
    assert said in failure["message"]


def test_validate_accepts_trls_own_class_and_refuses_a_field_of_its_config(own):
    assert own.validate("grpo", {"trainer.function": "own.py:GRPOTrainer"}).code == 0
    trainer = {"function": "own.py:Scaled", "config": {"function": "own.py:ScaledConfig", "args": {"max_length": 1}}}
    (failure,) = own.validate("sft", {"trainer": trainer}).findings("fail")
    assert failure["fix"] == "Use `sft.max_tokens`."
