{{- with .Values.apiKeys.values }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "caravan.keysSecret" $ }}
  labels: {{- include "caravan.labels" $ | nindent 4 }}
data:
  api-keys: {{ join "," . | b64enc | quote }}
  metrics-key: {{ first . | b64enc | quote }}
{{- end }}
{{- with .Values.hub.token }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $.Release.Name }}-hub
  labels: {{- include "caravan.labels" $ | nindent 4 }}
data:
  token: {{ trim . | b64enc | quote }}
{{- end }}
