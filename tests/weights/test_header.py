import json
import math
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from expspec.core.errors import RuleViolation
from expspec.weights import read_headers
from expspec.weights.header import BITS, MAX_HEADER_BYTES, read_header
from support.tensors import EMBED, language_model, write_model, write_raw, write_tensors

QUICK = settings(derandomize=True, max_examples=150, deadline=None, database=None)
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 12\n"
INDEX = "model.safetensors.index.json"
SECOND = "model-00002-of-00002.safetensors"


def entry(begin=0, end=4, shape=(1,), dtype="F32"):
    return {"dtype": dtype, "shape": list(shape), "data_offsets": [begin, end]}


def refusal(folder):
    with pytest.raises(RuleViolation) as caught:
        read_headers(folder)
    assert [finding.rule for finding in caught.value.findings] == ["weights-readable"]
    return str(caught.value)


@pytest.fixture
def sharded(tmp_path):
    return write_model(tmp_path, language_model(), "BF16", shards=2)


def test_shards_are_read_as_one_model(sharded):
    tensors = read_headers(sharded)
    assert set(tensors) == set(language_model())
    assert (tensors[EMBED].shape, tensors[EMBED].dtype) == ((40, 16), "BF16")
    assert tensors["model.norm.weight"].file == sharded / SECOND


def test_headers_need_no_numpy():
    code = "import sys, expspec.weights; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("header", "size", "words"),
    [
        ({"a": entry()}, 3, "truncated: it has"),
        ({"a": entry()}, 5, "1 byte after its last tensor"),
        ({"a": entry(), "b": entry()}, 4, "overlaps"),
        ({"a": entry(4, 8)}, 8, "follows a gap"),
        ({"a": entry(shape=(2,))}, 4, "but has 4 bytes"),
        ({"a": entry(dtype="F33")}, 4, "unknown dtype 'F33'"),
        ({"a": entry(shape=(-1, -1))}, 4, "no valid dtype, shape and offsets"),
        ({"a": entry(shape=(True,))}, 4, "no valid dtype, shape and offsets"),
        ({"a": entry(shape=(1,) * 33)}, 4, "no valid dtype, shape and offsets"),
        (f'{{"a": {json.dumps(entry())}, "a": {json.dumps(entry())}}}'.encode(), 4, "duplicate name, a"),
        (b'{"a": ' + b"[" * 100_000, 0, "not valid JSON"),
        (b'{"\xff": 1}', 0, "not valid JSON"),
        (b"[1, 2, 3]", 0, "not a safetensors file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_corrupt_header_is_named(tmp_path, header, size, words):
    assert words in refusal(write_raw(tmp_path / "model.safetensors", header, bytes(size)).parent)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (POINTER.encode(), "Git LFS pointer"),
        (b"", "truncated: it has 0 bytes"),
        (b"PK\x03\x04" + bytes(40), "is a pickle"),
        (b"<!doctype html><title>404</title>", "not a safetensors file"),
        ((100).to_bytes(8, "little") + b'{"a": ', "ends inside its header"),
        ((MAX_HEADER_BYTES + 1).to_bytes(8, "little") + b'{"a": ', "the limit is 33,554,432"),
    ],
)
def test_a_shard_that_is_something_else_is_named(sharded, content, words):
    (sharded / SECOND).write_bytes(content)
    message = refusal(sharded)
    assert words in message
    assert SECOND in message


@pytest.mark.parametrize("indexed", [True, False])
def test_a_missing_shard_is_named(sharded, indexed):
    (sharded / SECOND).unlink()
    if not indexed:
        (sharded / INDEX).unlink()
    assert f"1 of 2 shards is missing: {SECOND}" in refusal(sharded)


def test_a_dangling_link_is_named(sharded):
    (sharded / SECOND).unlink()
    (sharded / SECOND).symlink_to("gone")
    assert "link to a file that is missing" in refusal(sharded)


def test_a_single_file_left_beside_shards_is_a_duplicate(sharded):
    write_tensors(sharded / "model.safetensors", language_model())
    assert "Duplicate tensor name" in refusal(sharded)


def test_an_index_that_outlived_its_shards_is_ignored(sharded):
    for shard in sharded.glob("model-*"):
        shard.unlink()
    write_tensors(sharded / "model.safetensors", language_model())
    assert len(read_headers(sharded)) == 4


@pytest.mark.parametrize(
    ("index", "words"),
    [
        ('{"weight_map": {"ghost": "' + SECOND + '"}}', "no shard holds: ghost"),
        ('{"weight_map": {"a": "../model.safetensors"}}', "not a file of its folder"),
        ('{"weight_map": []}', "no weight_map"),
        ('{"weight_map": ', "not valid JSON"),
        (POINTER, "Git LFS pointer"),
    ],
)
def test_a_bad_index_is_named(sharded, index, words):
    (sharded / INDEX).write_text(index)
    assert words in refusal(sharded)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "adapter_model.bin", "pytorch_model_fsdp_0/__0_0.distcp"])
def test_a_pickle_is_never_opened(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(b"not even a pickle")
    assert "only as a pickle" in refusal(tmp_path)


def test_other_files_of_a_checkpoint_are_not_weights(tmp_path):
    write_model(tmp_path, language_model())
    for name in ("training_args.bin", "optimizer.pt", "consolidated.safetensors", "._model.safetensors"):
        (tmp_path / name).write_bytes(b"junk")
    assert len(read_headers(tmp_path)) == 4


def read_or_refuse(path):
    """Either the tensors fill the file exactly, or there is a refusal; nothing else may happen."""
    try:
        tensors = read_header(path)
    except RuleViolation:
        return
    start = 8 + int.from_bytes(path.read_bytes()[:8], "little")
    assert start + sum(tensor.nbytes for tensor in tensors) == path.stat().st_size


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "model.safetensors"


layouts = st.dictionaries(
    st.text(max_size=8),
    st.tuples(st.sampled_from([d for d in BITS if BITS[d] >= 8]), st.lists(st.integers(0, 4), max_size=3)),
    max_size=5,
)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["F32", "F4", "", 0, 4])
anything = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3), max_leaves=5)


@QUICK
@given(layouts, st.data())
def test_any_valid_file_is_read_and_any_prefix_of_it_refused(file, layout, data):
    write_tensors(file, {n: (d, shape, bytes(math.prod(shape) * BITS[d] // 8)) for n, (d, shape) in layout.items()})
    assert {t.name: (t.dtype, list(t.shape)) for t in read_header(file)} == layout
    content = file.read_bytes()
    file.write_bytes(content[: data.draw(st.integers(0, len(content) - 1))])
    with pytest.raises(RuleViolation):
        read_header(file)


@QUICK
@given(st.lists(st.tuples(st.integers(0, 420), st.binary(max_size=3)), min_size=1, max_size=4))
def test_mutated_bytes_are_read_or_refused(file, edits):
    content = bytearray(write_tensors(file, language_model()).read_bytes())
    for position, replacement in edits:
        content[position : position + max(1, len(replacement))] = replacement
    file.write_bytes(content)
    read_or_refuse(file)


@QUICK
@given(st.dictionaries(st.sampled_from(["dtype", "shape", "data_offsets"]), anything), st.integers(0, 8))
def test_any_entry_is_read_or_refused(file, changes, size):
    read_or_refuse(write_raw(file, {"a": entry() | changes}, bytes(size)))
