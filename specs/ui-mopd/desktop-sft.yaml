# The auxiliary model, UI-MOPD/Qwen3-VL-8B-Thinking-Desktop-SFT. It is published for TIES and DARE merging, and the
# student must not descend from it. Its data and settings are assumed to be the desktop teacher's.
extends: desktop-teacher.yaml
name: ui-mopd-desktop-sft
description: An 8B desktop model for merging. It is no ancestor of the student.
role: auxiliary

model:
  repo: Qwen/Qwen3-VL-8B-Thinking
  config: ../configs/qwen3-vl-8b.json
  lineage: {}
