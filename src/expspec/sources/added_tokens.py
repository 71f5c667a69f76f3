"""The added tokens of a saved tokenizer, read without transformers."""

from pathlib import Path

from expspec.core.errors import RuleViolation
from expspec.weights.folder import read_json


def added_tokens(folder: Path) -> list[str] | None:
    """The added tokens, in the order of their ids. None if the folder has no tokenizer that lists them."""
    try:
        if (file := folder / "tokenizer.json").is_file():
            by_id = {int(token["id"]): token for token in read_json(file)["added_tokens"]}
        else:
            listed = read_json(folder / "tokenizer_config.json")["added_tokens_decoder"]
            by_id = {int(number): token for number, token in listed.items()}
        return [str(by_id[number]["content"]) for number in sorted(by_id)]
    except (RuleViolation, OSError, LookupError, TypeError, ValueError, AttributeError):
        return None
