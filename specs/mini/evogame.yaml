# The twin of ../evogame/, on a tiny seeded model: generation, planning cut to 25%, and repair. It needs bitsandbytes.
expspec: 1
name: mini-evogame
description: QLoRA on a mixture of one-line games.
method: sft

model:
  path: models/text
data:
  train:
    - path: evogame/generation.jsonl
      labeller: evogame/make.py
    - path: evogame/planning.jsonl
      labeller: evogame/make.py
      fraction: 0.25
    - path: evogame/repair.jsonl
      labeller: evogame/make.py
  eval:
    path: evogame/held-out.jsonl

train:
  learning_rate: 5e-3
  epochs: 1
  batch_size: 2  # not the original's 1, so that two ranks can share it without Ulysses
  precision: fp32
  save_every: 8
lora: {rank: 16, alpha: 32, quantize: nf4, double_quantize: true}
sft: {max_tokens: 128, loss_on: assistant}
eval:
  scorer: {builtin: loss}
  category: genre

target:
  device: cpu
  cudnn_attention: false
expect:
  min_effective_share: 1
