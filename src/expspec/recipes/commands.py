"""Finding the training command in a shell script, and reading its arguments."""

import json
import re
from pathlib import Path
from typing import Any

from expspec.core.errors import ExpspecError, RuleViolation
from expspec.core.secrets import redact_text
from expspec.core.text import decode, display_path, join_words
from expspec.recipes.recipe import AXOLOTL, IMPORTABLE, LLAMA_FACTORY, SWIFT, TRL, Command, Recipe, node_of
from expspec.recipes.shell import UNKNOWN, Statement, Word, statements
from expspec.spec.tree import MAX_BYTES, Document, Node, Place

_SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_MEGATRON = "Megatron-SWIFT"
_PROGRAMS = {
    "swift": (SWIFT, ("sft", "rlhf", "pt")),
    "megatron": (_MEGATRON, ("sft", "rlhf", "pt")),
    "llamafactory-cli": (LLAMA_FACTORY, ("train",)),
    "lmf": (LLAMA_FACTORY, ("train",)),
    "axolotl": (AXOLOTL, ("train",)),
    "trl": (TRL, ("sft", "grpo", "dpo", "kto", "rloo", "reward")),
}
# What these say never changes the training, so they may come from the script's arguments or from other programs.
_INCIDENTAL = re.compile(r"(output|logging|cache)_dir|run_name|.*(_port|_host|_token|_url)|(wandb|swanlab|hub)_.*")


def is_script(path: Path) -> bool:
    if path.suffix.lower() in (*_SCRIPT_SUFFIXES, *_CONFIG_SUFFIXES) or not path.is_file():
        return path.suffix.lower() in _SCRIPT_SUFFIXES
    with path.open("rb") as file:
        return bool(re.search(rb"\A#!|\bswift (sft|rlhf)\b|\bllamafactory-cli train\b", file.read(MAX_BYTES)))


def read_command(path: Path) -> Command:
    """The script's one training command. Raises RuleViolation if it has none or several, or one that is not known."""
    try:
        with path.open("rb") as file:
            document = Document(path, decode(file.read(MAX_BYTES)))
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8 text")
        raise ExpspecError(f"Cannot read {display_path(path)}: {cause}.", file=display_path(path)) from None
    found: list[tuple[Statement, str, str | None, int]] = []
    for statement in statements(document.text):
        first = statement.words[0]
        if first.text.startswith("--") and found:
            fix = "End the line before it with a backslash, with no space or comment after that."
            raise _refusal(
                path, first, "This argument is cut off from its command, and the shell would not pass it.", fix
            )
        if program := _program(statement):
            found.append((statement, *program))
    if not found:
        message = (
            "The script has no `swift sft`, `swift rlhf`, `llamafactory-cli train`, `axolotl train` or `trl` command."
        )
        raise _refusal(path, None, message, "Import the YAML recipe that it passes to its own program.")
    statement, tool, action, start = found[0]
    if len(found) > 1:
        lines = join_words((each.words[index - 1].line + 1 for each, _, _, index in found), "and")
        message = f"The script has training commands on lines {lines}, and a spec is one experiment."
        raise _refusal(path, statement.words[0], message, "Keep one of them in a copy of the script, and import that.")
    if tool == _MEGATRON:
        message = f"The command trains with {tool}, which expspec does not support."
        raise _refusal(path, statement.words[start - 1], message, "Import a `swift sft` or `swift rlhf` command.")
    config, arguments = _arguments(document, statement.words[start:])
    variables = {name: None if UNKNOWN in value else value for name, value in statement.variables.items()}
    return Command(tool, action, config, arguments, variables, [word.text for word in statement.words[:start]])


def _program(statement: Statement) -> tuple[str, str | None, int] | None:
    """The tool, its subcommand, and the index of the first argument."""
    texts = [word.text for word in statement.words]
    for index, text in enumerate(texts if texts[0] not in ("echo", "printf", "pip", "pkill") else ()):
        tool, actions = _PROGRAMS.get(text.rpartition("/")[2], ("", ()))
        if texts[index + 1 : index + 2] and texts[index + 1] in actions:
            return tool, texts[index + 1], index + 2
        if module := re.search(r"swift[/.]cli[/.](_megatron[/.])?(sft|rlhf|pt)(\.py)?$", text):
            return _MEGATRON if module[1] else SWIFT, module[2], index + 1
        if text == "axolotl.cli.train":
            return AXOLOTL, None, index + 1
        if text.endswith(".py") and {"--stage", "--finetuning_type"} <= set(texts[index:]):
            return LLAMA_FACTORY, None, index + 1
    return None


