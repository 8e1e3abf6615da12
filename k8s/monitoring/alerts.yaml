# Prometheus alert rules; docs/operations.md says what to do about each.
# Every ingress reports the whole cluster, so `max by` first drops the copies of a series.
groups:
  - name: caravan
    rules:
      - alert: CaravanUnreachable
        expr: >-
          max by (namespace, job) (present_over_time(caravan_router_up[6h]))
          unless max by (namespace, job) (caravan_router_up) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} cannot be scraped, or has no router"

      - alert: CaravanModelDown
        expr: >-
          max by (namespace, job, model_name) (caravan_replicas_ready{role="target"}) == 0
          and max by (namespace, job, model_name) (caravan_replicas_wanted{role="target"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} has no ready target"

      - alert: CaravanReplicasMissing
        expr: >-
          max by (namespace, job, model_name, role) (caravan_replicas_wanted - caravan_replicas_ready) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} lacks {{ $value }} {{ $labels.role }} replicas"

      - alert: CaravanReplicaCannotStart
        expr: max by (namespace, job, model_name, role) (caravan_replicas_failing) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "One of the {{ $labels.role }}s of {{ $labels.model_name }} keeps failing to start"

      - alert: CaravanReplicasDying
        expr: max by (namespace, job, model_name, role) (increase(caravan_replica_losses_total[15m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} has lost three or more {{ $labels.role }} replicas in 15 minutes"

      - alert: CaravanRequestsFailing
        expr: >-
          max by (namespace, job, model_name) (rate(caravan_request_success_total{finished_reason="error"}[5m]))
          / max by (namespace, job, model_name) (sum without (finished_reason) (rate(caravan_request_success_total[5m])))
          > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model_name }} fail"

      - alert: CaravanRefusingRequests
        expr: max by (namespace, job, model_name, reason) (rate(caravan_request_refusals_total[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} turns requests away as {{ $labels.reason }}"

      - alert: CaravanSlowFirstToken
        expr: >-
          histogram_quantile(0.95,
            max by (namespace, job, model_name, le) (rate(caravan_time_to_first_token_seconds_bucket[5m])))
          > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One in twenty requests to {{ $labels.model_name }} waits {{ $value | humanizeDuration }} for a token"

      - alert: CaravanCacheTooSmall
        expr: max by (namespace, job, model_name) (rate(caravan_num_preemptions_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Sequences of {{ $labels.model_name }} keep having to give up their KV cells"

      - alert: CaravanSpeculationCosts
        expr: >-
          max by (namespace, job, model_name) (rate(caravan_spec_decode_plain_step_seconds_total[15m]))
          / max by (namespace, job, model_name) (rate(caravan_spec_decode_step_seconds_total[15m]))
          < 0.85
          and max by (namespace, job, model_name) (rate(caravan_spec_decode_num_draft_tokens_total[15m])) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Speculation slows {{ $labels.model_name }} to {{ $value | humanizePercentage }} of plain decoding"
