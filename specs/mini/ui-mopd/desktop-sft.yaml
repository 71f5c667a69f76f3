# The auxiliary model. It may be merged with others, and the student's policy refuses whatever descends from it.
extends: desktop-teacher.yaml
name: mini-desktop-sft
role: auxiliary
seed: 1
