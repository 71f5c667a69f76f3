"""Adding the spec's `prompt` to a row, for both `validate` and the job."""

from expspec.sources.rows import Row


def with_system_prompt(row: Row, prompt: str, method: str) -> Row:
    """Put the system prompt first. A plain-text row is converted to a conversation for that."""
    row = dict(row)
    if method == "grpo" and row.get("prompt") is None:  # with an environment, the prompt is optional
        row["prompt"] = ""
    for column, role in {"prompt": "user", **({"completion": "assistant"} if method == "sft" else {})}.items():
        if isinstance(row.get(column), str):
            row[column] = [{"role": role, "content": row[column]}]
    column = "messages" if method == "sft" and row.get("completion") is None and row.get("messages") else "prompt"
    in_parts = isinstance(row[column][0].get("content"), list)
    system = {"role": "system", "content": [{"type": "text", "text": prompt}] if in_parts else prompt}
    return row | {column: [system, *row[column]]}
