# AppGen Random-GRPO with dense reward v38: a phone GUI agent on four B200s.
#
# The published run took all 100 steps and saved ten checkpoints, and its 750 tensors equal the base's: every batch
# was marked score-only. This is the contract that it was meant to keep. Whatever its authors did not publish is
# marked as assumed. specs/mini/appgen.yaml is its twin for a CPU.
expspec: 1
name: appgen-grpo-v38
description: A Qwen3-VL-8B phone agent, trained by GRPO with potential-based shaping on generated apps.
method: grpo

model:
  repo: namhokaist/appgen-qwen3-vl-8b-sft-ngc-amex-avariant-E-ngc-lr2p5e7-1ep
  revision: "6cdf0aa413850771f9a6f4c4da38f53d9d060f1c"
  config: configs/qwen3-vl-8b.json
  lineage: # the base is itself an SFT run, whose provenance this one inherits
    ancestors: [Qwen3-VL-8B]
prompt:
  path: appgen_system_prompt.txt # put it beside this file
  sha256: "8795391af87a58a1670a33ae3f3e568e2af46899bc9b93fdc795c5f1fbbedfaf"
  bytes: 4041
code:
  git: grpo_ued_train # no URL was published: clone it beside this file
  revision: "750fce45b6dfb8550c352be950582a1bbccd654d"

data:
  train:
    repo: luca0621/appgen-training-data
    revision: "e96ee5f9f53b394a23ca1ce1912cb9ad40720842"
  eval: # assumed: where the 193 held-out tasks lie
    repo: luca0621/appgen-training-data
    revision: "e96ee5f9f53b394a23ca1ce1912cb9ad40720842"
    split: test
    rows: 193
  sampling:
    by: [category, app] # hierarchical; the columns' names are assumed
    prior: # assumed: the target prior was not published, so these are the held-out tasks' counts
      communication: 28
      finance: 13
      food_and_drink: 17
      health_and_fitness: 18
      maps_and_navigation: 21
      productivity: 22
      shopping: 11
      social: 15
      tools: 20
      travel_and_local: 28
    replay_probability: 0
    adaptive_replay: false
    ucb: false

train:
  learning_rate: 2e-7
  steps: 100
  batch_size: 64 # episodes
  save_every: 10
  schedule: constant # assumed
  precision: bf16-mixed # assumed; pure bf16 would round an update of this size away

vision:
  max_pixels: 1048576 # assumed: 1,024 tokens a screenshot

grpo:
  group_size: 8
  prompts_per_rollout: 8
  max_completion_tokens: 256 # assumed
  environment:
    function: grpo_ued_train/environment.py:AppGenPhone # assumed; `code` pins it
    data:
      goals:
        repo: luca0621/appgen-sft-data
        revision: "c195ae15abd3d6aaa07f971b8d732e7a28fa8dbf"
        file: sft_qwen3_UNIFIED.json
        sha256: "0f6817d5c522d629437389aeec02d4d4f1fa88e7b10dd9770ad9d9569557f8bf"
        rows: 2768
    prompt_profile: androidworld_legacy
    max_steps: 25
    history: 10
    order: text-first
    coordinates: 999
    pool:
      requested: 331
      min_valid: 327 # as many as passed in the published run
  shaping:
    emit: deltas
    credit: episode # assumed

eval:
  every: 10
  category: category # assumed

target:
  device: B200
  devices_per_node: 4
  strategy: fsdp2 # assumed
  average_head_gradient: true

logging:
  report_to: wandb
  run_name: uedgpo_q3_model_e_awlegacy_random_dense_v38_b200x4_s100_20260728
