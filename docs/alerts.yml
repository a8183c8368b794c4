# Prometheus rules for an Envoy rate-limiting stack. docs/how-to/on-call.md says what to do about each alert.
# Only RateLimitFallback needs the bundled limiter. The rest read Envoy's /stats/prometheus and redis_exporter.
groups:
  - name: ratelimit
    rules:
      # Envoy creates each of these counters at its first use, so one that is missing has to count as zero.
      - record: ratelimit:calls:rate1m
        labels: {answer: ok}
        expr: sum without (instance) (rate(envoy_cluster_ratelimit_ok[1m]))
      - record: ratelimit:calls:rate1m
        labels: {answer: over_limit}
        expr: sum without (instance) (rate(envoy_cluster_ratelimit_over_limit[1m]))
      - record: ratelimit:calls:rate1m
        labels: {answer: error}
        expr: sum without (instance) (rate(envoy_cluster_ratelimit_error[1m]))
      - record: ratelimit:all_calls:rate1m
        expr: sum without (answer) (ratelimit:calls:rate1m)

      - record: ratelimit:undecided:ratio
        expr: ratelimit:calls:rate1m{answer="error"} / ignoring (answer) ratelimit:all_calls:rate1m
      - record: ratelimit:failed_open:ratio
        expr: >-
          sum without (instance) (rate(envoy_cluster_ratelimit_failure_mode_allowed[1m])) / ratelimit:all_calls:rate1m

      # Below one request a second, a ratio is not significant.
      - record: ratelimit:limited:ratio
        labels: {limit: global}
        expr: ratelimit:calls:rate1m{answer="over_limit"} / ignoring (answer) (ratelimit:all_calls:rate1m >= 1)
      - record: ratelimit:limited:ratio
        labels: {limit: local}
        expr: >-
          sum without (instance) (rate(envoy_http_local_rate_limit_enforced[1m]))
          / (sum without (instance) (rate(envoy_http_local_rate_limit_enabled[1m])) >= 1)

      - alert: RateLimitFailingOpen
        expr: ratelimit:failed_open:ratio > 0.01
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.envoy_cluster_name }} fail open"
          runbook: docs/how-to/on-call.md#ratelimitfailingopen

      # Envoy has no counter for this: it is the errors that did not fail open.
      - alert: RateLimitFailingClosed
        expr: (ratelimit:undecided:ratio - ratelimit:failed_open:ratio or ratelimit:undecided:ratio) > 0.01
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of requests to {{ $labels.envoy_cluster_name }} fail closed
          runbook: docs/how-to/on-call.md#ratelimitfailingclosed

      # On decisions, not on the gauge: a Redis that is only sometimes too slow switches that on and off between scrapes.
      - alert: RateLimitFallback
        expr: sum without (rule, decision, reason, window) (rate(ratelab_decisions_total{store="fallback"}[1m])) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} counts in its own memory, so each replica grants the whole quota"
          runbook: docs/how-to/on-call.md#ratelimitfallback

      - alert: RateLimitUnusual429s
        expr: >-
          ratelimit:limited:ratio > 0.1
          unless ratelimit:limited:ratio < 3 * avg_over_time(ratelimit:limited:ratio[1d] offset 1h)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.limit }} limits reject {{ $value | humanizePercentage }} of requests, far more than usual"
          runbook: docs/how-to/on-call.md#ratelimitunusual429s

      - alert: RateLimitRedisEvicting
        expr: increase(redis_evicted_keys_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Redis at {{ $labels.instance }} evicts counters, and each eviction resets a quota"
          runbook: docs/how-to/on-call.md#ratelimitredisevicting
