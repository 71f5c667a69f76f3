"""Validation of environments and reward shaping: required methods, and unsupported combinations."""

import ast
from collections.abc import Iterator, Mapping
from pathlib import Path

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import pluralize
from expspec.plan.context import ValidationContext, check
from expspec.plan.rules.settings import SETTINGS_AGREE
from expspec.plan.steps import source_rows
from expspec.plan.trl_release import GENERATION_HOOKS, require_trl
from expspec.plan.vllm import sampling_filters
from expspec.sources.datasets import training_fields
from expspec.spec.environment import Environment
from expspec.spec.grpo import Grpo
from expspec.spec.model import Spec

FIELD = "grpo.environment"
TOOLS = "grpo.tools"
TOOL_FIX = "Fix the error in the tool. The record's `episodes` events list every error."

FOLLOWS_PROTOCOL = Rule(
    "environment-follows-protocol",
    reason="With `protocol: steps` a class has `reset(seed, options)` and `step(action)`; shaping needs its "
    "`potential()`, and `coordinates` a `to_pixels` parameter of `step`. With `tools` it has `reset` and tools.",
    fix="Add what the message names to the class, or remove the setting that needs it.",
)
POOL_HOLDS = Rule(
    "enough-valid-tasks",
    reason="Every task is tried before training. Silently dropping invalid tasks would change the experiment.",
    fix="Fix the tasks that the record's `pool` event lists, or change `grpo.environment.pool`.",
)
ENVIRONMENT_WORKS = Rule(
    "environment-works",
    reason="An episode in which the environment raised gives no training signal, and TRL passes a tool's exception to"
    " the model as text. So a run with a broken environment would still finish.",
    fix="Fix the error in the environment. The record's `episodes` events list every error.",
)
SEEN_AS_TRAINED = Rule(
    "turns-trained-as-seen",
    reason="Each action must be trained on with exactly the tokens and images that it was sampled from.",
    fix="Use a chat template and a processor that give the same tokens each time, with no date or random crop.",
)
SHAPING_TEACHES = Rule(
    "shaping-gives-credit",
    reason="Over an episode, γΦ(s′) − Φ(s) adds up to γᵀΦ(end) − Φ(start). With credit per episode only the end "
    "matters, and with the last potential at 0 nothing does, since a group's episodes share their start.",
    fix="Set `credit: step` to reward each step's progress, or `emit: end` to say that only the end is meant.",
)

Methods = Mapping[str, frozenset[str] | None]
"""A class's methods, each with the names of its parameters, or None where it takes any keyword."""


def protocol_findings(grpo: Grpo, methods: Methods) -> Iterator[Finding]:
    """Check an environment's methods. `validate` reads them from the source, and the job from the class."""
    section = grpo.environment
    assert section is not None
    name = f"`{section.symbol}`"

    def lacks(method: str, keyword: str) -> bool:
        parameters = methods.get(method, frozenset())
        return parameters is not None and keyword not in parameters

    if "reset" not in methods:
        yield FOLLOWS_PROTOCOL.fail(f"{name} has no method `reset`.", field=FIELD)
        return
    given = dict.fromkeys(section.args, "args") | dict.fromkeys(section.data, "data")
    given |= {} if section.prompt_profile is None else {"prompt_profile": "prompt_profile"}
    for keyword, field in given.items():
        if lacks("__init__", keyword):
            yield FOLLOWS_PROTOCOL.fail(f"{name} takes no argument `{keyword}`.", field=f"{FIELD}.{field}")
    if section.protocol == "tools":
        if not any(method not in ("reset", "get_reward") and not method.startswith("_") for method in methods):
            yield FOLLOWS_PROTOCOL.fail(f"{name} has no public method that could be a tool.", field=FIELD)
        if "get_reward" not in methods and (section.weight != 1 or not any(r.weight for r in grpo.rewards)):
            fix = "Add `get_reward`, or leave `weight` out and reward it through `grpo.rewards`."
            yield FOLLOWS_PROTOCOL.fail(f"{name} has no `get_reward`, so it gives no reward.", fix=fix, field=FIELD)
        return
    if "step" not in methods:
        fix = "Add it or, for one of TRL's own environments, set `protocol: tools`."
        yield FOLLOWS_PROTOCOL.fail(f"{name} has no method `step`.", fix=fix, field=FIELD)
    elif section.coordinates and lacks("step", "to_pixels"):
        message = f"`step` of {name} takes no `to_pixels`, so it cannot convert a point to pixels."
        yield FOLLOWS_PROTOCOL.fail(message, field=f"{FIELD}.coordinates")
    if lacks("reset", "seed") or lacks("reset", "options"):
        yield FOLLOWS_PROTOCOL.fail(f"`reset` of {name} must take `seed` and `options`, the task.", field=FIELD)
    if grpo.shaping and "potential" not in methods:
        yield FOLLOWS_PROTOCOL.fail(f"{name} has no method `potential`, which shaping needs.", field="grpo.shaping")


