# One cloud machine with four B200s, wherever SkyPilot finds it. The run is copied to the bucket, which must exist, and
# the machine is deleted when the job ends.
#   expspec compile SPEC --target specs/sites/skypilot.yaml --wheel --out bundle
#   cd bundle && sky launch skypilot.yaml --secret HF_TOKEN
launcher: skypilot
device: B200
devices_per_node: 4
secrets: [HF_TOKEN]
skypilot:
  disk_gib: 1024
  bucket: s3://my-training-runs
