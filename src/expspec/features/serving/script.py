"""The bundle's serve.sh."""

from collections.abc import Sequence

from expspec.bundle.templating import render, shell
from expspec.features.serving import commands
from expspec.plan.plan import Plan


def bundle_files(plan: Plan) -> dict[str, bytes]:
    spec, serve = plan.spec, plan.spec.serve
    assert serve is not None, "the feature is loaded only for a spec with `serve`"
    words = commands.server_words(spec, serve)
    script = render(
        "serve.sh",
        version=plan.version,
        separate=commands.is_separate(spec, serve),
        merged=spec.lora is not None and not commands.is_separate(spec, serve),
        name=commands.served_name(spec) if "name" in commands.placeholders([*words, *serve.proxy]) else None,
        host=commands.HOST if serve.proxy or "host" in commands.placeholders(words) else None,
        port=serve.port or commands.PORT,
        environment=commands.server_environment(spec, serve),
        server=[_line(line, "inner_port" if serve.proxy else "port") for line in commands.server_lines(spec, serve)],
        proxy=_line(serve.proxy, "port"),
    )
    return {"serve.sh": script}


def _line(words: Sequence[str], port: str) -> str:
    return " ".join(_word(word, port) for word in words)


def _word(word: str, port: str) -> str:
    """Quote one bash word, in which each placeholder becomes a variable and the rest stays text."""
    parts = commands.PLACEHOLDER.split(word)
    quoted = (
        f'"${port if part == "port" else part}"' if index % 2 else shell(part)
        for index, part in enumerate(parts)
        if part
    )
    return "".join(quoted) or "''"
