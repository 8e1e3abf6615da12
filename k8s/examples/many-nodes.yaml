# Targets that scale over A100 nodes, drafts on L4 nodes, and an API that outlives the head.
image:
  repository: registry.example.com/caravan
  tag: 0.1.0-cuda
apiKeys:
  secretName: caravan-keys
hub:
  secretName: caravan-hub

config:
  logs: {format: json}
  models:
    - model: Qwen/Qwen3-32B-GGUF:Q4_K_M
      name: chat
      replicas: {min: 2, max: 16}
      gpus: 1
      draft:
        model: Qwen/Qwen3-0.6B-GGUF:Q8_0
        replicas: {min: 1, max: 4}
        gpus: 0.5

groups:
  targets:
    maxPods: 16
    cpus: 8
    memory: 64Gi
    minAvailable: 1
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB}
  drafts:
    maxPods: 2
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-L4}
  api:
    maxPods: 2
    minAvailable: 1

modelVolume:
  claim: {size: 200Gi, storageClass: shared-files}
terminationGracePeriodSeconds: 900  # time for a new node to arrive and load the model

gcsFaultTolerance:
  redisAddress: redis.redis.svc:6379
  secretName: caravan-redis

ingress:
  host: llm.example.com
  className: nginx
  tlsSecretName: llm-example-com
networkPolicy:
  operatorNamespace: kuberay
  apiFrom:
    - namespaceSelector:
        matchExpressions:
          - {key: kubernetes.io/metadata.name, operator: In, values: [ingress-nginx, monitoring]}
podMonitor:
  enabled: true
