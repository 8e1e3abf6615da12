# One node with four GPUs, all in use: three targets, and a card that the draft shares with an
# embedding model. Label the node first: kubectl label node NAME caravan/node=true
image:
  repository: registry.example.com/caravan
  tag: 0.1.0-cuda
apiKeys:
  secretName: caravan-keys

config:
  models:
    - model: Qwen/Qwen3-32B-GGUF:Q4_K_M
      name: chat
      replicas: 3
      gpus: 1
      draft:
        model: Qwen/Qwen3-0.6B-GGUF:Q8_0
        replicas: 1
        gpus: 0.5
    - model: sentence-transformers/all-MiniLM-L6-v2
      name: embed
      replicas: 1
      gpus: 0.5

head:
  nodeSelector: {caravan/node: "true"}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
groups:
  targets:
    minPods: 1
    maxPods: 1
    cpus: 16
    memory: 96Gi
    gpus: 4
    nodeSelector: {caravan/node: "true"}

# The pods are on one node, so they can share a claim of any storage class.
modelVolume:
  claim: {size: 100Gi, accessMode: ReadWriteOnce}

upgradeStrategy: Recreate  # there is no GPU to spare
