# Prometheus alert rules. docs/monitoring.md says how to load them.
# Each share also needs a least number of events, so that one bad request in a quiet hour wakes no one.
groups:
  - name: toolcall-proxy
    rules:
      # A target is known by its metrics, so the job may have any name.
      - alert: ToolcallProxyDown
        expr: up == 0 and on (job, instance) last_over_time(toolcall_proxy_open_streams[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."

      - alert: ToolcallProxyServiceErrors
        expr: |
          (
            sum by (job, model) (increase(toolcall_proxy_requests_total{
              outcome=~"backend_(busy|error|refused|stream_broken|timeout|unauthorized|unreachable)|model_not_ready|too_many_streams|store_unavailable|internal_error"
            }[10m])) >= 5
          ) / sum by (job, model) (increase(toolcall_proxy_requests_total[10m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The backend or the proxy fails {{ $value | humanizePercentage }} of the requests for {{ $labels.model }}. /ready and the log say why."

      - alert: ToolcallProxyModelErrors
        expr: |
          (
            sum by (job, model) (increase(toolcall_proxy_requests_total{
              outcome=~"malformed_tool_call|tool_choice_not_honored|invalid_tool_arguments|invalid_structured_output"
            }[30m])) >= 5
          ) / sum by (job, model) (increase(toolcall_proxy_requests_total[30m])) > 0.02
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} breaks a guarantee in {{ $value | humanizePercentage }} of its requests. Run toolcall-proxy check."

      - alert: ToolcallProxySlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (job, model, le) (rate(toolcall_proxy_time_to_first_token_seconds_bucket[10m]))) > 30
          and sum by (job, model) (increase(toolcall_proxy_time_to_first_token_seconds_count[10m])) >= 20
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One request in twenty waits over 30 seconds for the first token of {{ $labels.model }}. Look at the engine's queue and cache."

      - alert: ToolcallProxyInterventionsFail
        expr: |
          (sum by (job, model, cause) (increase(toolcall_proxy_interventions_total{outcome="failed"}[1h])) >= 10)
          / sum by (job, model, cause) (increase(toolcall_proxy_interventions_total[1h])) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the interventions for {{ $labels.cause }} do not help {{ $labels.model }}. toolcall-proxy report shows the cases."

      - alert: ToolcallProxyInterventionsCostly
        expr: |
          # After these causes the model writes the rest of its answer, which it would have written anyway.
          (
            sum by (job, model) (increase(toolcall_proxy_intervention_tokens_total{
              cause!~"resume|thinking_budget|thinking_loop"
            }[1h])) >= 1000
          ) / sum by (job, model) (increase(toolcall_proxy_tokens_total{kind="completion"}[1h])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Interventions take {{ $value | humanizePercentage }} of the tokens that {{ $labels.model }} generates. toolcall-proxy report shows for which tools."

      - alert: ToolcallProxyStoreFailing
        expr: sum by (job) (increase(toolcall_proxy_store_failures_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The store keeps failing, so turns and responses are not remembered. The log says why."
