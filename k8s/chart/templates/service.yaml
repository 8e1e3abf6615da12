{{- /* Otherwise KubeRay makes this Service, and points it at the cluster that is ready. */}}
{{- if eq .Values.upgradeStrategy "Recreate" }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "caravan.labels" . | nindent 4 }}
spec:
  {{- include "caravan.serviceSpec" . | nindent 2 }}
  selector:
    {{- include "caravan.selector" . | nindent 4 }}
    ray.io/serve: "true"
{{- end }}
