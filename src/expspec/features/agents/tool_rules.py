"""Validation of `grpo.tools`: functions that TRL can describe to the model, and options that allow tool calls."""

import ast
import re
from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.features.agents.rules import TOOLS, sharded_tool_loop
from expspec.plan.conflicts import conflicts
from expspec.plan.context import ValidationContext, check
from expspec.plan.rules.rewards import has_conversations
from expspec.plan.rules.settings import SETTINGS_AGREE
from expspec.plan.trl_release import GENERATION_HOOKS, require_trl
from expspec.sources.python import definition_of
from expspec.spec.pins import Function

TOOL_DESCRIBED = Rule(
    "tool-described",
    reason="The model learns of a tool from a JSON schema, which is built from its type hints and docstring.",
    fix="Give each parameter a type hint, and a line under `Args:` in the docstring.",
)
NEEDS_CONVERSATIONS = "Tool calls are messages of a conversation, and the prompts are plain text."


@check
def tools_fit_the_spec(context: ValidationContext) -> Iterator[Finding]:
    grpo = context.spec.grpo
    if grpo is None or not grpo.tools:
        if grpo and grpo.max_tool_rounds:
            fix = "Remove it. An environment's limit is `grpo.environment.max_steps`."
            yield SETTINGS_AGREE.fail("`max_tool_rounds` needs `grpo.tools`.", fix=fix, field="grpo.max_tool_rounds")
        return
    yield from require_trl(context.spec, GENERATION_HOOKS, TOOLS)
    reasons = {
        "`grpo.environment` has its own tools or actions; make these functions its methods": grpo.environment,
        "teachers score single-turn completions": grpo.teachers,
        "`grpo.dynamic_sampling` replaces only single-turn completions": grpo.dynamic_sampling,
        "`grpo.overlong` would count the tools' responses as the model's tokens": grpo.overlong,
    }
    yield from conflicts(TOOLS, reasons)
    if message := sharded_tool_loop(context.spec):
        yield SETTINGS_AGREE.fail(message, field="target.strategy")
    if has_conversations(context) is False:
        fix = "Write each prompt as a list of messages, or add a system `prompt`."
        yield SETTINGS_AGREE.fail(NEEDS_CONVERSATIONS, fix=fix, field=TOOLS)


@check
def tool_calls_scorable(context: ValidationContext) -> Iterator[Finding]:
    """Held-out rows are answered by transformers, so vLLM does not help a sharded model through the tool loop."""
    spec, grpo = context.spec, context.spec.grpo
    if grpo is None or spec.target.vllm is None or spec.target.strategy not in ("fsdp2", "zero3"):
        return
    scorer = spec.eval.scorer if spec.eval else None
    kind = (scorer.builtin or "function") if scorer else context.method.default_scorer
    uses_tools = grpo.tools or (grpo.environment and grpo.environment.protocol == "tools")
    if uses_tools and spec.data.held_out_fields() and kind not in ("environment", "outside"):
        message = f"Under `{spec.target.strategy}` the job cannot run TRL's tool loop on held-out rows."
        fix = "Use `ddp` or `zero2`, or train without held-out rows and score the model with `expspec eval`."
        yield SETTINGS_AGREE.fail(message, fix=fix, field="target.strategy")


@check
def tools_described(context: ValidationContext) -> Iterator[Finding]:
    tools = context.spec.grpo.tools if context.spec.grpo else ()
    for index, tool in enumerate(tools):
        field = f"{TOOLS}.{index}"
        if any(earlier.symbol == tool.symbol for earlier in tools[:index]):
            message = f"Two tools are named `{tool.symbol}`, so the model could call only one."
            yield TOOL_DESCRIBED.fail(message, fix="Rename or remove one.", field=field)
        facts = context.inputs.functions.get(field)
        node = definition_of(facts.file, tool.symbol) if facts else None
        if isinstance(node, ast.ClassDef):
            fix = "Name a function. For a class whose methods are tools, use `grpo.environment` with `protocol: tools`."
            yield TOOL_DESCRIBED.fail(f"`{tool.symbol}` is a class.", fix=fix, field=field)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and not node.decorator_list:
            yield _described(tool, node, field)
        else:
            yield TOOL_DESCRIBED.deferred(f"The job builds the schema of `{tool.symbol}` at its start.", field=field)


def _described(tool: Function, node: ast.FunctionDef | ast.AsyncFunctionDef, field: str) -> Finding:
    name, docstring = tool.symbol, ast.get_docstring(node)
    parameters = [*node.args.args, *node.args.kwonlyargs]
    if unknown := sorted(tool.args.keys() - {parameter.arg for parameter in parameters}):
        message = f"`{name}` has no parameter `{unknown[0]}`."
        return TOOL_DESCRIBED.fail(message, fix="Correct `args`.", field=f"{field}.args")
    if not docstring:
        return TOOL_DESCRIBED.fail(f"`{name}` has no docstring.", fix="Say in one what the tool does.", field=field)
    for parameter in (parameter for parameter in parameters if parameter.arg not in tool.args):
        if parameter.annotation is None:
            return TOOL_DESCRIBED.fail(f"The parameter `{parameter.arg}` of `{name}` has no type hint.", field=field)
        if not re.search(rf"^\s*{parameter.arg}\b.*:", docstring.partition("Args:")[2], re.MULTILINE):
            return TOOL_DESCRIBED.fail(f"The docstring of `{name}` does not describe `{parameter.arg}`.", field=field)
    return TOOL_DESCRIBED.ok(f"`{name}` has type hints and a docstring.", field=field)
