"""How many sick logs the health rules flag for the right cause, and how many healthy ones they flag at all.

    python benchmarks/health.py INDEX.json [--verbose]

INDEX.json is a list of logs: `name`, `path` (absolute, or relative to the index) and `labels`: either `["healthy"]`
or the log's faults. `reward` may name the functions that a label is about, separated by commas. A sick log counts
if `audit` reports a rule that belongs to one of its labels. A log that cannot be read counts against the rules.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from expspec.core.errors import ExpspecError
from expspec.core.findings import Finding
from expspec.verify.audit import audit

RULES_OF_LABEL = {
    "dead-reward": {"reward-fires", "reward-gives-scores", "reward-keeps-firing"},
    "reward-died": {"reward-keeps-firing"},
    "reward-collapse": {"reward-holds"},
    "entropy-collapse": {"entropy-holds"},
    "entropy-explosion": {"entropy-bounded"},
    "runaway-kl": {"kl-bounded"},
    "mostly-truncated": {"completions-finish"},
    "few-groups-with-signal": {"groups-have-signal", "log-shows-steady-signal", "log-shows-signal"},
    "no-signal": {"log-shows-signal"},
    "dead-tail": {"updates-continue"},
    "stale-sampler": {"sampler-keeps-up"},
    "low-importance-weights": {"importance-weights-near-one"},
    "loss-diverged": {"loss-stable"},
    "loss-at-chance": {"loss-below-chance"},
    "loss-zero": {"loss-above-zero", "log-shows-signal"},
    "held-out-loss-climbs": {"held-out-loss-stable"},
    "margins-stuck": {"margins-grow"},
    "non-finite-gradients": {"gradients-finite", "log-ends-finite"},
    "rate-restarts": {"learning-rate-continues"},
}


def found_labels(log: dict[str, Any], flags: list[Finding]) -> list[str]:
    """The log's labels for which a finding has the right rule and, if both name one, the right reward."""
    rewards = {name.strip() for name in (log.get("reward") or "").split(",")} - {""}
    rules = {flag.rule for flag in flags if not (flag.reward and rewards) or flag.reward in rewards}
    return [label for label in log["labels"] if RULES_OF_LABEL[label] & rules]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("index", type=Path)
    parser.add_argument("--verbose", action="store_true", help="print every finding")
    options = parser.parse_args()
    logs = json.loads(options.index.read_text())
    if unknown := {label for log in logs for label in log["labels"]} - {"healthy", *RULES_OF_LABEL}:
        parser.error(f"unknown labels {sorted(unknown)}; the labels are healthy, {', '.join(RULES_OF_LABEL)}")
    caught, alarms, labels = [], [], []
    for log in logs:
        try:
            findings = audit(options.index.parent / log["path"], log_only=True).findings
            flags = [finding for finding in findings if finding.status in ("warn", "fail")]
        except ExpspecError as error:
            flags = list(error.findings)
        if log["labels"] == ["healthy"]:
            alarms.append(bool(flags))
            result = "FALSE ALARM" if flags else "ok"
        else:
            found = found_labels(log, flags)
            caught.append(bool(found))
            labels += [label in found for label in log["labels"]]
            result = f"ok, {len(found)} of {len(log['labels'])}" if found else "MISSED"
        print(f"{result:<12} {log['name']}  [{', '.join(log['labels'])}]  {' '.join(flag.rule for flag in flags)}")
        for flag in flags if options.verbose else ():
            print(f"{'':<15}{flag.message}")
    print(f"\nsick logs flagged for a right cause: {sum(caught)} of {len(caught)}")
    print(f"their labels found: {sum(labels)} of {len(labels)}")
    print(f"healthy logs flagged for anything: {sum(alarms)} of {len(alarms)}")


if __name__ == "__main__":
    main()
