"""Checking that a saved model stops generating where it was trained to end its turn."""

from collections.abc import Iterator
from pathlib import Path

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import join_words
from expspec.weights.folder import is_adapter
from expspec.weights.stop_tokens import GENERATION_CONFIG, TOKENIZER_CONFIG, end_of_turn, generation_config, stop_ids

STOPS = Rule(
    "export-stops-at-end-of-turn",
    reason="A model that was trained to end its turn with a token that is not among its stop tokens goes on generating "
    "until the length limit.",
    fix=f"Add the token's id to eos_token_id in {GENERATION_CONFIG}.",
)


def check_stop_tokens(folder: Path, base: Path | None) -> Iterator[Finding]:
    """Warn if none of the tokens that end a turn is a stop token. An adapter takes what it lacks from its base."""
    is_whole = not is_adapter(folder) and (folder / TOKENIZER_CONFIG).is_file()
    folders = (folder,) if base is None or is_whole else (folder, base)
    settings = generation_config(*folders)
    if not settings or not (ends := end_of_turn(*folders)):
        return
    stops = stop_ids(settings)
    if stop := next((token for token, number in ends.items() if number in stops), None):
        yield STOPS.ok(f"Generation stops at {stop}, which ends a turn.")
        return
    token, number = [*ends.items()][-1]
    instead = f"stops only at {join_words(stops, 'and', 4)}" if stops else "has no stop token"
    fix = f"Set eos_token_id to {[*stops, number]} in {GENERATION_CONFIG}, or pass that to generate()."
    yield STOPS.warn(
        f"A turn ends with {token} (id {number}), and the generation config {instead}.",
        fix=f"{fix} `expspec merge` adds it." if is_adapter(folder) else fix,
        expected=number,
        observed=stops,
    )
