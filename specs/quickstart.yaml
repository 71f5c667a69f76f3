expspec: 1
name: quickstart
description: Teach a 135M model to answer one-digit sums within eight tokens.
method: grpo

model:
  repo: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: "12fd25f77366fa6b3b4b768ec3050bf629380bac"
prompt:
  path: quickstart/system.txt
  sha256: "a21ab07d0d37a952b753104afce8d7a925e8a7a2be400f7a9115bd8d7b2c14c7"
  bytes: 28
data:
  train:
    path: quickstart/sums.jsonl
    sha256: "af4b1e536cb9b8998435c7d222551e40b9ab9992b2c3f069aebd30f111dceeeb"
    rows: 55

train:
  learning_rate: 3e-4
  schedule: constant
  steps: 10
  precision: fp32
  activation_checkpointing: false
lora: {rank: 8, alpha: 16}
grpo:
  group_size: 4
  prompts_per_rollout: 6
  max_completion_tokens: 8
  rewards:
    - function: quickstart/rewards.py:correct
      sha256: "89d685e77f6db16cf0fde604d4509575e4742960a1edf79b61033642e52768f4"

target:
  device: cpu
expect:
  min_updates: 4
  patience: 8
