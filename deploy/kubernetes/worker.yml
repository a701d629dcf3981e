apiVersion: apps/v1
kind: Deployment
metadata:
  name: yoda-worker
spec:
  replicas: 2
  minReadySeconds: 10
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: yoda-stream
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      # A Service named `yoda` would otherwise set YODA_* variables.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: settings, configMap: {name: yoda-settings}}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: *labels}
      containers:
        - name: worker
          image: yoda-stream
          args: [worker, --no-compaction]
          ports:
            - {name: http, containerPort: 6066}
          env:
            - {name: YODA_CONFIG, value: /etc/yoda/yoda.toml}
            # Where pods have IPv6 addresses, add {name: YODA_WEB__HOST, value: "::"}.
            - name: YODA_WORKER__ADVERTISE
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          envFrom:
            - secretRef: {name: yoda-secrets}
          volumeMounts:
            - {name: cache, mountPath: /var/cache/yoda}
            - {name: settings, mountPath: /etc/yoda, readOnly: true}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          # No CPU limit: a worker uses one core, and throttling would show as latency.
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
            timeoutSeconds: 2
          # Patient, because the others all restore partitions at once when a worker leaves.
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            failureThreshold: 12
            timeoutSeconds: 3
          # /healthz fails while Kafka is away too, and a restart then would only stop the read API.
          livenessProbe:
            httpGet: {path: /metrics, port: http}
            periodSeconds: 10
            failureThreshold: 6
            timeoutSeconds: 5
          lifecycle:
            # Time for the Service to stop sending requests here.
            preStop: {exec: {command: [sleep, "5"]}}
---
apiVersion: v1
kind: Service
metadata:
  name: yoda-worker
spec:
  selector:
    app.kubernetes.io/name: yoda-stream
    app.kubernetes.io/component: worker
  ports:
    - {name: http, port: 6066, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: yoda-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: yoda-stream
      app.kubernetes.io/component: worker
