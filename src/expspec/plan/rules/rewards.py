"""Checks for reward functions that give no signal or cannot be called."""

from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import closest, join_words
from expspec.plan.context import ValidationContext, check
from expspec.sources.datasets import training_fields
from expspec.sources.python import Signature
from expspec.sources.rules import FUNCTION_EXISTS
from expspec.spec import trl_keys
from expspec.spec.grpo import Reward

REWARD_COUNTS = Rule(
    "reward-has-weight",
    reason="Without a reward of nonzero weight all completions get the same reward, so every advantage is 0.",
    fix="Add a reward to `grpo.rewards`, a `grpo.environment` or a teacher, with a weight other than 0.",
)
REWARD_CALLABLE = Rule(
    "reward-callable",
    reason="TRL calls a reward with keywords: `prompts`, `completions`, `completion_ids`, each data column, and more.",
    fix="Write it as `def reward(completions, **kwargs)`, naming only columns that the data has.",
)
REWARD_MODEL_SCORES = Rule(
    "reward-model-scores",
    reason="A model without a trained head for one score still loads as a reward model, with a random head.",
    fix="Use a model that was saved as a sequence classifier with one label, as TRL's RewardTrainer saves it.",
)
NO_TEMPLATE = "The prompts are conversations, and the reward model has no chat template."

FROM_TRAINER = frozenset({"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"})


@check
def reward_has_weight(context: ValidationContext) -> Iterator[Finding]:
    if (grpo := context.spec.grpo) is None:
        return
    sources = {f"grpo.rewards.{index}": reward.weight for index, reward in enumerate(grpo.rewards)}
    for name, source in {"environment": grpo.environment, "shaping": grpo.shaping}.items():
        sources |= {} if source is None else {f"grpo.{name}": source.weight}
    sources |= {f"grpo.teachers.{name}": teacher.weight for name, teacher in grpo.teachers.items()}
    if not sources:
        yield REWARD_COUNTS.fail("GRPO has no source of reward.", field="grpo.rewards")
    elif not any(sources.values()):
        yield REWARD_COUNTS.fail("Every reward has weight 0.", field=f"{next(iter(sources))}.weight")


@check
def rewards_callable(context: ValidationContext) -> Iterator[Finding]:
    for index, reward in enumerate(context.method.rewards):
        field = f"{context.method.name}.rewards.{index}"
        if reward.builtin:
            yield from _builtin(context, field, reward.builtin, reward)
        elif reward.model:
            yield from _model(context, field, reward)
        elif (facts := context.inputs.functions.get(field)) and facts.signature:
            yield from _custom(context, field, reward, facts.signature)


def _custom(context: ValidationContext, field: str, reward: Reward, signature: Signature) -> Iterator[Finding]:
    wanted = [name for name in signature.required if name not in reward.args and name not in FROM_TRAINER]
    if signature.takes_any_keyword:
        yield from _columns(context, field, reward.symbol, wanted)
    elif FROM_TRAINER.intersection(signature.names) or wanted:
        message = f"`{reward.symbol}` takes no `**kwargs`, so TRL's first call of it would raise a TypeError."
        yield REWARD_CALLABLE.fail(message, field=f"{field}.function")
    elif unknown := sorted(reward.args.keys() - set(signature.names)):
        message = f"`{reward.symbol}` has no parameter {join_words(unknown)}."
        yield REWARD_CALLABLE.fail(message, fix="Correct `args`.", field=f"{field}.args")


def _model(context: ValidationContext, reward_field: str, reward: Reward) -> Iterator[Finding]:
    field = f"{reward_field}.model"
    if reward.args:
        yield REWARD_CALLABLE.fail("A reward model takes no `args`.", fix="Remove them.", field=f"{reward_field}.args")
    if (model := context.inputs.models.get(field)) is None:
        yield REWARD_MODEL_SCORES.deferred("The job checks the reward model when it loads it.", field=field)
        return
    classes, names = model.config.get("architectures"), model.config.get("id2label")
    saved_as = str(classes[0]) if isinstance(classes, list) and classes else None
    labels = len(names) if isinstance(names, dict) else model.config.get("num_labels", 1)
    if saved_as and saved_as.endswith(("ForCausalLM", "ForConditionalGeneration", "LMHeadModel", "ForMaskedLM")):
        yield REWARD_MODEL_SCORES.fail(f"This is a {saved_as}, which has no head that gives a score.", field=field)
    elif labels != 1:
        fix = "Use a model with one label, or load this one in a reward class that chooses the label."
        yield REWARD_MODEL_SCORES.fail(
            f"The model has {labels} labels, and a reward is one score.", fix=fix, field=field
        )
    elif model.has_chat_template is False and has_conversations(context):
        fix = "Use a reward model with a chat template, or prompts of plain text."
        yield REWARD_MODEL_SCORES.fail(NO_TEMPLATE, fix=fix, field=field)
    else:
        yield REWARD_MODEL_SCORES.ok("The reward model gives one score.", field=field)


def has_conversations(context: ValidationContext) -> bool | None:
    """Whether the trainer gets its prompts as conversations. None if that is known only in the job."""
    if context.spec.prompt is not None:
        return True
    parts = (context.inputs.data.get(source) for source in training_fields(context.spec))
    kinds = [is_chat for part in parts if part for columns, is_chat in part.shapes if "prompt" in columns]
    return any(kinds) if kinds else None


def _builtin(context: ValidationContext, field: str, name: str, reward: Reward) -> Iterator[Finding]:
    known = trl_keys.table()["rewards"]
    if name not in known:
        match = closest(name, known)
        fix = f"Did you mean `{match}`?" if match else f"It has {join_words(known, 'and')}."
        yield FUNCTION_EXISTS.fail(f"TRL has no reward `{name}`.", fix=fix, field=f"{field}.builtin")
        return
    parameters = known[name]["args"]
    fix = f"Its arguments: {join_words(parameters, 'and') or 'none'}."
    for key, value in reward.args.items():
        try:
            trl_keys.typed(parameters[key], value)
        except KeyError:
            yield REWARD_CALLABLE.fail(f"`{name}` has no argument `{key}`.", fix=fix, field=f"{field}.args.{key}")
        except ValueError as expected:
            yield REWARD_CALLABLE.fail(f"`{key}` must be {expected}.", fix="Change it.", field=f"{field}.args.{key}")
    if missing := [key for key, entry in parameters.items() if entry["required"] and key not in reward.args]:
        yield REWARD_CALLABLE.fail(f"`{name}` needs {join_words(missing, 'and')} in `args`.", fix=fix, field=field)
    yield from _columns(context, field, name, known[name]["columns"])


def _columns(context: ValidationContext, field: str, name: str, wanted: list[str]) -> Iterator[Finding]:
    parts = [context.inputs.data.get(source) for source in training_fields(context.spec)]
    if not all(parts):
        return
    columns = {column for part in parts if part for column in part.columns} - {"prompt", "completion"}
    environment = context.method.environment
    from_environment = (
        {"environments", *(["outcomes"] if environment.protocol == "steps" else [])} if environment else set()
    )
    if missing := [column for column in wanted if column not in columns | from_environment]:
        given = join_words(sorted(columns), "and") or "no column"
        message = f"`{name}` needs {join_words(missing, 'and')}, and the data gives it {given}."
        yield REWARD_CALLABLE.fail(
            message, fix="Rename a column with `columns`, or give a value in `args`.", field=field
        )
