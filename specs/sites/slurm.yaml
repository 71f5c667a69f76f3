# A Slurm cluster whose compute nodes have no internet. Copy this file, and put in your site's names.
#   expspec prefetch SPEC --target specs/sites/slurm.yaml
#   expspec run SPEC --target specs/sites/slurm.yaml
launcher: slurm
device: H100
nodes: 2
devices_per_node: 4
ram_gib: 480
offline: true
env:
  HF_HOME: /scratch/my-project/huggingface
  NCCL_DEBUG: WARN
setup:
  - source "$HOME/venvs/expspec/bin/activate"
slurm:
  partition: gpu
  account: my-project
  time: "24:00:00"
  gpu_flag: gres  # or gpus-per-node, or none
  modules: [cuda/13.0]
  options: {exclusive: null}
