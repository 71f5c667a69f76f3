"""Importing a recipe in the working directory, and reading what came of it."""

from pathlib import Path

import yaml

from expspec.sources.row_template import RowTemplate
from expspec.spec.loader import load
from support.cli import expspec


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content if isinstance(content, str) else yaml.safe_dump(content, sort_keys=False))
    return name


def run(recipe, *flags, name="recipe.yaml"):
    return expspec("import", write(name, recipe), "--out", "spec.yaml", "--json", *flags)


def imported(recipe, *flags, name="recipe.yaml"):
    """The spec, the reason for each dropped key, and the text of the warnings."""
    Path("spec.yaml").unlink(missing_ok=True)
    result = run(recipe, *flags, name=name)
    assert result.code == 0, result.text
    assert [key for key in result.json["keys"] if bool(key["field"]) == bool(key["reason"])] == []
    reasons = {key["key"]: key["reason"] for key in result.json["keys"] if key["reason"]}
    return load("spec.yaml").spec, reasons, " ".join(f"{f['message']} {f['fix']}" for f in result.findings("warn"))


def refusal(recipe, *flags, name="recipe.yaml"):
    """The messages with which a recipe is refused."""
    result = run(recipe, *flags, name=name)
    assert (result.code, Path("spec.yaml").exists()) == (1, False), result.text
    return " ".join(finding["message"] for finding in result.findings("fail"))


def values(*fields):
    entries = load("spec.yaml").entries
    return [entries[field].value for field in fields]


def shaped(source, **row):
    """The columns that a source's template makes of a row."""
    result = RowTemplate(source.template, "template").applied(row)
    return {name: result[name] for name in source.template}


def turns(*texts, first="user"):
    roles = ["system", "user", "assistant"][["system", "user", "assistant"].index(first) :]
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
