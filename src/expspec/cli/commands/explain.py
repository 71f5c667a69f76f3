import textwrap
from typing import Annotated

import typer

from expspec.cli.output import Json
from expspec.core.errors import ExpspecError
from expspec.core.jsonio import dumps
from expspec.core.text import closest


def command(
    rule: Annotated[str | None, typer.Argument(help="A rule's id. Without one, all ids are listed.")] = None,
    as_json: Json = False,
) -> None:
    """Say why a rule exists and how to satisfy it.

    \b
    Example:
      expspec explain batch-splits-evenly
    """
    from expspec.report.catalogue import all_rules

    rules = all_rules()
    if rule is None:
        print(dumps({"rules": list(rules)}, indent=2) if as_json else "\n".join(rules))
    elif (found := rules.get(rule.lower())) is None:
        match = closest(rule, rules)
        fix = f"Did you mean `{match}`?" if match else "`expspec explain` lists them all."
        raise ExpspecError(f"There is no rule `{rule}`.", fix=fix)
    elif as_json:
        print(dumps({"rule": found.id, "reason": found.reason, "fix": found.fix}, indent=2))
    else:
        print(found.id, textwrap.fill(f"Why: {found.reason}", 100), textwrap.fill(f"Fix: {found.fix}", 100), sep="\n\n")
