# Run with `promtool test rules`.
# In each case the job `yoda-ill` has the fault, and the other jobs come close but must stay quiet.
rule_files:
  - ../../deploy/prometheus/recording.yml
  - ../../deploy/prometheus/alerts.yml
evaluation_interval: 1m
group_eval_order: [yoda-stream-recording, yoda-stream-serving, yoda-stream-learning]

tests:
  - name: a process stops answering
    interval: 1m
    input_series:
      - {series: 'up{job="yoda-ill"}', values: 1 0x10}
      - {series: 'up{job="yoda-restarted"}', values: 1 0 0 1x8}
      - {series: 'up{job="other"}', values: 0x10}
    promql_expr_test:
      - expr: &YodaDown count by (job) (ALERTS{alertname="YodaDown",alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - {expr: *YodaDown, eval_time: 7m, exp_samples: &ill [{labels: '{job="yoda-ill"}', value: 1}]}

  - name: no process is found
    interval: 1m
    input_series:
      - {series: 'up{job="other"}', values: 1x10}
    promql_expr_test:
      - expr: *YodaDown
        eval_time: 7m
        exp_samples: [{labels: '{}', value: 1}]

  - name: a partition stalls
    interval: 1m
    input_series:
      - {series: 'yoda_stalled_seconds{job="yoda-ill",partition="0"}', values: 1+60x10}
      - {series: 'yoda_stalled_seconds{job="yoda-blip",partition="0"}', values: 1 1 1 1 40 1x6}
    promql_expr_test:
      - expr: &YodaPartitionStalled count by (job) (ALERTS{alertname="YodaPartitionStalled",alertstate="firing"})
        eval_time: 2m
        exp_samples: []
      - {expr: *YodaPartitionStalled, eval_time: 4m, exp_samples: *ill}

  - name: one partition has no owner, then none has
    interval: 1m
    input_series:
      - {series: 'yoda_partitions{job="yoda-ill"}', values: 2x30}
      - {series: 'yoda_consumer_lag{job="yoda-ill",partition="0"}', values: 0x10 stale}
      - {series: 'yoda_partitions{job="yoda-well"}', values: 2x30}
      - {series: 'yoda_consumer_lag{job="yoda-well",partition="0"}', values: 0x30}
      - {series: 'yoda_consumer_lag{job="yoda-well",partition="1"}', values: 0x30}
    promql_expr_test:
      - expr: &YodaPartitionUnowned count by (job) (ALERTS{alertname="YodaPartitionUnowned",alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - {expr: *YodaPartitionUnowned, eval_time: 6m, exp_samples: *ill}
      - {expr: *YodaPartitionUnowned, eval_time: 25m, exp_samples: *ill}

  - name: lag is weighed against traffic
    interval: 1m
    input_series:
      - {series: 'yoda_consumer_lag{job="yoda-ill"}', values: 5000x20}
      - {series: 'yoda_events_total{job="yoda-ill",outcome="accepted"}', values: 0+6000x20}
      - {series: 'yoda_consumer_lag{job="yoda-large"}', values: 5000x20}
      - {series: 'yoda_events_total{job="yoda-large",outcome="accepted"}', values: 0+600000x20}
      - {series: 'yoda_consumer_lag{job="yoda-small"}', values: 50x20}
      - {series: 'yoda_events_total{job="yoda-small",outcome="accepted"}', values: 0+60x20}
    promql_expr_test:
      - expr: &YodaLagging count by (job) (ALERTS{alertname="YodaLagging",alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - {expr: *YodaLagging, eval_time: 15m, exp_samples: *ill}

  - name: the shop's topic is behind
    interval: 1m
    input_series:
      - {series: 'yoda_ingest_lag{job="yoda-ill",topic="t"}', values: 20000x20}
      - {series: 'yoda_ingest_lag{job="yoda-catching-up",topic="t"}', values: 20000-2000x10 0x10}
    promql_expr_test:
      - expr: &YodaIngestLagging count by (job) (ALERTS{alertname="YodaIngestLagging",alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - {expr: *YodaIngestLagging, eval_time: 11m, exp_samples: *ill}

  - name: the schema registry is unreachable
    interval: 1m
    input_series:
      - {series: 'yoda_ingest_waiting{job="yoda-ill",topic="t",instance="a"}', values: 1x20}
      - {series: 'yoda_ingest_waiting{job="yoda-ill",topic="t",instance="b"}', values: 0x20}
      - {series: 'yoda_ingest_waiting{job="yoda-recovered",topic="t"}', values: 1x3 0x16}
    promql_expr_test:
      - expr: &YodaIngestWaiting count by (job) (ALERTS{alertname="YodaIngestWaiting",alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - {expr: *YodaIngestWaiting, eval_time: 6m, exp_samples: *ill}

  - name: two lists in a hundred are slow
    interval: 1m
    input_series:
      - {series: 'yoda_latency_seconds_bucket{job="yoda-ill",le="0.25"}', values: 0+980x20}
      - {series: 'yoda_latency_seconds_bucket{job="yoda-ill",le="0.5"}', values: 0+1000x20}
      - {series: 'yoda_latency_seconds_bucket{job="yoda-ill",le="+Inf"}', values: 0+1000x20}
      - {series: 'yoda_latency_seconds_bucket{job="yoda-well",le="0.25"}', values: 0+995x20}
      - {series: 'yoda_latency_seconds_bucket{job="yoda-well",le="0.5"}', values: 0+1000x20}
      - {series: 'yoda_latency_seconds_bucket{job="yoda-well",le="+Inf"}', values: 0+1000x20}
      - {series: 'yoda_latency_seconds_bucket{job="yoda-idle",le="0.25"}', values: 5x20}
      - {series: 'yoda_latency_seconds_bucket{job="yoda-idle",le="+Inf"}', values: 5x20}
    promql_expr_test:
      - expr: &YodaLatencyHigh count by (job) (ALERTS{alertname="YodaLatencyHigh",alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - {expr: *YodaLatencyHigh, eval_time: 15m, exp_samples: *ill}

  - name: events arrive but none is accepted
    interval: 1m
    input_series:
      - {series: 'yoda_events_total{job="yoda-ill",outcome="accepted"}', values: 100x30}
      - {series: 'yoda_events_total{job="yoda-ill",outcome="skipped"}', values: 0+100x30}
      - {series: 'yoda_events_total{job="yoda-restarted",outcome="accepted"}', values: 0+100x10 0+100x20}
    promql_expr_test:
      - expr: &YodaNoAcceptedEvents count by (job) (ALERTS{alertname="YodaNoAcceptedEvents",alertstate="firing"})
        eval_time: 14m
        exp_samples: []
      - {expr: *YodaNoAcceptedEvents, eval_time: 21m, exp_samples: *ill}

  - name: dead letters are weighed against traffic
    interval: 1m
    input_series:
      - {series: 'yoda_dead_letters_total{job="yoda-ill"}', values: 0+5x30}
      - {series: 'yoda_events_total{job="yoda-ill",outcome="accepted"}', values: 0+1000x9 9000x20}
      - {series: 'yoda_dead_letters_total{job="yoda-large"}', values: 0+5x30}
      - {series: 'yoda_events_total{job="yoda-large",outcome="accepted"}', values: 0+100000x30}
      - {series: 'yoda_dead_letters_total{job="yoda-idle"}', values: 3x30}
      - {series: 'yoda_events_total{job="yoda-idle",outcome="accepted"}', values: 7x30}
    promql_expr_test:
      - expr: &YodaDeadLetters count by (job) (ALERTS{alertname="YodaDeadLetters",alertstate="firing"})
        eval_time: 14m
        exp_samples: []
      - {expr: *YodaDeadLetters, eval_time: 17m, exp_samples: *ill}
      - {expr: *YodaDeadLetters, eval_time: 29m, exp_samples: *ill}

  - name: clicks aged out before the first scrape
    interval: 1m
    input_series:
      - {series: 'yoda_aged_out_total{job="yoda-ill"}', values: 40x70}
      - {series: 'yoda_aged_out_total{job="yoda-well"}', values: 0x70}
    promql_expr_test:
      - expr: &YodaClicksAgedOut count by (job) (ALERTS{alertname="YodaClicksAgedOut",alertstate="firing"})
        eval_time: 1m
        exp_samples: *ill
      - {expr: *YodaClicksAgedOut, eval_time: 65m, exp_samples: []}

  - name: an old model, unless it is pinned
    interval: 1m
    input_series:
      - {series: 'yoda_model_age_seconds{job="yoda-ill"}', values: 21000+60x40}
      - {series: 'yoda_model_pinned{job="yoda-ill"}', values: 0x40}
      - {series: 'yoda_model_age_seconds{job="yoda-pinned"}', values: 21000+60x40}
      - {series: 'yoda_model_pinned{job="yoda-pinned"}', values: 1x40}
    promql_expr_test:
      - expr: &YodaModelStale count by (job) (ALERTS{alertname="YodaModelStale",alertstate="firing"})
        eval_time: 20m
        exp_samples: []
      - {expr: *YodaModelStale, eval_time: 30m, exp_samples: *ill}

  - name: a compaction fails, and the gate refuses another
    interval: 1m
    input_series:
      - {series: 'yoda_compactions_total{job="yoda-ill",outcome="timed_out"}', values: 0x5 1x40}
      - {series: 'yoda_compactions_total{job="yoda-gated",outcome="refused"}', values: 0x5 1x40}
    promql_expr_test:
      - expr: &YodaCompactionFailed count by (job) (ALERTS{alertname="YodaCompactionFailed",alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - {expr: *YodaCompactionFailed, eval_time: 7m, exp_samples: *ill}
      - {expr: *YodaCompactionFailed, eval_time: 40m, exp_samples: []}

  - name: a worker cannot load a model
    interval: 1m
    input_series:
      - {series: 'yoda_model_loads_total{job="yoda-ill",outcome="refused"}', values: 0x5 1x70}
      - {series: 'yoda_model_loads_total{job="yoda-ill",outcome="adopted"}', values: 1x75}
      - {series: 'yoda_model_loads_total{job="yoda-well",outcome="adopted"}', values: 0x5 1x70}
    promql_expr_test:
      - expr: &YodaModelRefused count by (job) (ALERTS{alertname="YodaModelRefused",alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - {expr: *YodaModelRefused, eval_time: 7m, exp_samples: *ill}
      - {expr: *YodaModelRefused, eval_time: 70m, exp_samples: []}

  - name: the hit rate halves with a new model
    interval: 1m
    input_series:
      - {series: 'yoda_judged_lists_total{job="yoda-ill",version="a"}', values: 0+1000x300}
      - {series: 'yoda_hits_total{job="yoda-ill",version="a"}', values: 0+400x300}
      - {series: 'yoda_judged_lists_total{job="yoda-ill",version="b"}', values: _x300 0+1000x60}
      - {series: 'yoda_hits_total{job="yoda-ill",version="b"}', values: _x300 0+200x60}
      - {series: 'yoda_judged_lists_total{job="yoda-steady",version="a"}', values: 0+1000x300}
      - {series: 'yoda_hits_total{job="yoda-steady",version="a"}', values: 0+400x300}
      - {series: 'yoda_judged_lists_total{job="yoda-steady",version="b"}', values: _x300 0+1000x60}
      - {series: 'yoda_hits_total{job="yoda-steady",version="b"}', values: _x300 0+360x60}
      - {series: 'yoda_judged_lists_total{job="yoda-small",version="a"}', values: 0+10x300}
      - {series: 'yoda_hits_total{job="yoda-small",version="a"}', values: 0+4x300}
      - {series: 'yoda_judged_lists_total{job="yoda-small",version="b"}', values: _x300 0+10x60}
      - {series: 'yoda_hits_total{job="yoda-small",version="b"}', values: _x300 0+2x60}
    promql_expr_test:
      - expr: &YodaHitRateFalling count by (job) (ALERTS{alertname="YodaHitRateFalling",alertstate="firing"})
        eval_time: 5h
        exp_samples: []
      - {expr: *YodaHitRateFalling, eval_time: 6h, exp_samples: *ill}

  - name: quality is pooled over workers
    interval: 1m
    input_series:
      - {series: 'yoda_judged_lists_total{job="yoda-well",instance="a",version="v"}', values: 0+60x10}
      - {series: 'yoda_judged_lists_total{job="yoda-well",instance="b",version="v"}', values: 0+180x10}
      - {series: 'yoda_hits_total{job="yoda-well",instance="a",version="v"}', values: 0+60x10}
      - {series: 'yoda_hits_total{job="yoda-well",instance="b",version="v"}', values: 0+60x10}
      - {series: 'yoda_reciprocal_ranks_total{job="yoda-well",instance="a",version="v"}', values: 0+30x10}
      - {series: 'yoda_reciprocal_ranks_total{job="yoda-well",instance="b",version="v"}', values: 0+30x10}
      - {series: 'yoda_lists_total{job="yoda-well",instance="a"}', values: 0+60x10}
      - {series: 'yoda_lists_total{job="yoda-well",instance="b"}', values: 0+180x10}
      - {series: 'yoda_unknown_triggers_total{job="yoda-well",instance="a"}', values: 0+0x10}
      - {series: 'yoda_unknown_triggers_total{job="yoda-well",instance="b"}', values: 0+30x10}
      - {series: 'yoda_listed_items_total{job="yoda-well",instance="a"}', values: 0+600x10}
      - {series: 'yoda_listed_items_total{job="yoda-well",instance="b"}', values: 0+1800x10}
      - {series: 'yoda_fallback_items_total{job="yoda-well",instance="a"}', values: 0+600x10}
      - {series: 'yoda_fallback_items_total{job="yoda-well",instance="b"}', values: 0+0x10}
    promql_expr_test:
      - expr: sum(job_version:yoda_hits_per_judged_list:ratio_rate5m)
        eval_time: 10m
        exp_samples: [{labels: '{}', value: 0.5}]
      - expr: sum(job_version:yoda_reciprocal_ranks_per_judged_list:ratio_rate5m)
        eval_time: 10m
        exp_samples: [{labels: '{}', value: 0.25}]
      - expr: sum(job:yoda_unknown_triggers_per_list:ratio_rate5m)
        eval_time: 10m
        exp_samples: [{labels: '{}', value: 0.125}]
      - expr: sum(job:yoda_fallback_items_per_listed_item:ratio_rate5m)
        eval_time: 10m
        exp_samples: [{labels: '{}', value: 0.25}]
