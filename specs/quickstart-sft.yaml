expspec: 1
name: quickstart-sft
description: Teach a 135M model to spell out the answers to one-digit sums.
method: sft

model:
  repo: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: "12fd25f77366fa6b3b4b768ec3050bf629380bac"
data:
  train:
    path: quickstart/spelled.jsonl
    sha256: "1bb9531eb236283ea3128cf2d3f683c2ade255e99f6bb3b491d51dc0fe4b7859"
    rows: 55

train:
  learning_rate: 1e-3
  epochs: 2
  batch_size: 8
  precision: fp32
  activation_checkpointing: false
lora: {rank: 8, alpha: 16}
sft: {max_tokens: 128, loss_on: completion}

target:
  device: cpu
expect:
  min_effective_share: 1
