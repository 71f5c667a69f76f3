# The twin of ../evogame/, on a tiny seeded model: generation, planning cut to 25%, and repair. It needs bitsandbytes.
expspec: 1
name: mini-evogame
description: QLoRA on a mixture of one-line games.
method: sft

model:
  path: models/text
  sha256: "45dbe35e0250dac020387c66f6523c64bd07fac269aea493e7b0e95c397f76b6"
data:
  train:
    - path: evogame/generation.jsonl
      sha256: "4a592c0e5480c39132b9fad14085d688d07a2af32f98f9173b20dfd999f5498c"
      rows: 24
      labeller: evogame/make.py
    - path: evogame/planning.jsonl
      sha256: "8e1456e84ad275f0abec8b30714d1b2eb893cffe238f584f02d9cb4e524badf8"
      rows: 24
      labeller: evogame/make.py
      fraction: 0.25
    - path: evogame/repair.jsonl
      sha256: "03af2bc0281476d5dc43e4683386f5d1d459ff18aba77706f55c378f97c91243"
      rows: 8
      labeller: evogame/make.py
  eval:
    path: evogame/held-out.jsonl
    sha256: "0086cd4078e71e173da60bf520a422c159fd35323bcab55b697e9f9654eb0f65"
    rows: 8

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
