# The twin of specs/appgen-grpo-v38.yaml: the same features on a toy phone, for a CPU. See docs/agents.md.
expspec: 1
name: appgen-mini
description: A tiny vision-language agent learns to tap through three screens of a toy phone.
method: grpo
model: {path: appgen/model}
prompt: {path: appgen/system.txt}

data:
  train: {path: appgen/tasks.jsonl}
  eval: {path: appgen/held-out.jsonl}
  sampling:
    by: [category, app]
    prior: {communication: 2, finance: 1, travel: 1}

train:
  learning_rate: 2e-3
  steps: 60
  batch_size: 32 # episodes
  precision: fp32
  save_every: 20
  activation_checkpointing: false

vision:
  max_pixels: 1024
  tower: frozen
  projector: trained

grpo:
  group_size: 8
  prompts_per_rollout: 4
  max_completion_tokens: 4
  environment:
    function: appgen/phone.py:Phone
    data:
      goals: {path: appgen/goals.jsonl}
    prompt_profile: legacy
    max_steps: 4
    history: 1
    order: text-first
    coordinates: 999
    pool: {requested: 66, min_valid: 64}
  shaping:
    emit: deltas
    credit: step

eval: {every: 20, id: id, category: category}

target:
  device: cpu
  micro_batch_size: 16

expect:
  patience: 5

trl:
  pad_to_multiple_of: null # TRL would pad these prompts of 30 tokens to 128
