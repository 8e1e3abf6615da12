{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- toYaml (merge (include "caravan.labels" . | fromYaml) .Values.podMonitor.labels) | nindent 4 }}
spec:
  jobLabel: caravan/release
  selector:
    matchLabels:
      {{- include "caravan.selector" . | nindent 6 }}
      # Every ingress reports the whole cluster, so one pod is enough.
      caravan/group: head
  podMetricsEndpoints:
    - port: serve
      path: /metrics
      interval: {{ .Values.podMonitor.interval }}
      {{- if .Values.apiKeys.enabled }}
      authorization:
        credentials: {name: {{ include "caravan.keysSecret" . | quote }}, key: metrics-key}
      {{- end }}
{{- end }}
