# Two nodes of a Kubernetes cluster. The claim must be ReadWriteMany, and the Secret needs the key HF_TOKEN.
#   expspec compile SPEC --target specs/sites/kubernetes.yaml --wheel --out bundle
#   kubectl apply -f bundle/kubernetes.yaml
launcher: kubernetes
device: H100
nodes: 2
devices_per_node: 4
ram_gib: 480
secrets: [HF_TOKEN]
kubernetes:
  namespace: research
  volume: training-runs
  secrets_from: training-keys
  node_selector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
  pod:
    spec:
      priorityClassName: training
      containers:
        - name: train
          resources:
            limits: {rdma/ib: 1}
