# Prometheus' alert rules for Octavo. Name this file in `rule_files`, and scrape the server in a job called octavo.
# The thresholds suit a chat service. `promtool test rules alerts_test.yaml` checks a change to them.
groups:
  - name: octavo
    rules:
      - alert: OctavoUnreachable
        expr: up{job="octavo"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer /metrics. If it has an API key, the scrape needs it too."

      # A model that loads on demand has no replica while it is unloaded, and that is no fault.
      - alert: OctavoNoReplica
        expr: octavo_replicas == 0 unless octavo_model_loaded == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} on {{ $labels.instance }} has no replica. The log says why."

      - alert: OctavoModelFailed
        expr: octavo_model_failed == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} on {{ $labels.instance }} cannot load, or keeps crashing."

      - alert: OctavoRestarting
        expr: increase(octavo_restarts_total[30m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "Processes of {{ $labels.model_name }} on {{ $labels.instance }} keep restarting."

      # Requests that are invalid or unauthorized are their clients' fault.
      - alert: OctavoRequestsFailing
        expr: |
          sum by (instance, model_name) (rate(octavo_request_failures_total{kind=~"overloaded|unavailable|failed"}[5m]))
          / (
            sum by (instance, model_name) (rate(octavo_request_failures_total[5m]))
            + sum by (instance, model_name) (rate(vllm:request_success_total[5m]))
          ) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model_name }} fail or find no room."

      - alert: OctavoSlowFirstToken
        expr: |
          histogram_quantile(0.9, sum by (instance, model_name, le) (rate(vllm:time_to_first_token_seconds_bucket[5m])))
          > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of the requests to {{ $labels.model_name }} wait over 5 s for a token. Add replicas."

      - alert: OctavoKVCacheFull
        expr: vllm:kv_cache_usage_perc > 0.9 and rate(vllm:num_preemptions_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The KV cache of {{ $labels.model_name }} is full, so requests are preempted and computed again."
