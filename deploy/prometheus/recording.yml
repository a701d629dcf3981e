groups:
  - name: yoda-stream-recording
    rules:
      - record: job_outcome:yoda_events:rate5m
        expr: sum by (job, outcome) (rate(yoda_events_total[5m]))
      - record: job:yoda_dead_letters:rate5m
        expr: sum by (job) (rate(yoda_dead_letters_total[5m]))
      - record: job_le:yoda_latency_seconds_bucket:rate5m
        expr: sum by (job, le) (rate(yoda_latency_seconds_bucket[5m]))
      - record: job:yoda_latency_seconds:p50_5m
        expr: histogram_quantile(0.5, job_le:yoda_latency_seconds_bucket:rate5m)
      - record: job:yoda_latency_seconds:p99_5m
        expr: histogram_quantile(0.99, job_le:yoda_latency_seconds_bucket:rate5m)
      - record: job:yoda_consumer_lag:sum
        expr: sum by (job) (yoda_consumer_lag)

      - record: job:yoda_judged_lists:rate5m
        expr: sum by (job) (rate(yoda_judged_lists_total[5m]))
      - record: job:yoda_hits:rate5m
        expr: sum by (job) (rate(yoda_hits_total[5m]))
      - record: job_version:yoda_hits_per_judged_list:ratio_rate5m
        expr: |
          sum by (job, version) (rate(yoda_hits_total[5m]))
            / (sum by (job, version) (rate(yoda_judged_lists_total[5m])) > 0)
      - record: job_version:yoda_reciprocal_ranks_per_judged_list:ratio_rate5m
        expr: |
          sum by (job, version) (rate(yoda_reciprocal_ranks_total[5m]))
            / (sum by (job, version) (rate(yoda_judged_lists_total[5m])) > 0)
      - record: job:yoda_fallback_items_per_listed_item:ratio_rate5m
        expr: |
          sum by (job) (rate(yoda_fallback_items_total[5m]))
            / (sum by (job) (rate(yoda_listed_items_total[5m])) > 0)
      - record: job:yoda_unknown_triggers_per_list:ratio_rate5m
        expr: |
          sum by (job) (rate(yoda_unknown_triggers_total[5m]))
            / (sum by (job) (rate(yoda_lists_total[5m])) > 0)
