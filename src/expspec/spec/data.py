"""The `data` section."""

from typing import ClassVar

from expspec.spec.base import Many, Natural, Positive, Section, Share, setting
from expspec.spec.encodings import Encoding
from expspec.spec.evaluation import MAIN_SET, SetName, set_field
from expspec.spec.lineage import Described
from expspec.spec.pins import Source
from expspec.spec.sampling import Sampling


class DataSource(Described, Source):
    """Rows in one of TRL's dataset formats: a file, a folder or a repository."""

    repo_type: ClassVar[str] = "dataset"

    rows: Natural | None = setting(None, doc="The number of rows, so that steps can be counted offline.", pin=True)
    split: str | None = setting(
        None,
        doc="The split of a folder or repository. Default: `train`; for held-out data `validation`, else `test`.",
        trl="dataset_train_split",
    )
    subset: str | None = setting(None, doc="The dataset configuration of a folder or repository.", trl="dataset_config")
    columns: dict[str, str] = setting(
        {}, doc="Renames columns, from TRL's name to the name in the data: `{prompt: question}`."
    )
    encoding: Encoding | None = setting(
        None, doc="The encoding of text files without a byte order mark, such as `cp1252`. Default: UTF-8."
    )


class TrainingSource(DataSource):
    """A training dataset, alone or as part of a mixture."""

    weight: Positive | None = setting(
        None,
        doc="The dataset's relative share of each epoch in a mixture. Rows are repeated to reach it, and never "
        "dropped. Default: every row once.",
    )
    fraction: Share = setting(1.0, doc="Keep only this fraction of the rows, chosen by `seed`.", gt=0)


class Data(Section):
    """The training data and the held-out evaluation data."""

    train: Many[TrainingSource] = setting(
        doc="The training dataset, or a list of datasets to mix.", trl="dataset_name", min_length=1
    )
    eval: DataSource | None = setting(None, doc="The held-out evaluation dataset. Others go in `extra_eval`.")
    extra_eval: dict[SetName, DataSource] = setting(
        {}, doc="Further held-out datasets, by name. They are scored like `eval`, and decide nothing."
    )
    sampling: Sampling | None = setting(None, doc="How GRPO samples its tasks. Default: all rows, in shuffled order.")

    def held_out_fields(self) -> list[str]:
        """The field of each held-out dataset, the main one first."""
        return [*([MAIN_SET] if self.eval else []), *map(set_field, self.extra_eval)]
