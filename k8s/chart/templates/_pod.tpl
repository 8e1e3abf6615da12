{{- define "caravan.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{- define "caravan.env" -}}
{{- $values := .root.Values }}
{{- $env := dict "CARAVAN_CACHE" "/models" "HOME" "/home/caravan" "HF_HOME" "/tmp/huggingface" "CUDA_CACHE_PATH" "/tmp/cuda" }}
{{- $_ := set $env "RAY_USAGE_STATS_ENABLED" "0" }}
{{- /* On SIGTERM, Ray moves the node's replicas and drains them, for up to this long. */}}
{{- $_ = set $env "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S" (sub .graceSeconds 10) }}
{{- /* Idle threads give up their cores, numpy starts none, and engines are not run at nice 15. */}}
{{- $_ = merge $env (dict "GOMP_SPINCOUNT" "50000" "GLIBC_TUNABLES" "glibc.malloc.hugetlb=1" "OPENBLAS_NUM_THREADS" "1" "RAY_worker_niceness" "0") }}
{{- if eq .name "head" }}
{{- /* A dead node is noticed in 9 s, and not in a minute. */}}
{{- $_ = merge $env (dict "RAY_health_check_period_ms" "1000" "RAY_health_check_timeout_ms" "2000" "RAY_health_check_failure_threshold" "3") }}
{{- end }}
{{- with $values.hub.endpoint }}{{ $_ = set $env "HF_ENDPOINT" . }}{{ end }}
{{- if $values.hub.caConfigMap }}{{ $_ = set $env "SSL_CERT_FILE" "/etc/caravan/ca/ca.crt" }}{{ end }}
{{- range $name, $value := $values.env }}{{ $_ = set $env $name $value }}{{ end }}
{{- range $name, $value := $env }}
- {name: {{ $name | quote }}, value: {{ toString $value | quote }}}
{{- end }}
{{- if $values.apiKeys.enabled }}
- name: CARAVAN_API_KEY
  valueFrom:
    secretKeyRef: {name: {{ include "caravan.keysSecret" .root | quote }}, key: api-keys}
{{- end }}
{{- with $values.apiKeys.adminSecretName }}
- name: CARAVAN_ADMIN_KEY
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: admin-keys}
{{- end }}
{{- if or $values.hub.token $values.hub.secretName }}
- name: HF_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ $values.hub.secretName | default (printf "%s-hub" .root.Release.Name) | quote }}, key: token}
{{- end }}
{{- end }}

{{/* The pod template of the head or of a group. Takes root, name and group. */}}
{{- define "caravan.pod" -}}
{{- $values := .root.Values }}
{{- $group := .group }}
{{- $isHead := eq .name "head" }}
{{- $isApi := eq .name (include "caravan.apiGroup" .root) }}
{{- $grace := int $values.terminationGracePeriodSeconds }}
{{- /* A head never falls idle, so it waits out its whole drain, and its successor waits too. */}}
{{- if and $isHead (not $isApi) $values.gcsFaultTolerance.redisAddress }}{{ $grace = 10 }}{{ end }}
{{- /* Changes that KubeRay would not notice, or would not apply to a running cluster. */}}
{{- $unnoticed := list $values.apiKeys.values $values.hub.token $group.minPods $group.maxPods $group.tolerations }}
{{- if and (ne $values.service.type "ClusterIP") (ne $values.upgradeStrategy "Recreate") }}
{{- /* KubeRay rewrites its Service only when it switches clusters. */}}
{{- $unnoticed = append $unnoticed $values.service.type }}
{{- end -}}
metadata:
  labels:
    {{- include "caravan.selector" .root | nindent 4 }}
  annotations:
    {{- toYaml (merge (dict "caravan/checksum" (toJson $unnoticed | sha256sum)) $values.podAnnotations) | nindent 4 }}
spec:
  terminationGracePeriodSeconds: {{ $grace }}
  {{- /* The head's autoscaler needs it. */}}
  automountServiceAccountToken: {{ $isHead }}
  enableServiceLinks: false
  securityContext: {{- toYaml $values.podSecurityContext | nindent 4 }}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ . | quote }}
    {{- end }}
  {{- end }}
  {{- $scheduling := pick $group "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
  {{- if $group.gpus }}
  {{- $toleration := dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule" }}
  {{- $_ := set $scheduling "tolerations" (append ($group.tolerations | default list) $toleration) }}
  {{- end }}
  {{- with $scheduling }}{{ toYaml . | nindent 2 }}{{ end }}
  {{- if and $isApi (not $isHead) }}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          {{- include "caravan.selector" .root | nindent 10 }}
          caravan/group: api
  {{- end }}
  containers:
    - name: ray
      {{- with $values.image }}
      image: {{ printf "%s%s" .repository (ternary (printf "@%s" .digest) (printf ":%s" (.tag | default $.root.Chart.AppVersion)) (ne .digest "")) | quote }}
      imagePullPolicy: {{ .pullPolicy }}
      {{- end }}
      securityContext: {{- include "caravan.containerSecurity" . | nindent 8 }}
      env: {{- include "caravan.env" (dict "root" .root "name" .name "graceSeconds" $grace) | trim | nindent 8 }}
      {{- if or $isHead $isApi }}
      ports:
        {{- if $isHead }}
        - {name: gcs-server, containerPort: 6379, protocol: TCP}
        - {name: dashboard, containerPort: 8265, protocol: TCP}
        {{- end }}
        - {name: serve, containerPort: 8000, protocol: TCP}
      {{- end }}
      {{- $resources := dict "cpu" (toString (int $group.cpus)) "memory" $group.memory }}
      {{- with $group.gpus }}{{ $_ := set $resources "nvidia.com/gpu" (toString (int .)) }}{{ end }}
      {{- $requests := deepCopy $resources }}
      {{- with $values.modelVolume }}
      {{- /* Without it, a pod may land on a node whose disk cannot hold the models, and be evicted. */}}
      {{- if and .storageRequest (not .source) (not .claim.size) }}
      {{- $_ := set $requests "ephemeral-storage" .storageRequest }}
      {{- end }}
      {{- end }}
      resources: {{- toYaml (dict "requests" $requests "limits" $resources) | nindent 8 }}
      livenessProbe:
        httpGet: {port: 52365, path: /api/healthz}
        initialDelaySeconds: 30
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 60  # a worker may be waiting for a new head
      readinessProbe:
        {{- /* KubeRay deploys nothing until the head is ready, and checks the head's proxy itself. */}}
        {{- if and $isApi (not $isHead) }}
        httpGet: {port: 8000, path: /-/healthz}
        failureThreshold: 1
        {{- else }}
        httpGet: {port: 52365, path: /api/healthz}
        failureThreshold: 6
        {{- end }}
        periodSeconds: 5
        timeoutSeconds: 5
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        - {name: models, mountPath: /models, readOnly: {{ $values.modelVolume.readOnly }}}
        {{- if $values.hub.caConfigMap }}
        - {name: ca, mountPath: /etc/caravan/ca, readOnly: true}
        {{- end }}
        {{- with $values.extraVolumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    - {name: tmp, emptyDir: {}}
    - name: models
      {{- if $values.modelVolume.source }}
      {{- toYaml $values.modelVolume.source | nindent 6 }}
      {{- else if $values.modelVolume.claim.size }}
      persistentVolumeClaim: {claimName: {{ .root.Release.Name }}-models}
      {{- else }}
      emptyDir: {}
      {{- end }}
    {{- with $values.hub.caConfigMap }}
    - {name: ca, configMap: {name: {{ . | quote }}}}
    {{- end }}
    {{- with $values.extraVolumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
