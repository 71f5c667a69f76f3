# The mobile teacher, UI-MOPD/Qwen3-VL-32B-Thinking-Mobile-Teacher. It scored 16.2% on MobileWorld.
extends: desktop-teacher.yaml
name: ui-mopd-mobile-teacher
description: SFT on the mobile part of Uni-GUI.

data:
  train:
    path: uni-gui/mobile.jsonl  # assumed name
    origin: Uni-GUI, mobile part
