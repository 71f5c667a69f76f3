"""Memory that grows with the token count: activations, logits, and generation with transformers. All in bytes.

The terms count the tensors that autograd saves in transformers' layers, and those that TRL's fused head allocates.
"""

from expspec.models.layout import Decoder
from expspec.plan.hardware.workload import Workload

FP32 = 4
# The fused head computes the logits in tiles of this many tokens by this many vocabulary entries.
TILE_TOKENS = 4096
TILE_VOCABULARY = 32768
# The fp32 tensors as wide as its values that the gated delta rule saves in plain torch.
DELTA_RULE_TENSORS = 24


def activations(work: Workload) -> float:
    if not work.model.decoder.has_usual_layers:
        return 0
    decoder, tokens = work.model.decoder, work.micro * work.tokens
    layer = tokens * saved_per_token(work)
    # The gradients that flow through the MLP while a layer's backward pass runs.
    transient: float = tokens * 2 * decoder.mlp * work.compute
    kept: float
    if work.checkpointing:
        kept, transient = tokens * decoder.layers * decoder.hidden * _residual_bytes(work), transient + layer
    else:
        kept = decoder.layers * layer
    if work.offloading:
        kept = 0 if work.checkpointing else layer
    return kept + transient + _tower(work)


def _residual_bytes(work: Workload) -> int:
    """Bytes per element of the residual stream, which stays in fp32 under autocast."""
    return FP32 if work.autocasts else work.compute


def saved_per_token(work: Workload) -> float:
    """The activations that an average layer saves for one token."""
    decoder, compute, hidden = work.model.decoder, work.compute, work.model.decoder.hidden
    linear_share = decoder.linear_layers / decoder.layers
    # Experts are not autocast, and each gets a copy of the token and returns one, which is then weighted.
    wide = _residual_bytes(work) if decoder.active_experts else compute
    saved = (
        decoder.norms * hidden * FP32 + (decoder.mlp_tensors * decoder.mlp + 3 * decoder.active_experts * hidden) * wide
    )
    mixing = (1 - linear_share) * _attention(work) + linear_share * DELTA_RULE_TENSORS * decoder.linear_width * FP32
    if work.adapter:
        # Each adapter keeps a copy of its input, and dropout a mask as well.
        return saved + mixing + work.adapter.input_width / decoder.layers * (compute + work.lora_dropout)
    # Weights that are trained need their inputs. Under autocast each of five projections casts its own copy.
    inputs = (5 if work.autocasts else 2) * hidden + decoder.mlp
    return saved + mixing + inputs * compute + decoder.norms * hidden * _residual_bytes(work)


def _attention(work: Workload) -> float:
    decoder, compute = work.model.decoder, work.compute
    queries, keys = decoder.heads * decoder.head_dim, decoder.kv_heads * decoder.head_dim
    saved = (queries + keys) * (FP32 + (0 if work.adapter else compute)) if decoder.qk_norm else 0
    if work.attention == "eager":
        return saved + 4 * queries * compute + decoder.heads * work.length * (FP32 + (compute if compute < FP32 else 0))
    if work.attention == "sdpa" and work.padded:
        # With a mask, transformers repeats keys and values for every head, and the mask is kept as well.
        return saved + (4 * queries + work.length) * compute
    return saved + 2 * (queries + keys) * compute


def _tower(work: Workload) -> float:
    tower = work.model.tower
    if tower is None:
        return 0
    patches = work.micro * work.image_tokens * tower.patches_per_token
    layer = patches * (10 * tower.hidden + 2 * tower.mlp) * work.compute
    if not work.trainable_in_tower:
        return layer
    return layer + tower.layers * (patches * tower.hidden * _residual_bytes(work) if work.checkpointing else layer)


def logits(work: Workload) -> float:
    decoder = work.model.decoder
    tokens = work.micro * (work.completion_tokens or work.tokens)
    if work.full_logits:
        # The logits themselves, and in fp32 their log-softmax, its gradient and theirs.
        return tokens * decoder.vocabulary * (work.compute + 3 * FP32)
    tokens -= work.micro * work.scored_padding
    tile = min(tokens, TILE_TOKENS) * TILE_VOCABULARY * work.compute
    states = tokens * decoder.hidden * (FP32 + 2 * _residual_bytes(work))
    head = decoder.vocabulary * decoder.hidden
    # The head's gradient is summed in fp32 before it joins the others.
    gradient = head * FP32 if work.adapter is None or work.adapter.trains_head else 0
    return tile + states + gradient


def cache_per_token(decoder: Decoder, bytes_per_element: int) -> int:
    width = decoder.latent_cache or 2 * decoder.kv_heads * decoder.head_dim
    return (decoder.layers - decoder.linear_layers) * width * bytes_per_element


def sampling(work: Workload) -> float:
    """The memory for generation. transformers generates a device's whole part of the rollout in one batch."""
    if not work.sampled:
        return 0
    decoder = work.model.decoder
    cache = work.length * cache_per_token(decoder, _residual_bytes(work))
    prefill = work.prompt_tokens * (3 * decoder.mlp + 4 * decoder.hidden) * work.compute
    scores = 4 * decoder.vocabulary * FP32
    gathered = work.model.elements * work.compute if work.gathers_to_sample and work.ranks > 1 else 0
    return work.sampled * (cache + prefill + scores) + gathered
