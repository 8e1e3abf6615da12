{{- include "caravan.check" . }}
{{- $cluster := include "caravan.cluster" . }}
{{- $recreate := eq .Values.upgradeStrategy "Recreate" }}
apiVersion: ray.io/v1
kind: RayService
metadata:
  {{- if $recreate }}
  {{- /* KubeRay has no such strategy. Under a new name, Helm deletes the old service itself. */}}
  name: {{ .Release.Name }}-{{ $cluster | fromYaml | toJson | sha256sum | trunc 8 }}
  {{- else }}
  name: {{ .Release.Name | quote }}
  {{- end }}
  labels: {{- include "caravan.labels" . | nindent 4 }}
spec:
  upgradeStrategy:
    type: {{ ternary "None" "NewCluster" $recreate }}
  rayClusterDeletionDelaySeconds: {{ add (int .Values.longestStreamSeconds) 60 }}
  excludeHeadPodFromServeSvc: {{ ne (include "caravan.apiGroup" .) "head" }}
  {{- if not $recreate }}
  serveService:
    metadata:
      name: {{ .Release.Name | quote }}
    spec: {{- include "caravan.serviceSpec" . | nindent 6 }}
  {{- end }}
  serveConfigV2: |
    {{- include "caravan.serveConfig" . | nindent 4 }}
  rayClusterConfig: {{- $cluster | nindent 4 }}
