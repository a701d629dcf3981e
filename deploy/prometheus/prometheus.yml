global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - recording.yml
  - alerts.yml

scrape_configs:
  # The rules treat each job whose name starts with `yoda` as one installation.
  - job_name: yoda-stream
    static_configs:
      - targets: ["worker-1:6066", "worker-2:6066"]
