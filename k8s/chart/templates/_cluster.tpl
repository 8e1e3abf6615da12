{{- define "caravan.cluster" -}}
rayVersion: {{ .Values.ray.version | quote }}
authOptions:
  mode: token
  {{- with .Values.ray.secretName }}
  secretName: {{ . | quote }}
  {{- end }}
enableInTreeAutoscaling: true
autoscalerOptions:
  version: v2
  idleTimeoutSeconds: {{ int .Values.idlePodSeconds }}
  imagePullPolicy: {{ .Values.image.pullPolicy }}
  securityContext: {{- include "caravan.containerSecurity" . | nindent 4 }}
  volumeMounts:
    - {name: tmp, mountPath: /tmp}
{{- if .Values.gcsFaultTolerance.redisAddress }}
gcsFaultToleranceOptions:
  redisAddress: {{ .Values.gcsFaultTolerance.redisAddress | quote }}
  {{- with .Values.gcsFaultTolerance.secretName }}
  redisPassword:
    valueFrom:
      secretKeyRef: {name: {{ . | quote }}, key: password}
  {{- end }}
{{- end }}
headGroupSpec:
  labels: {caravan/group: head}
  rayStartParams: {num-cpus: "0", num-gpus: "0"}
  template: {{- include "caravan.pod" (dict "root" . "name" "head" "group" .Values.head) | nindent 4 }}
workerGroupSpecs:
  {{- range $name, $group := include "caravan.groups" . | fromYaml }}
  {{- $least := int (ternary $group.maxPods $group.minPods (eq $name "api")) }}
  - groupName: {{ $name | quote }}
    replicas: {{ $least }}
    minReplicas: {{ $least }}
    maxReplicas: {{ int $group.maxPods }}
    labels: {{- toYaml (merge (dict "caravan/group" $name) ($group.labels | default dict)) | nindent 6 }}
    rayStartParams: {num-gpus: "{{ int $group.gpus }}"}
    template: {{- include "caravan.pod" (dict "root" $ "name" $name "group" $group) | nindent 6 }}
  {{- end }}
{{- end }}
