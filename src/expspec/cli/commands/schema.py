from expspec.core.jsonio import dumps


def command() -> None:
    """Print the JSON Schema of a spec, which gives editors completion and hover text.

    \b
    Example:
      expspec schema > expspec.schema.json
    """
    from expspec.spec.schema import json_schema

    print(dumps(json_schema(), indent=2))