@check
def environment_follows_protocol(context: ValidationContext) -> Iterator[Finding]:
    grpo, facts = context.spec.grpo, context.inputs.functions.get(FIELD)
    if grpo is None or grpo.environment is None:
        return
    methods = _declared_methods(facts.file, grpo.environment.symbol) if facts else None
    if methods is None:
        yield FOLLOWS_PROTOCOL.deferred("The job checks the environment's methods at its start.", field=FIELD)
    else:
        yield from protocol_findings(grpo, methods)


@check
def environment_settings_agree(context: ValidationContext) -> Iterator[Finding]:
    grpo = context.spec.grpo
    if grpo is None or grpo.environment is None:
        if grpo and grpo.shaping:
            yield SETTINGS_AGREE.fail("Shaping needs an environment with a potential.", field="grpo.shaping")
        return
    yield from require_trl(context.spec, GENERATION_HOOKS, FIELD)
    section = grpo.environment
    keywords = [*section.args, *section.data, *(["prompt_profile"] if section.prompt_profile is not None else [])]
    if twice := sorted({keyword for keyword in keywords if keywords.count(keyword) > 1}):
        yield SETTINGS_AGREE.fail(f"The environment would get `{twice[0]}` twice.", field=f"{FIELD}.args")
    for field, part in zip(training_fields(context.spec), context.spec.data.train, strict=True):
        if part.weight is not None:
            message = "`weight` repeats rows, but a pool counts each task once. Use `data.sampling.prior` instead."
            yield SETTINGS_AGREE.fail(message, field=f"{field}.weight")
    conflicts = _tool_conflicts(context, grpo) if section.protocol == "tools" else _step_conflicts(context, grpo)
    for field, message in conflicts.items():
        yield SETTINGS_AGREE.fail(message, field=field)


def _tool_conflicts(context: ValidationContext, grpo: Grpo) -> dict[str, str]:
    conflicts = {}
    for name in ("history", "order", "coordinates"):
        if getattr(grpo.environment, name) != Environment.model_fields[name].default:
            conflicts[f"{FIELD}.{name}"] = (
                f"`{name}` needs `protocol: steps`; TRL builds the messages for tools itself."
            )
    if grpo.shaping:
        conflicts["grpo.shaping"] = (
            "Shaping needs `protocol: steps`; TRL would offer `potential` to the model as a tool."
        )
    if message := sharded_tool_loop(context.spec):
        conflicts["target.strategy"] = message
    return conflicts


def sharded_tool_loop(spec: Spec) -> str | None:
    """Why TRL's tool loop would hang on this target, if it would."""
    if spec.target.strategy not in ("fsdp2", "zero3") or spec.target.vllm is not None:
        return None
    return (
        f"Under `{spec.target.strategy}` all ranks must generate equally often, and TRL's tool loop does not ensure "
        "that. It needs `ddp`, `zero2` or `target.vllm`."
    )


