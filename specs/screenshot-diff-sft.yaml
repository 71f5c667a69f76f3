# A published experiment: a model that says what changed between two screenshots.
# The labelled pairs were not published, so their pins are missing. Put the files in place and run `expspec pin`.
# specs/mini/screenshot-diff.yaml is a twin that runs on a CPU.
expspec: 1
name: screenshot-diff-sft
description: Describe the difference between two frames of a screen recording.
method: sft

model:
  repo: Qwen/Qwen3-VL-8B-Instruct
  revision: "0c351dd01ed87e9c1b53cbc748cba10e6187ff3b"
  lineage: {data: []}  # a general-purpose model, fine-tuned on no data of this task
data:
  train:
    path: screenshot-diff/train.jsonl  # assumed name; each row has two `images`
    rows: 741
    origin: BrianatCambridge/OpenCUAVideos
    labeller: Gemini  # the model's version was not published
  eval:
    path: screenshot-diff/dev.jsonl  # assumed name
    rows: 40
    origin: BrianatCambridge/OpenCUAVideos
    labeller: Gemini

train:
  learning_rate: 1e-4  # assumed
  # The published 2,223 samples in 278 steps fit batches of 8 carried across epochs.
  # The trainer ends each epoch with a short batch, so the same samples take 279 steps here.
  epochs: 3
  batch_size: 8
  save_every: 93  # assumed: once an epoch
lora:
  rank: 32
  alpha: 64  # assumed
vision:
  max_pixels: 1048576  # assumed: 1,024 tokens an image
  tower: frozen  # assumed
sft:
  max_tokens: 4096  # assumed
  loss_on: completion  # assumed
eval:
  scorer: {builtin: loss}  # assumed
  group: video  # whole videos are held out; assumed column

# What the review checked of the data and the starting model.
policy:
  ancestors: {allow: [Qwen/Qwen3-VL-8B-Instruct]}
  data: {allow: [BrianatCambridge/OpenCUAVideos]}
  labellers: {allow: ["Gemini*"]}

target:
  device: H100  # assumed: the GPU that served it

# The adapter was merged to bf16 and served so: `expspec merge`, then `expspec serve`.
serve:
  device: H100
  quantize: fp8
  scheduling: sync  # the other kind had crashed
  offline: true
  max_images: 2
  # It merged several samples for each request, and the gates went through it. Its name and flags are assumed.
  proxy: [python, screenshot-diff/proxy.py, --host, "{host}", --port, "{port}", --upstream, "{upstream}"]
  gates:
    startup_seconds: 500
    requests: 70
    concurrency: 14
    seconds: 14
    prompt: What changed?  # assumed
    images: [screenshot-diff/before.png, screenshot-diff/after.png]  # assumed
