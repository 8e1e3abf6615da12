{{/* Sends a pool to a group, unless it names one itself. Changes the pool, and prints nothing. */}}
{{- define "caravan.placePool" -}}
{{- $labels := merge (.pool.node_labels | default dict) (dict "caravan/group" .group) }}
{{- $_ := set .pool "node_labels" $labels }}
{{- include "caravan.checkPool" . }}
{{- end }}

{{- define "caravan.serveConfig" -}}
{{- $groups := include "caravan.groups" . | fromYaml }}
{{- $config := deepCopy .Values.config }}
{{- range $n, $model := $config.models }}
{{- $path := printf "config.models[%d]" $n }}
{{- $target := dict "groups" $groups "group" "targets" "isTarget" true }}
{{- include "caravan.placePool" (set (set $target "pool" $model) "path" $path) }}
{{- range $m, $pool := $model.extra_pools }}
{{- /* As in the config, a prefill pool has its model's stages. The checks count pods by them. */}}
{{- if and $model.stages (eq (toString $pool.role) "prefill") }}{{ $_ := merge $pool (dict "stages" $model.stages) }}{{ end }}
{{- include "caravan.placePool" (set (set $target "pool" $pool) "path" (printf "%s.extra_pools[%d]" $path $m)) }}
{{- end }}
{{- with $model.draft }}
{{- $group := ternary "drafts" (get $model.node_labels "caravan/group") (hasKey $groups "drafts") }}
{{- include "caravan.placePool" (dict "groups" $groups "group" $group "pool" . "path" (printf "%s.draft" $path)) }}
{{- end }}
{{- with $model.encoder }}
{{- if has (lower (toString $model.mmproj)) (list "off" "false") }}
{{- fail (printf "%s.encoder is of no use with mmproj off" $path) }}
{{- end }}
{{- if kindIs "invalid" .replicas }}{{ $_ := set . "replicas" 1 }}{{ end }}
{{- $group := ternary "encoders" (get $model.node_labels "caravan/group") (hasKey $groups "encoders") }}
{{- include "caravan.placePool" (dict "groups" $groups "group" $group "pool" . "path" (printf "%s.encoder" $path)) }}
{{- end }}
{{- end }}
{{- with $groups.api }}{{ $_ := merge $config (dict "ingresses" .maxPods) }}{{ end -}}

proxy_location: {{ if $groups.api }}EveryNode{{ else }}HeadOnly{{ end }}
http_options: {host: 0.0.0.0, port: 8000}
applications:
  - name: caravan
    import_path: caravan:build_app
    route_prefix: /
    args: {{- toYaml $config | nindent 6 }}
    deployments:
      # Anywhere else, it would keep an idle GPU pod from being removed.
      - name: ingress
        ray_actor_options:
          num_cpus: 0
          label_selector: {caravan/group: {{ include "caravan.apiGroup" . }}}
{{- end }}
