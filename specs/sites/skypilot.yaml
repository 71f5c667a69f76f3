# One cloud machine with four B200s, wherever SkyPilot finds it.
#   expspec compile SPEC --target specs/sites/skypilot.yaml --wheel --out bundle
#   cd bundle && sky launch skypilot.yaml --secret HF_TOKEN
launcher: skypilot
device: B200
devices_per_node: 4
secrets: [HF_TOKEN]
skypilot:
  disk_gib: 1024
