# Kafka, two workers, the generated shop, Prometheus and Grafana: see docs/operations.md.
name: yoda-stream

x-environment: &environment
  YODA_BROKER: kafka:19092
  YODA_NAMESPACE: demo
  YODA_KAFKA__PARTITIONS: "4"

x-yoda: &yoda
  build:
    context: .
    dockerfile: deploy/Dockerfile
  environment: *environment
  init: true
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: on-failure
  depends_on:
    kafka: {condition: service_healthy}

x-worker: &worker
  <<: *yoda
  command: [worker]
  stop_grace_period: 15s
  environment:
    <<: *environment
    YODA_WEB__STOREFRONT: "true"
    # Taken from your shell. Without its token, the console or the read API stays closed.
    YODA_WEB__CONSOLE_TOKEN:
    YODA_WEB__READ_TOKEN:
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - import http.client as h; c = h.HTTPConnection('127.0.0.1', 6066); c.request('GET', '/readyz'); assert c.getresponse().status == 200
    interval: 10s
    start_period: 60s

services:
  kafka:
    image: apache/kafka:4.4.0
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INSIDE://:19092,OUTSIDE://:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,OUTSIDE://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 20s
      start_period: 60s

  worker-1:
    <<: *worker
    ports: ["127.0.0.1:6066:6066"]

  worker-2:
    <<: *worker
    ports: ["127.0.0.1:6067:6066"]

  shop:
    <<: *yoda
    command: [shop, --namespace, demo]

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./deploy/prometheus:/etc/prometheus:ro"]

  grafana:
    image: grafana/grafana:12.3.1
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Anyone on this machine may look, and there is no account with a known password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/yoda-stream.json
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro

volumes:
  kafka:
