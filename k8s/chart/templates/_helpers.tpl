{{/* KubeRay sets app.kubernetes.io/name on pods itself, and its head Service selects by it. */}}
{{- define "caravan.selector" -}}
caravan/release: {{ .Release.Name | quote }}
{{- end }}

{{- define "caravan.labels" -}}
app.kubernetes.io/name: caravan
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end }}

{{/* The groups that are in use. */}}
{{- define "caravan.groups" -}}
{{- $groups := dict }}
{{- range $name, $group := .Values.groups }}
{{- if $group.maxPods }}{{ $_ := set $groups $name $group }}{{ end }}
{{- end }}
{{- toYaml $groups }}
{{- end }}

{{/* Where the API runs. */}}
{{- define "caravan.apiGroup" -}}
{{ ternary "api" "head" (hasKey (include "caravan.groups" . | fromYaml) "api") }}
{{- end }}

{{- define "caravan.keysSecret" -}}
{{ .Values.apiKeys.secretName | default (printf "%s-api-keys" .Release.Name) }}
{{- end }}

{{/*
The target port is a name that no pod of a model's pools declares. So no connection passes
through one, whose loss would cut it.
*/}}
{{- define "caravan.serviceSpec" -}}
type: {{ .Values.service.type }}
ports:
  - {name: serve, port: 8000, targetPort: serve, protocol: TCP}
{{- end }}
