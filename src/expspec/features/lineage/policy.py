"""Checking a lineage against a `policy`. Used by `validate`, at the job's start, and by `verify`."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from expspec.core.findings import Finding, Status, Table
from expspec.core.rules import Rule
from expspec.core.text import join_words, pluralize
from expspec.record.lineage import ANCESTORS_VERIFIED, VERDICT, Data, Model, Parent
from expspec.spec.lineage import Filter, Policy, RoleFilter

POLICY_HOLDS = Rule(
    "policy-holds",
    reason="`policy` restricts the models and data that a run may descend from, through any number of ancestors.",
    fix="Use models and data that the `policy` allows.",
)
POLICY_DECIDED = Rule(
    "policy-decidable",
    reason="A model with an unknown history, or data with an unknown licence, might be what the policy forbids.",
    fix="Declare the model's `lineage`, or the data's licence or labeller, in the spec.",
)

Links = tuple[Parent, ...]


@dataclass(frozen=True)
class Subject:
    """A run's direct sources, by field. For the `unread` models, only what the spec declares is known so far."""

    parents: Mapping[str, Parent]
    data: Mapping[str, Data]
    unread: Collection[str] = ()

    def models(self) -> Iterator[tuple[str, Links]]:
        for field, parent in self.parents.items():
            yield field, (parent,)
            yield from ((field, (parent, *links)) for links in parent.model.descents())

    def datasets(self) -> Iterator[tuple[str, Links, Data]]:
        yield from ((field, (), data) for field, data in self.data.items())
        yield from ((field, links, data) for field, links in self.models() for data in links[-1].model.data)


def unverified_ancestors(subject: Subject) -> Iterator[Finding]:
    for field, links in subject.models():
        model = links[-1].model
        if model.kind != "run" or (model.verdict == "pass" and not model.purpose):
            continue
        if model.purpose:
            message = f"{_describe_ancestor(links)} a smoke test, whose weights are random."
            yield ANCESTORS_VERIFIED.fail(message, fix="Use the model of a real run.", field=field)
        elif model.verdict is not None:
            outcome = "failed `verify`" if model.verdict == "fail" else "`verify` could not pass for lack of evidence"
            yield ANCESTORS_VERIFIED.fail(
                f"{_describe_ancestor(links)} a run that {outcome}.", field=field, observed=model.verdict
            )
        else:
            then = "merge it again" if len(links) > 1 else f"keep the {VERDICT} that it leaves in `model/` with a copy"
            fix = f"Run `expspec verify` on that run, and {then}."
            yield ANCESTORS_VERIFIED.fail(
                f"{_describe_ancestor(links)} a run that has no verdict.", fix=fix, field=field
            )


def policy_findings(policy: Policy, subject: Subject, undecided: Status) -> list[Finding]:
    """Check a policy. `undecided` is the status to report when the lineage lacks the information to decide."""
    findings = [*_models(policy, subject), *_datasets(policy, subject, undecided), *_gaps(policy, subject, undecided)]
    if findings:
        return list({(finding.field, finding.message): finding for finding in findings}.values())
    models = {links[-1].model.id: links[-1].model for _, links in subject.models()}
    message = f"The policy holds for {pluralize(len(models), 'ancestor')} and all data."
    if declared := dict.fromkeys(model.name for model in models.values() if model.ancestors_declared):
        message += f" The history of {join_words(declared, 'and')} is as declared."
    return [POLICY_HOLDS.ok(message, field="policy")]


def lineage_table(run: Model) -> Table:
    rows = []
    for links in run.descents():
        relation, model = links[-1]
        known = {
            "run": f"{model.method} run, {model.verdict or 'no verdict'}",
            "merge": f"{model.method} merge",
            "outside": "declared" if model.ancestors_declared or relation == "declared" else "history unknown",
        }
        data = ", ".join(dict.fromkeys(item.name for item in model.data))
        rows.append(("· " * (len(links) - 1) + model.name, relation, model.role or "", known[model.kind], data))
    return Table("Lineage", ("model", "as", "role", "known as", "trained on"), rows)


def _models(policy: Policy, subject: Subject) -> Iterator[Finding]:
    for field, links in subject.models():
        model = links[-1].model
        names = [model.name, model.repo, model.repo and f"{model.repo}@{model.revision}", model.sha256]
        # `allow` is skipped for a merge, whose parts are checked, and for an unread model, whose name may differ.
        only_forbid = model.kind == "merge" or (field in subject.unread and len(links) == 1)
        if violation := _violation(policy.ancestors, "ancestors", names, only_forbid):
            yield POLICY_HOLDS.fail(
                f"{_describe_ancestor(links)} a model that {violation}.", field=field, observed=model.name
            )
        if model.role and (violation := _violation(policy.roles, "roles", [model.role])):
            message = f"{_describe_ancestor(links)} a model with the role `{model.role}`, which {violation}."
            yield POLICY_HOLDS.fail(message, field=field, observed=model.role)


