"""Tiny models for sequence parallelism, and a comparison of their split and unsplit gradients that each rank runs."""

import functools
import itertools
import shutil
import sys

from support.models import build
from support.vision import TEXT_MODEL, VISION_MODEL

_SIZES = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 64, "vocab_size": 320, "head_dim": 16}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
_SIZES |= {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 7}
_LINEAR = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_LINEAR |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
_LINEAR |= {"linear_key_head_dim": 8, "linear_value_head_dim": 16}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 16}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
_HYBRID = _LINEAR | {"rope_parameters": _MROPE["rope_parameters"] | {"partial_rotary_factor": 1.0}}
_QWEN = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32, "num_heads": 2}
_QWEN3 = _QWEN | {"num_position_embeddings": 16, "patch_size": 4}
_VIT = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
_VIT |= {"image_size": 32, "patch_size": 8}

# For each model type, what its language model has beyond the common sizes, and its vision tower.
MODELS = {
    "qwen3_5_text": (_HYBRID, None),
    "qwen3_next": (_LINEAR | _SHARED, None),
    "olmo_hybrid": (_LINEAR | {"head_dim": 8}, None),
    "qwen3_5": (_HYBRID, _QWEN3),
    "qwen3_5_moe": (_HYBRID | _SHARED, _QWEN3),
    "qwen2_vl": (_MROPE | {"hidden_size": 64}, {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2}),
    "qwen2_5_vl": (_MROPE | {"hidden_size": 64}, _QWEN | {"fullatt_block_indexes": [0]}),
    "qwen3_vl": (_MROPE, _QWEN3 | {"deepstack_visual_indexes": [0]}),
    "qwen3_vl_moe": (_MROPE | _EXPERTS, _QWEN3 | {"deepstack_visual_indexes": [0]}),
    "gemma3": ({}, _VIT),
    "idefics3": ({}, _VIT),
    "smolvlm": ({"model_type": "llama"}, _VIT),
    "llava": ({"model_type": "llama"}, _VIT),
    "mistral3": ({"model_type": "mistral"}, _VIT),
}


def config_of(model_type):
    text, vision = MODELS[model_type]
    if vision is None:
        return {"model_type": model_type, **_SIZES, **text}
    return {"model_type": model_type, "text_config": _SIZES | text, "vision_config": vision}


def tiny(model_type):
    """Its recurrent state decays slowly. As initialized it would be forgotten in a token, and hardly missed."""
    import torch

    torch.manual_seed(0)
    model = build(config_of(model_type), "cpu", attn_implementation="sdpa")
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            torch.nn.init.uniform_(parameter, -4, -2)
    return model


def save_tiny(model_type, folder):
    """With a vision tower it gets Idefics3's processor, which needs no torchvision. Text uses only the tokenizer."""
    source = VISION_MODEL if MODELS[model_type][1] else TEXT_MODEL
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("config.json", "generation*", "*.safetensors"))
    tiny(model_type).save_pretrained(folder)


def largest_errors(model_types, batches, *, packed=False):
    """For each model type, the largest relative error in a loss or a tensor's gradient when the ranks split the rows.

    Each batch is a list of row lengths. The reference takes one row at a time.
    """
    import torch
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    from expspec.runtime.engine.ulysses import PartOfEachRow, adapt_model

    collate = DataCollatorForLanguageModeling(0, padding_free=packed, return_position_ids=True)
    rank, size = _start_ranks()
    sdpa, errors = ALL_ATTENTION_FUNCTIONS["sdpa"], {}
    for model_type, lengths in itertools.product(model_types, batches):
        model = tiny(model_type).train()
        rows = [torch.randint(20, 300, (length,)) for length in lengths]
        ALL_ATTENTION_FUNCTIONS["sdpa"] = sdpa
        whole = [{"input_ids": row[None], "shift_labels": torch.cat([row[1:], torch.tensor([-100])])} for row in rows]
        expected = _loss_and_gradients(model, whole)

        if packed:
            _use_packing_kernels(model, sdpa)
        batch_size = 1 if packed else len(rows)
        _register_ulysses(model, size, batch_size)
        own_part = PartOfEachRow(collate, batch_size, rank, size, keeps_bounds=adapt_model(model))
        model.gradient_checkpointing_enable()
        found = _loss_and_gradients(model, [own_part([{"input_ids": row.tolist()} for row in rows])])
        assert found.keys() == expected.keys()
        for name, tensor in found.items():
            torch.distributed.all_reduce(tensor)
            error = float((tensor - expected[name]).norm() / expected[name].norm().clamp(min=1e-3))
            errors[model_type] = max(errors.get(model_type, 0.0), error if error == error else float("inf"))
    return errors


def _loss_and_gradients(model, batches):
    import torch

    model.zero_grad()
    loss = 0
    for batch in batches:
        labels = batch.pop("shift_labels").flatten()
        logits = model(**batch, use_cache=False).logits.flatten(0, 1)
        loss = loss + torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    loss.backward()
    gradients = {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}
    return {"loss": loss.detach(), **gradients}


@functools.cache
def _start_ranks():
    import os

    import torch

    from expspec.runtime.compat.engines import skip_deepspeed_cpu_kernel

    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    skip_deepspeed_cpu_kernel()
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    return torch.distributed.get_rank(), torch.distributed.get_world_size()


def _register_ulysses(model, size, batch_size):
    from deepspeed.runtime.sequence_parallel import parallel_state_sp
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

    UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", size, batch_size, disable_in_eval=True)
    parallel_state_sp.initialize_sequence_parallel = lambda **_: None  # the groups can be made only once


def _use_packing_kernels(model, sdpa):
    """Stand-ins for FlashAttention, causal-conv1d and fla, with the arguments and the layouts that those require."""
    import torch
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    module = sys.modules[type(model).__module__]
    plain_convolution, plain_delta_rule = module.causal_conv1d_fn, module.torch_chunk_gated_delta_rule

    def attention(layer, query, key, value, mask, position_ids, **keywords):
        row = (position_ids[0] == 0).cumsum(0)
        return sdpa(layer, query, key, value, (row[:, None] == row).tril()[None, None], **keywords)

    def convolution(x, weight, bias=None, seq_idx=None, activation=None, **_):
        assert x.stride(1) == 1 and seq_idx.is_contiguous()
        assert (seq_idx.dtype, seq_idx.shape) == (torch.int32, (1, x.shape[-1]))
        rows = x.split(seq_idx.unique_consecutive(return_counts=True)[1].tolist(), dim=-1)
        return torch.cat([plain_convolution(row, weight, bias, activation=activation) for row in rows], dim=-1)

    def delta_rule(q, k, v, g, beta, cu_seqlens, use_qk_l2norm_in_kernel, **_):
        assert len(q) == 1 and cu_seqlens[-1] == q.shape[1] and v.shape[2] % q.shape[2] == 0
        lengths = [length for length in cu_seqlens.diff().tolist() if length]
        rows = zip(*(tensor.split(lengths, dim=1) for tensor in (q, k, v, g, beta)), strict=True)
        outputs = [plain_delta_rule(*row, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)[0] for row in rows]
        return torch.cat(outputs, dim=1), None

    ALL_ATTENTION_FUNCTIONS["sdpa"] = attention
    module.causal_conv1d_fn, module.torch_chunk_gated_delta_rule = convolution, delta_rule
