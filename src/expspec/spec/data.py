"""The `data` section."""

from typing import Annotated, ClassVar

from pydantic import AfterValidator

from expspec.spec.base import Count, FreeMapping, Many, Natural, Positive, Section, Share, setting
from expspec.spec.encodings import Encoding
from expspec.spec.evaluation import MAIN_SET, SetName, set_field
from expspec.spec.lineage import Described
from expspec.spec.pins import Function, Source
from expspec.spec.sampling import Sampling
from expspec.spec.slices import Slice, checked_split, parse_split


def _share_or_count(value: float) -> float:
    if value > 1 and not value.is_integer():
        raise ValueError("must be a share below 1, such as 0.05, or a whole number of rows")
    return value


class RowFunction(Function):
    """A function of a row, as for `Dataset.filter`. One with a `tokenizer` parameter gets the model's tokenizer."""

    batched: bool = setting(False, doc="Call it with up to 1,000 rows at once, as a mapping of columns to lists.")
    with_indices: bool = setting(False, doc="Also pass the row's index, as the second argument.")


class MapFunction(RowFunction):
    """A function from a row to columns, as for `Dataset.map`. A string that it returns becomes the column `text`."""

    remove_columns: Many[str] = setting((), doc="Columns to remove, unless the function returns them.")


class DataSource(Described, Source):
    """Rows in one of TRL's dataset formats: a file, a folder or a repository."""

    repo_type: ClassVar[str] = "dataset"

    rows: Natural | None = setting(
        None, doc="The number of rows in the files, so that steps can be counted offline. See `limit`.", pin=True
    )
    split: Annotated[str, AfterValidator(checked_split)] | None = setting(
        None,
        doc="The split, or a slice such as `train[:50%]`. Default: `train`; for held-out data `validation`, else "
        "`test`.",
        trl="dataset_train_split",
    )
    subset: str | None = setting(None, doc="The dataset configuration of a folder or repository.", trl="dataset_config")
    columns: dict[str, str] = setting(
        {}, doc="Renames columns after `template`, from TRL's name to the name in the data: `{prompt: question}`."
    )
    encoding: Encoding | None = setting(
        None, doc="The encoding of text files without a byte order mark, such as `cp1252`. Default: UTF-8."
    )
    filter: Many[RowFunction] = setting((), doc="Keep the rows for which this function, or each of a list, is true.")
    map: Many[MapFunction] = setting((), doc="A function, or a list, whose results are merged into each row.")
    template: FreeMapping = setting({}, doc="Columns to add after `map`. Each text in it is Jinja over the row.")
    shuffle: Natural | None = setting(None, doc="Shuffle the rows before `limit`, as `Dataset.shuffle` with this seed.")
    limit: Count | None = setting(None, doc="Keep only the first so many rows that remain.")
    unused_columns: Many[str] = setting((), doc="Text columns that are left out on purpose.", kind="label")

    @property
    def slices(self) -> list[Slice]:
        return parse_split(self.split)

    @property
    def runs_functions(self) -> bool:
        return bool(self.filter or self.map)

    @property
    def is_shaped(self) -> bool:
        """Whether the rows differ from those of the files by more than the names of their columns."""
        is_sliced = [Slice(self.slices[0].name)] != self.slices
        return is_sliced or self.runs_functions or bool(self.template or self.limit) or self.shuffle is not None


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
    holdout: Annotated[Positive, AfterValidator(_share_or_count)] | None = setting(
        None,
        doc="A share or a count of the training rows to hold out, in place of `eval`. They are the same for every "
        "`seed`.",
    )
    sampling: Sampling | None = setting(None, doc="How GRPO samples its tasks. Default: all rows, in shuffled order.")

    def held_out_fields(self) -> list[str]:
        """The field of each held-out dataset, the main one first."""
        return [*([MAIN_SET] if self.eval or self.holdout else []), *map(set_field, self.extra_eval)]
