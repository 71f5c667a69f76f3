# Makes teachers/mobile, as desktop-teacher.yaml makes teachers/desktop.
extends: desktop-teacher.yaml
name: mini-mobile-teacher
description: Tap the lit button.

data:
  train:
    path: mobile.jsonl
    sha256: "f4540034479b7737f3d7beb9c99054f32fa07c3c52d6af288ee0ed27b7bb8eb9"
    rows: 8
    origin: ui-mopd/make.py
    licence: Apache-2.0
    labeller: the script that drew the screens
