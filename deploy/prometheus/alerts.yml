groups:
  - name: yoda-stream-serving
    rules:
      - alert: YodaDown
        # The second half notices when service discovery finds no process at all.
        expr: up{job=~"yoda.*"} == 0 or absent(up{job=~"yoda.*"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A process has not answered Prometheus for 5 minutes, or none is found.
          action: Read the last line of its log, which names what stopped it.

      - alert: YodaPartitionStalled
        expr: max by (job, partition) (yoda_stalled_seconds) > 30
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A partition has made no progress for over 2 minutes.
          action: Check the brokers, then run `yoda-stream doctor`. Workers resume by themselves once Kafka answers.

      - alert: YodaPartitionUnowned
        expr: |
          count by (job) (count by (job, partition) (yoda_consumer_lag)) < max by (job) (yoda_partitions)
            or max by (job) (yoda_partitions) * 0 unless count by (job) (yoda_consumer_lag)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: For 5 minutes, no worker has served some partition.
          action: Ask each worker's `/readyz` what it is waiting for, and check that Prometheus scrapes them all.

      - alert: YodaLagging
        # Ten seconds of traffic, so that one rule fits shops of any size.
        expr: |
          job:yoda_consumer_lag:sum > 1000
            > 10 * sum by (job) (job_outcome:yoda_events:rate5m)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: For 5 minutes, over 1,000 clicks and over 10 seconds of traffic have been waiting.
          action: If workers use a whole core each, add workers. If not, check the brokers.

      - alert: YodaIngestLagging
        expr: sum by (job, topic) (yoda_ingest_lag) > 10000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: For 10 minutes, over 10,000 records have been waiting in one of the shop's own topics.
          action: Expected while `inputs.start` reads the past. Otherwise add workers, or partitions to that topic.

      - alert: YodaIngestWaiting
        expr: max by (job, topic) (yoda_ingest_waiting) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: For 5 minutes, ingest of one of the shop's own topics has been waiting for the schema registry.
          action: Read the cause in the worker's log, and check the registry's address and login. Ingest resumes by itself once it answers.

      - alert: YodaLatencyHigh
        expr: job:yoda_latency_seconds:p99_5m > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: For 10 minutes, the p99 from click to list has been over 250 ms.
          action: Look for lag, CPU throttling or slow commits, and check that the workers' clocks agree with the brokers'.

      - alert: YodaNoAcceptedEvents
        expr: job_outcome:yoda_events:rate5m{outcome="accepted"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No click has been accepted for 20 minutes.
          action: If events are skipped or rejected, run `yoda-stream check events --topic` on their topic. If none arrive, check the tracker.

      - alert: YodaDeadLetters
        expr: |
          job:yoda_dead_letters:rate5m
            > on (job) 0.001 * job_outcome:yoda_events:rate5m{outcome="accepted"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: For 15 minutes, more than one record has been rejected for each 1,000 accepted clicks.
          action: Read the reasons in the console or in the `dead-letters` topic, and fix the producer or the mapping.

      - alert: YodaClicksAgedOut
        # It is counted as a worker starts, before the first scrape, where `increase` cannot see it.
        expr: sum by (job) (yoda_aged_out_total > 0 unless yoda_aged_out_total == yoda_aged_out_total offset 1h)
        labels: {severity: warning}
        annotations:
          summary: Within the hour, a worker found that Kafka had deleted clicks before they were read.
          action: Fill the gap with `yoda-stream import`, and lengthen the retention of `clicks`.

  - name: yoda-stream-learning
    rules:
      - alert: YodaModelStale
        expr: |
          max by (job) (yoda_model_age_seconds) > 6 * 3600
            unless max by (job) (yoda_model_pinned) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A worker's model is over 6 hours old, and is not pinned.
          action: Check that compaction runs, and look for refusals in its log and in `yoda-stream models list`.

      - alert: YodaCatalogStale
        expr: time() - (max by (job) (yoda_catalog_updated_timestamp_seconds) > 0) > 3 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The catalogue has not changed for 3 days.
          action: Check the job or connector that feeds it. Until then, lists may show what is out of stock.

      - alert: YodaPinForgotten
        expr: max by (job) (yoda_model_pinned) == 1
        for: 24h
        labels: {severity: warning}
        annotations:
          summary: A model version has been pinned for a day.
          action: Run `yoda-stream models unpin` once the cause is fixed. A pinned model learns nothing new.

      - alert: YodaCompactionFailed
        expr: sum by (job, outcome) (increase(yoda_compactions_total{outcome=~"failed|timed_out|out_of_memory"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A compaction failed, timed out or ran out of memory in the last 30 minutes.
          action: Read the `compaction` line of the log; raise `compaction.timeout_s` or `compaction.memory_mb` if it hit one. The old model still serves.

      - alert: YodaModelRefused
        expr: |
          sum by (job) (
            yoda_model_loads_total{outcome="refused"} > 0
              unless yoda_model_loads_total == yoda_model_loads_total offset 1h
          )
        labels: {severity: warning}
        annotations:
          summary: Within the hour, a worker could not load a model or trends that were broadcast.
          action: Read the `model refused` line of its log. If the format is newer than the worker, upgrade the worker.

      - alert: YodaHitRateFalling
        # Without 1,000 judged lists in the half hour, a fall may be chance.
        expr: |
          sum_over_time(job:yoda_hits:rate5m[30m]) / sum_over_time(job:yoda_judged_lists:rate5m[30m])
            < 0.7 * sum_over_time(job:yoda_hits:rate5m[1d]) / sum_over_time(job:yoda_judged_lists:rate5m[1d])
            and avg_over_time(job:yoda_judged_lists:rate5m[30m]) * 1800 > 1000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The live hit rate of the last half hour is under 70% of the last day's.
          action: If it fell with a new version, run `yoda-stream models rollback`. If not, look at new rules, crawlers and the share of unknown items.
