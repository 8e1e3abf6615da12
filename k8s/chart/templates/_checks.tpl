{{/* What the schema cannot say, or cannot say clearly. */}}
{{- define "caravan.check" -}}
{{- $values := .Values }}
{{- if not (regexMatch "^[a-z]([-a-z0-9]{0,36}[a-z0-9])?$" .Release.Name) }}
{{- fail "KubeRay needs a release name of up to 38 letters, digits and hyphens that begins with a letter" }}
{{- end }}
{{- if not $values.image.repository }}
{{- fail "image.repository is required: build k8s/Dockerfile, and push it to your registry" }}
{{- end }}
{{- if not $values.config.models }}{{ fail "config.models is required" }}{{ end }}

{{- with $values.apiKeys }}
{{- if and .values .secretName }}{{ fail "set apiKeys.values or apiKeys.secretName, not both" }}{{ end }}
{{- if and .enabled (not (or .values .secretName)) }}
{{- fail "set apiKeys.values or apiKeys.secretName, or apiKeys.enabled=false for an open API" }}
{{- end }}
{{- if and (not .enabled) (or .values .secretName) }}
{{- fail "apiKeys.enabled is false, so the keys given would guard nothing" }}
{{- end }}
{{- end }}
{{- if and $values.hub.token $values.hub.secretName }}
{{- fail "set hub.token or hub.secretName, not both" }}
{{- end }}
{{- with $values.gcsFaultTolerance }}
{{- if and .secretName (not .redisAddress) }}
{{- fail "gcsFaultTolerance.secretName needs gcsFaultTolerance.redisAddress" }}
{{- end }}
{{- end }}
{{- with $values.ingress }}
{{- if and (or .className .tlsSecretName .annotations) (not .host) }}
{{- fail "an Ingress needs ingress.host" }}
{{- end }}
{{- end }}
{{- with $values.modelVolume }}
{{- if and .source .claim.size }}
{{- fail "set modelVolume.source or modelVolume.claim.size, not both" }}
{{- end }}
{{- if and .readOnly (not .source) }}
{{- fail "modelVolume.readOnly needs a modelVolume.source that holds the models" }}
{{- end }}
{{- if and $values.config.offline (not (or .source .claim.size $values.extraVolumes)) }}
{{- fail "config.offline needs a modelVolume that holds the models" }}
{{- end }}
{{- end }}

{{- range $name, $group := include "caravan.groups" . | fromYaml }}
{{- range $key := list "minPods" "minAvailable" }}
{{- if gt (int (get $group $key)) (int $group.maxPods) }}
{{- fail (printf "groups.%s.%s cannot exceed maxPods" $name $key) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* A replica that fits no pod would wait for ever, and say nothing. */}}
{{- define "caravan.checkPool" -}}
{{- $pool := .pool }}
{{- $word := "^[A-Za-z0-9._-]+$" }}
{{- range $key := list "replicas" "gpus" }}
{{- if kindIs "invalid" (index $pool $key) }}
{{- fail (printf "%s.%s is required: it cannot be chosen from pods that are not there yet" $.path $key) }}
{{- end }}
{{- end }}
{{- if and .isTarget (not $pool.gpus) (not $pool.threads) }}
{{- fail (printf "%s.threads is required for a pool on CPUs" .path) }}
{{- end }}

{{- $name := get $pool.node_labels "caravan/group" }}
{{- if regexMatch $word $name }}
{{- $group := get .groups $name }}
{{- if not $group }}
{{- fail (printf "%s runs in the group %s, but groups.%s has no maxPods" .path $name $name) }}
{{- end }}
{{- if gt (float64 $pool.gpus) (float64 $group.gpus) }}
{{- fail (printf "%s.gpus is more than groups.%s.gpus" .path $name) }}
{{- end }}
{{- if gt (int $pool.threads) (int $group.cpus) }}
{{- fail (printf "%s.threads is more than groups.%s.cpus" .path $name) }}
{{- end }}
{{- if gt (int $pool.stages) 1 }}
{{- /* A line takes its devices all at once, from pods that run, so it never asks for one. */}}
{{- $lines := $pool.replicas }}
{{- if kindIs "map" $lines }}{{ $lines = ternary $lines.min 1 (hasKey $lines "min") }}{{ end }}
{{- $pods := mul (max 1 (int $lines)) (int $pool.stages) }}
{{- with $pool.gpus }}
{{- /* The lines of several pools can share a pod's cores, but their GPUs add up. */}}
{{- $_ := set $group "gpusOfLines" (addf $group.gpusOfLines (mulf (int $lines) (int $pool.stages) .)) }}
{{- $inPod := div (int $group.gpus) (int (ceil .)) }}
{{- $pods = max (div (add $pods $inPod -1) $inPod) (ceil (divf $group.gpusOfLines $group.gpus)) }}
{{- end }}
{{- if lt (int $group.minPods) $pods }}
{{- fail (printf "%s.stages needs groups.%s.minPods to be %d or more" .path $name $pods) }}
{{- end }}
{{- end }}
{{- $wanted := omit $pool.node_labels "caravan/group" }}
{{- with $pool.accelerator_type }}{{ $_ := set $wanted "ray.io/accelerator-type" . }}{{ end }}
{{- range $label, $value := $wanted }}
{{- if and (regexMatch $word (toString $value)) (ne (toString $value) (get ($group.labels | default dict) $label)) }}
{{- fail (printf "%s asks for %s=%v, which is not among groups.%s.labels" $.path $label $value $name) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