def _datasets(policy: Policy, subject: Subject, undecided: Status) -> Iterator[Finding]:
    everything = list(subject.datasets())
    for field, links, data in everything:
        whose = (
            f"{_describe_ancestor(links)} a model trained on {data.name}" if links else f"The run trains on {data.name}"
        )
        names = [data.name, data.revision and f"{data.name}@{data.revision}", data.file, data.sha256]
        if violation := _violation(policy.data, "data", [*names, *_stated(data, "origin", everything)]):
            yield POLICY_HOLDS.fail(f"{whose}, which {violation}.", field=field, observed=data.name)
        for label, wanted in {"licence": policy.licences, "labeller": policy.labellers}.items():
            values = _stated(data, label, everything)
            if _restricts(wanted) and not values:
                where = f"`{field}.lineage.data`, under the name {data.name}" if links else f"`{field}`"
                message = f"{whose}, whose {label} is unknown, so `policy.{label}s` cannot be decided."
                yield POLICY_DECIDED.finding(undecided, message, fix=f"Give its `{label}` in {where}.", field=field)
            for value in values:
                if violation := _violation(wanted, f"{label}s", [value]):
                    yield POLICY_HOLDS.fail(
                        f"{whose}, whose {label}, {value}, {violation}.", field=field, observed=value
                    )


def _stated(data: Data, label: str, everything: Sequence[tuple[str, Links, Data]]) -> list[str]:
    """A dataset's licence, labeller or origin. If it has none, use entries with the same hash or declared name."""
    if own := getattr(data, label):
        return [own]
    pinned = [other for *_, other in everything if data.sha256 and other.sha256 == data.sha256]
    named = [other for _, links, other in everything if links and other.name == data.name and not other.sha256]
    return list(dict.fromkeys(filter(None, (getattr(other, label) for other in (*pinned, *named)))))


def _gaps(policy: Policy, subject: Subject, undecided: Status) -> Iterator[Finding]:
    on_data = any(map(_restricts, (policy.data, policy.licences, policy.labellers)))
    if not (on_data or _restricts(policy.ancestors) or _restricts(policy.roles)):
        return
    for field, parent in subject.parents.items():
        unknown = _unknown(parent.model, on_data)
        if field in subject.unread:
            message = f"The policy on `{field}` is decided once its folder can be read, at the job's start."
            yield POLICY_DECIDED.deferred(message, field=field)
        elif unknown:
            what = "was trained on" if on_data else "descends from"
            message = f"It is not known what {join_words(unknown)} {what}, so the policy cannot be decided."
            form = "{ancestors: [NAME, …], data: [NAME, …]}" if on_data else "{ancestors: [NAME, …]}"
            fix = f"Declare it in `{field}` as `lineage: {form}`; a list may be empty."
            yield POLICY_DECIDED.finding(undecided, message, fix=fix, field=field)


def _unknown(model: Model, on_data: bool) -> list[str]:
    """The external models in a lineage whose history no spec has declared."""
    unknown, seen, pending = [], set(), [model]
    while pending:
        model = pending.pop()
        if model.id in seen or (model.data_declared if on_data else model.ancestors_declared):
            continue
        seen.add(model.id)
        if model.kind == "outside":
            unknown.append(model.name)
        else:
            pending += [parent.model for parent in model.parents]
    return list(dict.fromkeys(unknown))


def _restricts(wanted: Filter | RoleFilter | None) -> bool:
    return wanted is not None and (wanted.allow is not None or bool(wanted.forbid))


def _violation(
    wanted: Filter | RoleFilter | None, key: str, names: Sequence[str | None], only_forbid: bool = False
) -> str | None:
    """How something with these names violates a filter, as the end of a sentence. None if it does not."""
    if wanted is None:
        return None
    if any(_matches(pattern, name) for pattern in wanted.forbid for name in names):
        return f"`policy.{key}` forbids"
    if wanted.allow is None or only_forbid or any(_matches(p, name) for p in wanted.allow for name in names):
        return None
    return f"`policy.{key}` does not allow"


def _matches(pattern: str, name: str | None) -> bool:
    """Match a name against a pattern. Only `*` is a wildcard, so brackets and `?` in a URL match themselves."""
    expression = ".*".join(map(re.escape, re.split(r"\*+", pattern.strip())))
    return name is not None and re.fullmatch(expression, name.strip(), re.IGNORECASE | re.DOTALL) is not None


def _describe_ancestor(links: Links) -> str:
    """The start of a sentence about the last model of the links."""
    start = {"base": "The starting model", "adapter": "The starting adapter"}.get(links[0].relation, "A teacher")
    names = [link.model.name for link in links]
    if len(names) == 1:
        return f"{start} is {names[0]},"
    through = f", through {join_words(names[1:-1], 'and')}," if len(names) > 2 else ""
    return f"{start}, {names[0]}, descends{through} from {names[-1]},"
