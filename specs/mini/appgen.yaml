# The twin of specs/appgen-grpo-v38.yaml: the same features on a toy phone, for a CPU. See docs/agents.md.
expspec: 1
name: appgen-mini
description: A tiny vision-language agent learns to tap through three screens of a toy phone.
method: grpo
model: {path: appgen/model, sha256: "80a7e3dfb3f909a7cfcf6274dc4b980bd5c106a2cf0d00909daa020679b43fce"}
prompt: {path: appgen/system.txt, sha256: "06ff6dae195a6eeae4f4ebe9f10d0189caf729296d9654d7e71fcd24036fc3a4", bytes: 33}

data:
  train: {path: appgen/tasks.jsonl, sha256: "8f65951d10de060484ee3c89e7cca3af88ea98d465fefeb7eb3113e701d377f8", rows: 66}
  eval: {path: appgen/held-out.jsonl, sha256: "e867de53d8a75166d57ebd8bdd6e44cd5f71cb3d797567c76e477b17c63e71bf", rows: 64}
  sampling:
    by: [category, app]
    prior: {communication: 2, finance: 1, travel: 1}

train:
  learning_rate: 1e-3
  steps: 100
  batch_size: 32 # episodes
  precision: fp32
  save_every: 10
  schedule: constant
  warmup_steps: 10
  activation_checkpointing: false

vision:
  max_pixels: 1024
  tower: frozen

grpo:
  group_size: 8
  prompts_per_rollout: 4
  max_completion_tokens: 4
  environment:
    function: appgen/phone.py:Phone
    sha256: "b3ddc8885b371cc388acaffe81a3350278b1cb9c200254a94f5fac495f851717"
    data:
      goals: {path: appgen/goals.jsonl, sha256: "2e67d83c6f2591918f1542abef014a6e31e96b2a4418ce5534885ec8d9522f88", rows: 12}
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
  micro_batch_size: 32

expect:
  patience: 5

trl:
  pad_to_multiple_of: null # TRL would pad these prompts of 30 tokens to 128
