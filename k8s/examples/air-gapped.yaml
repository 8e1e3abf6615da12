# Goes on top of another example: -f cpu.yaml -f air-gapped.yaml
# Nothing is downloaded. The claim holds a model cache that was filled beforehand.
image:
  repository: registry.internal:5000/caravan
  pullSecrets: [registry-internal]

config:
  offline: true

modelVolume:
  source:
    persistentVolumeClaim: {claimName: models, readOnly: true}
  claim: {size: ""}
  readOnly: true
