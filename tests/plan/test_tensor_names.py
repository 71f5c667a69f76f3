"""Freezing a vision part and reporting changes by component agree on what a tensor belongs to."""

import pytest

from expspec.models.names import component
from expspec.plan.vision import part_of


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("model.aligner.linear1.weight", "projector"),
        ("model.merger.mlp.0.weight", "projector"),
        ("model.visual.merger.mlp.0.weight", "projector"),
        ("model.embed_vision.embedding.weight", "projector"),
        ("vit.encoder.layer.0.output.dense.weight", "tower"),
        ("model.vision_tower.embeddings.patch_embedding.weight", "tower"),
        ("model.layers.0.mlp.up_proj.weight", None),
        ("model.visualiser.weight", None),
    ],
)
def test_a_vision_part_is_in_the_vision_component(name, part):
    assert part_of(name) == part
    assert component(name) == ("vision" if part else "language")