def _arguments(document: Document, words: list[Word]) -> tuple[str | None, dict[str, Node]]:
    """The config file, and each `--name value…`, `--name=value` or `name=value`."""
    config, given = None, dict[str, tuple[Word, list[str]]]()
    values: list[str] | None = None
    for word in words:
        flag = re.fullmatch(r"--([\w-]+)(?:=(.*))?", word.text, re.DOTALL)
        if setting := flag or (values is None and re.fullmatch(r"(\w+)=(.*)", word.text, re.DOTALL)):
            first = [] if setting[2] is None else [setting[2]]
            given[setting[1].replace("-", "_")] = (word, first)
            values = first if flag else None
        elif UNKNOWN in word.text and values != []:
            raise _unknown(document.path, word, "An argument", word.text)
        elif values is not None:
            values.append(word.text)
        elif config is None and word.text.endswith(_CONFIG_SUFFIXES):
            config = word.text
        elif word.text.strip():
            message = f"`{redact_text(word.text[:80])}` is neither a config file nor the value of an option."
            raise _refusal(document.path, word, message, IMPORTABLE.fix)
    arguments = {}
    for name, (word, texts) in given.items():
        if UNKNOWN in "".join(texts) and not _INCIDENTAL.fullmatch(name):
            raise _unknown(document.path, word, f"`--{name}`", "".join(texts))
        value = (
            None if UNKNOWN in "".join(texts) else _value([text for text in texts if text.strip()] if texts else None)
        )
        arguments[name] = node_of(value, Place(document, word.line, 0, word.line, 0))
    if isinstance(named := arguments.get("config") and arguments["config"].value, str):
        del arguments["config"]
        config = str(named)
    return config, arguments


def _value(texts: list[str] | None) -> Any:
    if texts is None:
        return True
    if len(texts) != 1:
        return texts or None
    try:
        return json.loads(texts[0]) if texts[0].lstrip().startswith("{") else None if texts[0] == "None" else texts[0]
    except (ValueError, RecursionError):
        return texts[0]


def world_size(recipe: Recipe) -> int | None:
    """The number of training processes that the script starts, if it says."""
    command = recipe.command
    if command is None:
        return None
    launcher, variables = " ".join(command.launcher), command.variables
    flag = re.search(r"--(?:nproc[-_]per[-_]node|num[-_]gpus|num[-_]processes)[ =](\S+)", launcher)
    nodes_flag = re.search(r"--(?:nnodes|num[-_]nodes)[ =](\S+)", launcher)
    visible = variables.get("CUDA_VISIBLE_DEVICES") or variables.get("ASCEND_RT_VISIBLE_DEVICES")
    processes: Any = flag[1] if flag else variables.get("NPROC_PER_NODE", "")
    if processes == "" and command.tool == SWIFT and not re.search(r"torchrun|deepspeed|accelerate|srun", launcher):
        processes = 1  # without NPROC_PER_NODE, one process spreads the model over the visible GPUs
    elif processes == "" and visible and command.tool != TRL:
        processes = len(visible.strip(",").split(","))
    nodes: Any = nodes_flag[1] if nodes_flag else variables.get("NNODES", 1)
    if not all(re.fullmatch(r"[1-9]\d{0,3}", str(count)) for count in (processes, nodes)):
        return None
    return int(processes) * int(nodes)


def _unknown(path: Path, word: Word, what: str, text: str) -> RuleViolation:
    source = redact_text(re.split(r"(?<=\w)[^\w\s(){}]|" + UNKNOWN, text.partition(UNKNOWN)[2])[0])
    message = f"{what} comes from `{source}`, whose value is known only when the script runs."
    return _refusal(path, word, message, "Write the value into a copy of the script, and import that.")


def _refusal(path: Path, word: Word | None, message: str, fix: str) -> RuleViolation:
    return RuleViolation(
        IMPORTABLE.fail(message, fix=fix, file=display_path(path), line=word.line + 1 if word else None)
    )
