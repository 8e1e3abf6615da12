# No GPUs: two targets of four cores each, with a draft that runs on their cores.
image:
  repository: registry.example.com/caravan
apiKeys:
  secretName: caravan-keys

config:
  models:
    - model: HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_0
      name: chat
      replicas: 2
      gpus: 0
      threads: 4
      draft:
        model: HuggingFaceTB/SmolLM2-135M-Instruct:Q4_0
        replicas: 2
        gpus: 0

groups:
  targets:
    maxPods: 4
    cpus: 4
    memory: 8Gi
    gpus: 0
    minAvailable: 1
