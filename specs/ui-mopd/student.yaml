# A published experiment: UI-MOPD/Qwen3-VL-8B-Thinking-UI-MOPD-Student, trained by DAPO and on-policy distillation.
# No revisions or hyperparameters were published, so the pins are missing and the numbers are assumed.
# Put the data and the reward in place and run `expspec pin`. specs/mini/ui-mopd-student.yaml is a twin for a CPU.
expspec: 1
name: ui-mopd-student
description: One GUI agent for desktop and mobile, each row taught by its platform's teacher.
role: student
method: grpo

model:
  repo: Qwen/Qwen3-VL-8B-Thinking
  config: ../configs/qwen3-vl-8b.json
  lineage: {}  # a general-purpose model, and no SFT checkpoint
data:
  train:
    path: uni-gui/prompts.jsonl  # assumed name
    origin: Uni-GUI  # assumed
policy:
  roles: {forbid: auxiliary}
  # The published copy has no role on record, so it is forbidden by name too.
  ancestors: {forbid: "*Qwen3-VL-8B-Thinking-Desktop-SFT"}

train:  # all assumed
  learning_rate: 1e-6
  steps: 200
  save_every: 20
vision:  # all assumed
  max_pixels: 2097152
  tower: frozen
grpo:
  group_size: 8  # assumed
  prompts_per_rollout: 16  # assumed
  max_completion_tokens: 1280  # assumed
  rewards:
    - function: "uni-gui/rewards.py:action"  # assumed name
  loss_type: dapo
  clip_high: 0.28  # assumed: DAPO's own
  overlong: {buffer_tokens: 256}  # assumed
  dynamic_sampling: {max_retries: 3}  # assumed
  # To learn from your own runs of the two teachers' specs, give each `path: RUN_DIR/model` and no `lineage`.
  teachers:
    desktop:
      repo: UI-MOPD/Qwen3-VL-32B-Thinking-Desktop-Teacher
      config: ../configs/qwen3-vl-32b.json
      lineage: {role: teacher, ancestors: Qwen/Qwen3-VL-32B-Thinking, data: "Uni-GUI, desktop part"}
    mobile:
      repo: UI-MOPD/Qwen3-VL-32B-Thinking-Mobile-Teacher
      config: ../configs/qwen3-vl-32b.json
      lineage: {role: teacher, ancestors: Qwen/Qwen3-VL-32B-Thinking, data: "Uni-GUI, mobile part"}
  routing: {column: platform}  # assumed name

target:  # all assumed
  device: B200
  devices_per_node: 8
  strategy: fsdp2
  average_head_gradient: true
