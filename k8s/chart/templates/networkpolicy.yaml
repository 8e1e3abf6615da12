{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name | quote }}
  labels: {{- include "caravan.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "caravan.selector" $ | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # Ray's processes listen on ports of their own choice, and run what they are sent.
    - from:
        - podSelector:
            matchLabels: {{- include "caravan.selector" $ | nindent 14 }}
    # The operator deploys through the dashboard, and checks the head's proxy.
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
          {{- with .operatorNamespace }}
          namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ . | quote }}}
          {{- else }}
          namespaceSelector: {}
          {{- end }}
      ports:
        - {port: 8265, protocol: TCP}
        - {port: 8000, protocol: TCP}
    - ports:
        - {port: 8000, protocol: TCP}
      {{- with .apiFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
{{- end }}
