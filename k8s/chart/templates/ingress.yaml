{{- with .Values.ingress }}
{{- if .host }}
{{- $timeout := toString (int $.Values.longestStreamSeconds) }}
{{- $annotations := dict }}
{{- range $name, $value := dict "proxy-buffering" "off" "proxy-read-timeout" $timeout "proxy-send-timeout" $timeout "proxy-body-size" "0" }}
{{- $_ := set $annotations (printf "nginx.ingress.kubernetes.io/%s" $name) $value }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $.Release.Name | quote }}
  labels: {{- include "caravan.labels" $ | nindent 4 }}
  annotations: {{- toYaml (mergeOverwrite $annotations .annotations) | nindent 4 }}
spec:
  {{- with .className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  {{- if .tlsSecretName }}
  tls:
    - {hosts: [{{ .host | quote }}], secretName: {{ .tlsSecretName | quote }}}
  {{- end }}
  rules:
    - host: {{ .host | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ $.Release.Name | quote }}, port: {name: serve}}
{{- end }}
{{- end }}
