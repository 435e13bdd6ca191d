# For `promtool test rules`. Each alert fires for the model "bad", and not for the model "good".
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="octavo", instance="bad"}', values: 0+0x30}
      - {series: 'up{job="octavo", instance="good"}', values: 1x30}
      - {series: 'octavo_replicas{model_name="bad"}', values: 0+0x30}
      - {series: 'octavo_replicas{model_name="good"}', values: 1x25 0 0 0 0 0}
      - {series: 'octavo_replicas{model_name="unloaded"}', values: 0+0x30}
      - {series: 'octavo_model_loaded{model_name="unloaded"}', values: 0+0x30}
      - {series: 'octavo_model_failed{model_name="bad"}', values: 1x30}
      - {series: 'octavo_model_failed{model_name="good"}', values: 0+0x30}
      - {series: 'octavo_restarts_total{model_name="bad"}', values: 0+0x10 1 2 3x17}
      - {series: 'octavo_restarts_total{model_name="good"}', values: 0+0x10 1 2x18}
      - {series: 'octavo_request_failures_total{model_name="bad", kind="overloaded"}', values: 0+10x30}
      - {series: 'octavo_request_failures_total{model_name="good", kind="overloaded"}', values: 0+1x30}
      - {series: 'octavo_request_failures_total{model_name="good", kind="invalid"}', values: 0+50x30}
      - {series: 'vllm:request_success_total{model_name="bad", finished_reason="stop"}', values: 0+90x30}
      - {series: 'vllm:request_success_total{model_name="good", finished_reason="stop"}', values: 0+90x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="bad", le="5.0"}', values: 0+80x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="bad", le="10.0"}', values: 0+100x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="bad", le="+Inf"}', values: 0+100x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="good", le="5.0"}', values: 0+95x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="good", le="10.0"}', values: 0+100x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="good", le="+Inf"}', values: 0+100x30}
      - {series: 'vllm:kv_cache_usage_perc{model_name="bad"}', values: 0.99x30}
      - {series: 'vllm:kv_cache_usage_perc{model_name="good"}', values: 0.99x30}
      - {series: 'vllm:num_preemptions_total{model_name="bad"}', values: 0+1x30}
      - {series: 'vllm:num_preemptions_total{model_name="good"}', values: 3x30}
    promql_expr_test:
      - expr: count by (alertname, instance, model_name) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="OctavoUnreachable", instance="bad"}', value: 1}
          - {labels: '{alertname="OctavoNoReplica", model_name="bad"}', value: 1}
          - {labels: '{alertname="OctavoModelFailed", model_name="bad"}', value: 1}
          - {labels: '{alertname="OctavoRestarting", model_name="bad"}', value: 1}
          - {labels: '{alertname="OctavoRequestsFailing", model_name="bad"}', value: 1}
          - {labels: '{alertname="OctavoSlowFirstToken", model_name="bad"}', value: 1}
          - {labels: '{alertname="OctavoKVCacheFull", model_name="bad"}', value: 1}