def _step_conflicts(context: ValidationContext, grpo: Grpo) -> dict[str, str]:
    trl, conflicts = context.spec.trl, {}
    if trl.get("eval_strategy", "no") != "no":
        conflicts["trl.eval_strategy"] = "Held-out episodes are run by `eval`, not by TRL's own evaluation."
    if context.spec.target.vllm:
        message = "With vLLM and an environment, sampling cannot be filtered: the loss would not apply the filter."
        conflicts |= dict.fromkeys(sampling_filters(context.spec), message)
    if grpo.shaping and grpo.shaping.credit == "step":
        whole = {
            "grpo.loss_type": grpo.loss_type == "vespo",
            "trl.off_policy_mask_threshold": trl.get("off_policy_mask_threshold") is not None,
            "trl.multi_objective_aggregation": trl.get("multi_objective_aggregation") == "normalize_then_sum",
        }
        message = "This needs one advantage for each episode, and `credit: step` gives one for each turn."
        conflicts |= {field: message for field, is_set in whole.items() if is_set}
    return conflicts


@check
def pool_has_enough_tasks(context: ValidationContext) -> Iterator[Finding]:
    if (grpo := context.spec.grpo) is None or grpo.environment is None:
        return
    rows, pool = source_rows(context.spec, context.inputs), grpo.environment.pool
    listed_tasks = pool.requested if rows is None else sum(rows)
    if pool.requested is not None and listed_tasks != pool.requested:
        message = f"The contract requests {pluralize(pool.requested, 'task')}, and the data lists {listed_tasks:,}."
        details = {"expected": pool.requested, "observed": listed_tasks, "field": f"{FIELD}.pool.requested"}
        yield POOL_HOLDS.fail(message, fix="Correct the data, or `requested`.", **details)
    elif listed_tasks is not None and (pool.min_valid or 0) > listed_tasks:
        message = f"{pool.min_valid:,} tasks must be valid, and the pool has only {listed_tasks:,}."
        yield POOL_HOLDS.fail(message, fix="Lower `min_valid`, or add tasks.", field=f"{FIELD}.pool.min_valid")
    else:
        yield POOL_HOLDS.deferred("The job tries each task at its start.", field=f"{FIELD}.pool")


@check
def shaping_gives_credit(context: ValidationContext) -> Iterator[Finding]:
    if (grpo := context.spec.grpo) is None or (shaping := grpo.shaping) is None or grpo.environment is None:
        return
    total = "Φ(end) − Φ(start)" if shaping.gamma == 1 else "γᵀΦ(end) − Φ(start)"
    by_step = shaping.credit == "step" and shaping.emit == "deltas"
    if shaping.weight == 0:
        fix = "Give it a weight, or remove `shaping`."
        yield SHAPING_TEACHES.warn("At weight 0 the shaping is only recorded.", fix=fix, field="grpo.shaping.weight")
    elif shaping.last_potential == "zero" and not by_step:
        alone = not grpo.environment.weight and not any(reward.weight for reward in grpo.rewards)
        message = "With the last potential at 0, every episode of a group gets −Φ(start): the shaping cancels out."
        details = {"fix": "Set `last_potential: keep`.", "field": "grpo.shaping.last_potential"}
        yield SHAPING_TEACHES.finding("fail" if alone else "warn", message, **details)
    elif shaping.emit == "deltas" and not by_step:
        message = (
            f"Summed over an episode, the deltas are {total}. They give no credit per step, and no signal to a "
            "group whose episodes end with the same potential."
        )
        yield SHAPING_TEACHES.warn(message, field="grpo.shaping.credit")
    else:
        credited = "Each step is credited with the progress from it onwards" if by_step else f"Episodes earn {total}"
        yield SHAPING_TEACHES.ok(f"{credited}.", field="grpo.shaping")


def _declared_methods(file: Path, name: str) -> Methods | None:
    """Read a class's methods from its source. None if a base class, decorator or factory may add others."""
    classes = [node for node in ast.parse(file.read_bytes()).body if isinstance(node, ast.ClassDef)]
    node = next((node for node in reversed(classes) if node.name == name), None)
    if node is None or node.bases or node.keywords or node.decorator_list:
        return None
    methods: dict[str, frozenset[str] | None] = {}
    for member in node.body:
        if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
            names = frozenset(argument.arg for argument in (*member.args.args, *member.args.kwonlyargs))
            methods[member.name] = None if member.args.kwarg or member.decorator_list else names
        elif isinstance(member, ast.Assign):
            methods |= {target.id: None for target in member.targets if isinstance(target, ast.Name)}
        elif not isinstance(member, ast.Expr | ast.AnnAssign | ast.Pass):
            return None
    return methods
