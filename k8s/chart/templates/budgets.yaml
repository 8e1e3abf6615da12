{{- /* maxUnavailable needs an owner that can be scaled, which a RayCluster is not. */}}
{{- range $name, $group := set (include "caravan.groups" . | fromYaml) "head" .Values.head }}
{{- if $group.minAvailable }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  labels: {{- include "caravan.labels" $ | nindent 4 }}
spec:
  minAvailable: {{ int $group.minAvailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "caravan.selector" $ | nindent 6 }}
      caravan/group: {{ $name | quote }}
{{- end }}
{{- end }}
