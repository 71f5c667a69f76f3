"""Where models and data come from, and the `policy` section, which says where they may come from."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from expspec.spec.base import Many, Section, setting

Role = Literal["teacher", "student", "auxiliary"]
Text = Annotated[str, Field(min_length=1)]


def _named(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


class Described(Section):
    """What the spec's author says of some data. It describes the content, so it is no part of the digest."""

    origin: Text | None = setting(None, doc="Where the rows come from: a data set's name, or a URL.", kind="label")
    licence: Text | None = setting(None, doc="The data's licence, best as an SPDX id.", kind="label")
    labeller: Text | None = setting(None, doc="The model or the people who wrote the answers.", kind="label")


class DeclaredData(Described):
    """Data that a model was trained on elsewhere. A bare name may stand for it."""

    name: Text = setting(doc="The data set's name, such as its Hub repository.")


class Ancestor(Section):
    """A model that another was trained, merged or distilled from. A bare name may stand for it."""

    name: Text = setting(doc="The model's name, such as its Hub repository.")
    role: Role | None = setting(None, doc="What that model was made for.")


class Declared(Section):
    """The past of a model that expspec did not make. `{}` says that it was trained from scratch."""

    role: Role | None = setting(None, doc="What this model was made for.")
    ancestors: Many[Annotated[Ancestor, BeforeValidator(_named)]] = setting(
        (), doc="Every model that it descends from, however distantly."
    )
    data: Many[Annotated[DeclaredData, BeforeValidator(_named)]] | None = setting(
        None, doc="The data that it and its ancestors were fine-tuned on; `[]` for none. Default: unknown."
    )


class Filter(Section):
    """Patterns, in which `*` stands for any text and letter case does not count."""

    allow: Many[Text] | None = setting(None, doc="Each must match one of these. Default: any may.")
    forbid: Many[Text] = setting((), doc="None may match one of these.")


class RoleFilter(Section):
    """Roles that the models in a lineage may have. A model without a role passes both lists."""

    allow: Many[Role] | None = setting(None, doc="No other role may occur. Default: any may.")
    forbid: Many[Role] = setting((), doc="None of these may occur.")


class Policy(Section):
    """What the run may descend from, through its starting model and its teachers, however distantly."""

    ancestors: Filter | None = setting(None, doc="Models, by run name, repository, `repo@revision` or SHA-256.")
    roles: RoleFilter | None = setting(None, doc="Models, by role.")
    data: Filter | None = setting(None, doc="Training data, by repository, file name, `origin` or SHA-256.")
    licences: Filter | None = setting(None, doc="Training data, by `licence`.")
    labellers: Filter | None = setting(None, doc="Training data, by `labeller`.")
