"""The rule on a probe that samples from a server. The command and the job both apply it."""

from expspec.core.rules import Rule

SERVER_MATCHES = Rule(
    "probe-server-matches",
    reason="A server's samples predict the run only if it has the spec's starting weights and sampling settings.",
    fix="Serve the spec's starting model, or probe without `--server`.",
)
