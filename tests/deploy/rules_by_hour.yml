# As rules_by_minute.yml, for the alerts that take days.
rule_files:
  - ../../deploy/prometheus/recording.yml
  - ../../deploy/prometheus/alerts.yml
evaluation_interval: 1h
group_eval_order: [yoda-stream-recording, yoda-stream-serving, yoda-stream-learning]

tests:
  - name: an old catalogue, unless there is none
    interval: 1h
    input_series:
      - {series: 'yoda_catalog_updated_timestamp_seconds{job="yoda-ill"}', values: 1x80}
      - {series: 'yoda_catalog_updated_timestamp_seconds{job="yoda-fed"}', values: 1+3600x80}
      - {series: 'yoda_catalog_updated_timestamp_seconds{job="yoda-without"}', values: 0x80}
    promql_expr_test:
      - expr: &YodaCatalogStale count by (job) (ALERTS{alertname="YodaCatalogStale",alertstate="firing"})
        eval_time: 71h
        exp_samples: []
      - {expr: *YodaCatalogStale, eval_time: 74h, exp_samples: &ill [{labels: '{job="yoda-ill"}', value: 1}]}

  - name: a pin outlasts a worker's restart
    interval: 1h
    input_series:
      - {series: 'yoda_model_pinned{job="yoda-ill",instance="a"}', values: 1x10 stale}
      - {series: 'yoda_model_pinned{job="yoda-ill",instance="b"}', values: _x10 1x20}
      - {series: 'yoda_model_pinned{job="yoda-unpinned"}', values: 1x20 0x10}
    promql_expr_test:
      - expr: &YodaPinForgotten count by (job) (ALERTS{alertname="YodaPinForgotten",alertstate="firing"})
        eval_time: 23h
        exp_samples: []
      - {expr: *YodaPinForgotten, eval_time: 25h, exp_samples: *ill}
