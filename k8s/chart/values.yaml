# docs/kubernetes.md explains these, and k8s/examples has whole files.

image:
  repository: ""  # required: where you pushed the image of k8s/Dockerfile
  tag: ""  # the chart's appVersion
  digest: ""  # sha256:..., in place of the tag
  pullPolicy: IfNotPresent
  pullSecrets: []  # names

# Caravan's own config (docs/config.md). Every pool needs `replicas` and `gpus`, and a pool of
# targets on CPUs needs `threads`. A model's `encoder` needs only `gpus`. A pool with `stages`
# needs a group whose `minPods` hold its lines.
config:
  models: []

# Runs Ray's control plane and the router, and the API unless there is an `api` group.
head:
  cpus: 2
  memory: 8Gi
  minAvailable: 0  # 1 makes a node's drain wait for you

# Groups of worker pods. Ray's autoscaler adds a pod when a replica has no room, and removes an
# idle one. A group with `maxPods: 0` is left out, and you may add your own. The head and each
# group also take nodeSelector, tolerations, affinity, priorityClassName and runtimeClassName.
groups:
  targets:
    minPods: 0
    maxPods: 8
    cpus: 4
    memory: 32Gi
    gpus: 1
    minAvailable: 0  # above 0, a PodDisruptionBudget
    labels: {}  # Ray node labels, for a pool's node_labels and accelerator_type
  # Without this group, a draft runs in its target's.
  drafts:
    maxPods: 0
    cpus: 4
    memory: 16Gi
    gpus: 1
  # For the models that set `encoder`. Any other encoder runs in its target's group.
  encoders:
    maxPods: 0
    cpus: 4
    memory: 16Gi
  # With this group, the API runs here. Its pods are fixed in number: maxPods.
  api:
    maxPods: 0
    cpus: 2
    memory: 4Gi
idlePodSeconds: 60

apiKeys:
  enabled: true  # false opens the API to whoever can reach it
  values: []
  # Or your own Secret: `api-keys`, separated by commas, and one of them as `metrics-key` for the
  # PodMonitor.
  secretName: ""
  adminSecretName: ""  # a Secret whose `admin-keys` may load and unload models
hub:
  endpoint: ""  # a mirror of huggingface.co
  token: ""
  secretName: ""  # or your own Secret, with `token`
  caConfigMap: ""  # its `ca.crt` takes the place of the image's certificate authorities
ray:
  secretName: ""  # a Secret with `auth_token`; by default KubeRay makes one for each cluster
  version: 2.61.0  # the image's

# The model cache, at /models. With neither `source` nor `claim.size`, each pod has an empty one.
modelVolume:
  source: {}  # any volume, such as {persistentVolumeClaim: {claimName: models}}
  claim:  # or a claim that the chart makes, and that outlives the release
    size: ""
    storageClass: ""
    accessMode: ReadWriteMany
  readOnly: false
  storageRequest: 10Gi  # of its node's disk, for a pod's empty one: enough for all the models

# What happens when a change needs new pods. NewCluster starts them beside the old ones, and needs
# GPUs for both. Recreate stops the old ones first.
upgradeStrategy: NewCluster
longestStreamSeconds: 900  # an old cluster stays a minute longer than this
# Replicas take up to 310 s to drain, and Ray 10 s to stop. The rest is how long an evicted
# replica goes on serving while its replacement loads.
terminationGracePeriodSeconds: 330

# Keeps Ray's state in your Redis, so that the workers outlive the head.
gcsFaultTolerance:
  redisAddress: ""  # host:port
  secretName: ""  # a Secret with `password`

service:
  type: ClusterIP
ingress:
  host: ""  # with a host, there is an Ingress
  className: ""
  tlsSecretName: ""
  annotations: {}
networkPolicy:
  enabled: true
  operatorNamespace: ""  # where KubeRay's operator runs; empty admits it from any namespace
  apiFrom: []  # NetworkPolicy peers that may call the API; empty admits all
podMonitor:
  enabled: false
  interval: 30s
  labels: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
podAnnotations: {}
env: {}  # NAME: value, over the chart's own
extraVolumes: []
extraVolumeMounts: []
