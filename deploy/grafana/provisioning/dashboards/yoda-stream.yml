apiVersion: 1
providers:
  - name: yoda-stream
    type: file
    options:
      path: /etc/grafana/dashboards
