"""Pixel limits in real image processors."""

from types import SimpleNamespace

import pytest

from expspec.core.errors import RuleViolation
from expspec.spec.vision import Vision

images = pytest.importorskip("expspec.runtime.images")


@pytest.fixture
def qwen():
    """Qwen3-VL's image processor, with the sizes of its published checkpoints."""
    from transformers import Qwen2VLImageProcessorPil

    return Qwen2VLImageProcessorPil(patch_size=16, size={"shortest_edge": 65536, "longest_edge": 16777216})


@pytest.mark.parametrize(
    ("limits", "small", "large"),
    [
        ({"max_pixels": 512 * 512}, 256 * 256, 512 * 512),
        ({"max_pixels": 128 * 128}, 128 * 128, 128 * 128),
        ({"min_pixels": 320 * 320}, 320 * 320, 1024 * 1024),
        ({"min_pixels": 64 * 64, "max_pixels": 100_000}, 64 * 64, 288 * 288),
    ],
)
def test_qwen_keeps_to_the_limits_also_after_saving(qwen, tmp_path, limits, small, large):
    images.set_limits(qwen, Vision(**limits))
    qwen.save_pretrained(tmp_path)
    for processor in (qwen, type(qwen).from_pretrained(tmp_path)):
        assert (images.pixels_seen(processor, 32), images.pixels_seen(processor, 1024)) == (small, large)


@pytest.mark.parametrize(("most", "seen"), [(1024, 32 * 32), (9000, 64 * 64), (10**6, 128 * 128)])
def test_tiles_are_whole_and_never_more_than_the_processors_own(most, seen):
    from transformers import Idefics3ImageProcessorPil

    processor = Idefics3ImageProcessorPil(size={"longest_edge": 128}, max_image_size={"longest_edge": 32})
    images.set_limits(processor, Vision(max_pixels=most))
    assert images.pixels_seen(processor, 500) == seen


def test_a_limit_that_a_processor_cannot_keep_is_refused():
    from transformers import CLIPImageProcessorPil, Idefics3ImageProcessorPil

    with pytest.raises(RuleViolation, match="one tile of 364 × 364"):
        images.set_limits(Idefics3ImageProcessorPil(), Vision(max_pixels=1024))
    with pytest.raises(RuleViolation, match="has no setting for `vision.max_pixels`"):
        images.set_limits(CLIPImageProcessorPil(), Vision(max_pixels=1024))


def test_vllm_gets_images_that_its_own_processor_cuts_into_the_trainers_grid(qwen):
    from PIL import Image

    from expspec.features.vision.runtime.feature import resize_for_vllm

    untouched, screen = type(qwen).from_dict(qwen.to_dict()), Image.new("RGB", (1080, 2400))
    sampler = SimpleNamespace(generate=lambda prompts, images, num_generations: images)
    images.set_limits(qwen, Vision(max_pixels=200_000))
    resize_for_vllm(sampler, qwen, untouched.size)
    sent = sampler.generate(prompts=[[1], [2]], images=[[screen], None], num_generations=2)
    assert sent[1] is None
    grids = [untouched(images=sent[0]), qwen(images=[screen])]
    assert [list(output["image_grid_thw"][0]) for output in grids] == [[1, 40, 18]] * 2

    images.set_limits(qwen, Vision(min_pixels=1024))
    with pytest.raises(RuleViolation, match="vLLM resizes images to the model's own limits"):
        resize_for_vllm(sampler, qwen, untouched.size)
