"""The declared provenance of models and data, and the `policy` section that restricts it."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from expspec.spec.base import Many, Section, setting

Role = Literal["teacher", "student", "auxiliary"]
Text = Annotated[str, Field(min_length=1)]


def _named(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


class Described(Section):
    """Metadata about a dataset. It is not part of the digest."""

    origin: Text | None = setting(None, doc="Where the rows come from: a data set's name, or a URL.", kind="label")
    licence: Text | None = setting(None, doc="The dataset's license, preferably as an SPDX id.", kind="label")
    labeller: Text | None = setting(None, doc="The model or the people who wrote the answers.", kind="label")


class DeclaredData(Described):
    """A dataset that a model was trained on outside expspec. It may be written as just its name."""

    name: Text = setting(doc="The data set's name, such as its Hub repository.")


class Ancestor(Section):
    """A model that another was trained, merged or distilled from. It may be written as just its name."""

    name: Text = setting(doc="The model's name, such as its Hub repository.")
    role: Role | None = setting(None, doc="That model's purpose.")


class Declared(Section):
    """The lineage of a model that expspec did not make. `{}` means that it was trained from scratch."""

    role: Role | None = setting(None, doc="This model's purpose.")
    ancestors: Many[Annotated[Ancestor, BeforeValidator(_named)]] = setting(
        (), doc="All of its direct and indirect ancestors."
    )
    data: Many[Annotated[DeclaredData, BeforeValidator(_named)]] | None = setting(
        None, doc="The data that it and its ancestors were fine-tuned on; `[]` for none. Default: unknown."
    )


class Filter(Section):
    """Case-insensitive patterns, in which `*` matches any text."""

    allow: Many[Text] | None = setting(None, doc="Every entry must match one of these. Default: anything is allowed.")
    forbid: Many[Text] = setting((), doc="No entry may match one of these.")


class RoleFilter(Section):
    """Roles that the models in a lineage may have. A model without a role passes both lists."""

    allow: Many[Role] | None = setting(None, doc="Only these roles are allowed. Default: all.")
    forbid: Many[Role] = setting((), doc="These roles are forbidden.")


class Policy(Section):
    """Restrictions on the run's lineage: its starting model, its teachers and all of their ancestors."""

    ancestors: Filter | None = setting(None, doc="Models, by run name, repository, `repo@revision` or SHA-256.")
    roles: RoleFilter | None = setting(None, doc="Models, by role.")
    data: Filter | None = setting(None, doc="Training data, by repository, file name, `origin` or SHA-256.")
    licences: Filter | None = setting(None, doc="Training data, by `licence`.")
    labellers: Filter | None = setting(None, doc="Training data, by `labeller`.")
