"""The `data` section."""

from typing import ClassVar

from expspec.spec.base import Many, Natural, Positive, Section, Share, setting
from expspec.spec.lineage import Described
from expspec.spec.pins import Source
from expspec.spec.sampling import Sampling


class DataSource(Described, Source):
    """Rows in one of TRL's dataset formats, as JSONL, JSON, CSV or Parquet: a file, a folder or a repository."""

    repo_type: ClassVar[str] = "dataset"

    rows: Natural | None = setting(None, doc="The number of rows. It lets the steps be planned offline.", pin=True)
    split: str | None = setting(
        None,
        doc="The split of a folder or repository. Default: `train`; for held-out data `validation`, else `test`.",
        trl="dataset_train_split",
    )
    subset: str | None = setting(None, doc="The configuration of a folder or repository.", trl="dataset_config")
    columns: dict[str, str] = setting(
        {}, doc="For each column that TRL expects, the name that it has in the data: `{prompt: question}`."
    )


class TrainingSource(DataSource):
    """A source of training rows: all of them, or one part of a mixture."""

    weight: Positive | None = setting(
        None,
        doc="The part's share of each epoch, against the other parts' weights. Rows are repeated to reach it, and "
        "never left out. Default: every row once.",
    )
    fraction: Share = setting(1.0, doc="Keep only this share of the rows, chosen by `seed`.", gt=0)


class Data(Section):
    """What the model trains on, and what is held out."""

    train: Many[TrainingSource] = setting(
        doc="The training data: a source, or a list of them.", trl="dataset_name", min_length=1
    )
    eval: DataSource | None = setting(None, doc="Held-out data.")
    sampling: Sampling | None = setting(None, doc="How GRPO draws its tasks. Default: all rows, in shuffled order.")
