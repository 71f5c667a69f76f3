"""Reading rows from Parquet and Arrow files, with their JSON columns decoded as `datasets` decodes them."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from expspec.sources.readers.files import Row, compression_of, open_data, read_error

_BATCH_ROWS = 256
_Decoder = Callable[[Any], Any]


def read_parquet(path: Path) -> Iterator[tuple[int, Row]]:
    return _rows(path, "Parquet", _parquet_batches(path))


def read_arrow(path: Path) -> Iterator[tuple[int, Row]]:
    """Read an Arrow stream, as `save_to_disk` writes, or an Arrow file."""
    return _rows(path, "Arrow", _arrow_batches(path))


def _parquet_batches(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    with _seekable(path) as file:
        yield from pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=_BATCH_ROWS)


def _arrow_batches(path: Path) -> Iterator[Any]:
    import pyarrow.ipc

    with _seekable(path) as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        reader = pyarrow.ipc.open_stream(file) if is_stream else pyarrow.ipc.open_file(file)
        for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
            batch.validate(full=True)  # a damaged offset would otherwise crash the process
            yield from (batch.slice(start, _BATCH_ROWS) for start in range(0, len(batch), _BATCH_ROWS))


def _seekable(path: Path) -> Any:
    import pyarrow

    if compression_of(path) is None:
        return pyarrow.OSFile(str(path))
    with open_data(path) as file:
        return pyarrow.BufferReader(file.read())


def _rows(path: Path, kind: str, batches: Iterator[Any]) -> Iterator[tuple[int, Row]]:
    import pyarrow

    number = 0
    try:
        for batch in batches:
            decode = _struct_decoder(batch.schema)
            for row in batch.to_pylist():
                number += 1
                yield number, decode(row) if decode else row
    except (json.JSONDecodeError, RecursionError) as error:
        raise read_error(path, number, f"A JSON column of this row is not valid JSON: {error}.") from None
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise read_error(path, None, f"Not valid {kind}: {error}", "Copy or write the file again.") from None


def _decoder(field: Any) -> _Decoder | None:
    """A function that parses the JSON text inside a value of this field. None if its type has none at any depth."""
    import pyarrow

    kind = field.type
    # pyarrow before 19 does not know the type, and leaves its name in the field's metadata.
    name = getattr(kind, "extension_name", None) or (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    if name == "arrow.json":
        return lambda text: None if text is None else json.loads(text)
    if pyarrow.types.is_struct(kind):
        return _struct_decoder(kind)
    if pyarrow.types.is_map(kind) and (item := _decoder(kind.item_field)):
        return lambda pairs: pairs and [(key, item(value)) for key, value in pairs]
    if hasattr(kind, "value_field") and (element := _decoder(kind.value_field)):
        return lambda values: values and [element(value) for value in values]
    return None


def _struct_decoder(fields: Any) -> _Decoder | None:
    decoders = {field.name: decode for field in fields if (decode := _decoder(field))}
    if not decoders:
        return None
    return lambda row: row and row | {name: decode(row[name]) for name, decode in decoders.items()}
