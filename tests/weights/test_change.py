import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from expspec.core.errors import RuleViolation
from expspec.models.names import component, match_names
from expspec.weights import change, read_headers, stream
from expspec.weights.change import compare
from expspec.weights.dtypes import rounded
from support.tensors import noise, write_tensors

PLAIN = st.sampled_from(["F64", "F32", "F16", "BF16"])


def stored(path, values, dtype="F32"):
    return read_headers(write_tensors(path, {"w": values}, dtype))["w"]


def change_of(folder, new, old, dtypes=("F32", "F32")):
    return compare([(stored(folder / "new", new, dtypes[0]), stored(folder / "old", old, dtypes[1]))])[0]


def assert_exact(found, new, old):
    difference = new.astype(np.float64) - old
    assert (found.elements, found.changed) == (new.size, np.count_nonzero(difference))
    assert found.max_abs == pytest.approx(np.abs(difference).max(initial=0), rel=1e-6, abs=0)
    assert found.l2 == pytest.approx(np.linalg.norm(difference), rel=1e-6, abs=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pairs")


@settings(derandomize=True, max_examples=120, deadline=None, database=None)
@given(
    PLAIN,
    PLAIN,
    st.sampled_from([0, 1, 7, 1024, 5000, 8192]),
    st.sampled_from([0, 0.001, 0.02, 0.15, 1]),
    st.sampled_from([1e-25, 0.02, 100]),
)
def test_the_figures_equal_those_of_float64(folder, new_dtype, old_dtype, size, density, scale):
    old = rounded(noise(size, 1, scale), old_dtype)
    moved = np.random.default_rng(2).random(size) < density
    new = rounded(np.where(moved, old + noise(size, 3, scale), old), new_dtype)
    assert_exact(change_of(folder, new, old, (new_dtype, old_dtype)), new, old)


@pytest.mark.parametrize("density", [0.02, 1])
def test_blocks_pieces_and_threads_add_up(tmp_path, monkeypatch, density):
    monkeypatch.setattr(stream, "BLOCK", 4096)
    monkeypatch.setattr(change, "_PIECE", 3 * 4096)
    monkeypatch.setattr(change, "_BATCH", 100)
    old = rounded(noise(100_003), "BF16")
    new = rounded(np.where(np.random.default_rng(5).random(old.size) < density, old * 1.5, old), "BF16")
    pair, seen = (stored(tmp_path / "new", new, "BF16"), stored(tmp_path / "old", old, "BF16")), []
    assert_exact(compare([pair], lambda done, total: seen.append((done, total)))[0], new, old)
    assert len(seen) == 9
    assert seen[-1] == (old.size, old.size)


@pytest.mark.parametrize("size", [1, 64, 1500, 4096])
@pytest.mark.parametrize("old_dtype", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("new_dtype", ["F32", "F16", "BF16"])
def test_small_tensors_give_the_same_figures_together_as_one_by_one(tmp_path, new_dtype, old_dtype, size):
    rng, before, after = np.random.default_rng(size), {}, {}
    for index, density in enumerate([0, 0.02, 0.2, 1] * 6):
        old = before[f"w{index}"] = rounded(noise(size, index), old_dtype)
        edits = (old * 1.3, rounded(old, "BF16"), rounded(old, "F16"), np.nan, old * 1e20, -0.0)
        after[f"w{index}"] = np.where(rng.random(size) < density, edits[index // 4], old).astype(np.float32)
    news = read_headers(write_tensors(tmp_path / "new", after, new_dtype))
    olds = read_headers(write_tensors(tmp_path / "old", dict(reversed(before.items())), old_dtype))
    pairs = [(news[name], olds[name]) for name in after]
    with np.errstate(all="ignore"):
        assert compare(pairs) == [change._compare_piece(new, old, 0, size) for new, old in pairs]


def test_the_sign_of_zero_is_no_change(tmp_path):
    assert change_of(tmp_path, np.float32([-0.0, 1]), np.float32([0.0, 1])).changed == 0


@pytest.mark.parametrize("dtype", ["F64", "F32", "F16", "BF16"])
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_nonfinite_values_are_counted_and_kept_out_of_the_norm(tmp_path, dtype, value):
    found = change_of(tmp_path, np.float32([value, value, 4, -1]), np.float32([1, value, 1, -1]), (dtype, dtype))
    assert (found.nonfinite, found.inherited, found.changed, found.max_abs, found.l2) == (2, 1, 2, 3, 3)


@pytest.mark.parametrize(("held", "saved"), [("F32", "BF16"), ("BF16", "F32"), ("F16", "F32"), ("F16", "BF16")])
def test_a_change_of_precision_is_not_an_update(tmp_path, held, saved):
    old = noise(3000)
    found = change_of(tmp_path, rounded(old, held), old, (saved, "F32"))
    assert found.changed > 2900
    assert found.updated == 0
    assert change_of(tmp_path, rounded(old * 1.1, held), old, (saved, "F32")).updated > 2900


@pytest.mark.parametrize(
    ("dtype", "raw", "values"),
    [
        ("F8_E4M3", b"\x38\xfe\x01\x7f", [1, -448, 2**-9, np.nan]),
        ("F8_E5M2", b"\x3c\x7b\x01\x7e", [1, 57344, 2**-16, np.nan]),
        ("F8_E4M3FNUZ", b"\x40\x7f\x01\x80", [1, 240, 2**-10, np.nan]),
        ("F8_E5M2FNUZ", b"\x40\x7f\x01\x80", [1, 57344, 2**-17, np.nan]),
        ("F8_E8M0", b"\x7f\x80\x00\xff", [1, 2, 2**-127, np.nan]),
        ("F6_E2M3", (8 | 31 << 6 | 1 << 12 | 40 << 18).to_bytes(3, "little"), [1, 7.5, 0.125, -1]),
        ("F6_E3M2", (12 | 31 << 6 | 1 << 12 | 44 << 18).to_bytes(3, "little"), [1, 28, 0.0625, -1]),
        ("F4", b"\x72\xf1", [1, 6, 0.5, -6]),
        ("I8", b"\x01\xff\x00\x7f", [1, -1, 0, 127]),
    ],
)
def test_narrow_types_are_read_by_value(tmp_path, dtype, raw, values):
    tensor = stored(tmp_path / "narrow", (dtype, (4,), raw))
    np.testing.assert_array_equal(stream.read_values(tensor), values)
    np.testing.assert_array_equal(stream.read_values(tensor, 1, 3), values[1:3])
    (found,) = compare([(tensor, stored(tmp_path / "wide", np.float32(values)))])
    assert (found.changed, found.nonfinite) == (0, np.isnan(values).sum())


def test_a_file_that_shrinks_while_it_is_read_is_refused(tmp_path):
    tensor = stored(tmp_path / "w", noise(100))
    tensor.file.write_bytes(tensor.file.read_bytes()[:-4])
    with pytest.raises(RuleViolation, match="truncated while"):
        compare([(tensor, None)])


@pytest.mark.parametrize(
    ("saved", "base"),
    [
        ("model.layers.0.w", "layers.0.w"),
        ("model.language_model.layers.0.w", "model.layers.0.w"),
        ("model.language_model.layers.0.w", "language_model.model.layers.0.w"),
        ("lm_head.weight", "language_model.lm_head.weight"),
        ("model.visual.blocks.0.w", "visual.blocks.0.w"),
        ("model.vision_tower.encoder.w", "vision_tower.vision_model.encoder.w"),
        ("_orig_mod.module.model.layers.0._checkpoint_wrapped_module.w", "model.layers.0.w"),
        ("transformer.h.0.w", "h.0.w"),
        ("bert.encoder.LayerNorm.weight", "encoder.LayerNorm.gamma"),
    ],
)
def test_the_usual_renames_are_known_both_ways(saved, base):
    assert match_names([saved], [base]) == {saved: base}
    assert match_names([base], [saved]) == {base: saved}


def test_a_rename_never_crosses_components_or_guesses():
    assert match_names(["model.layers.0.w"], ["mtp.layers.0.w", "visual.layers.0.w"]) == {}
    assert match_names(["layers.0.w"], ["model.layers.0.w", "language_model.layers.0.w"]) == {}


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("model.visual.pos_embed.weight", "vision"),
        ("multi_modal_projector.linear_1.bias", "vision"),
        ("model.language_model.embed_tokens.weight", "embeddings"),
        ("lm_head.weight", "embeddings"),
        ("mtp.fc.weight", "mtp"),
        ("model.layers.0.mlp.shared_expert.up_proj.weight", "language"),
    ],
)
def test_components(name, part):
    assert component(name) == part
