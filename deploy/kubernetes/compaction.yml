apiVersion: apps/v1
kind: Deployment
metadata:
  name: yoda-compaction
spec:
  replicas: 1
  # Two at once would do no harm, but would need the memory twice.
  strategy: {type: Recreate}
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: yoda-stream
      app.kubernetes.io/component: compaction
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
      containers:
        - name: compaction
          image: yoda-stream
          args: [compact]
          ports:
            - {name: http, containerPort: 9464}
          env:
            - {name: YODA_CONFIG, value: /etc/yoda/yoda.toml}
          envFrom:
            - secretRef: {name: yoda-secrets}
          volumeMounts:
            - {name: cache, mountPath: /var/cache/yoda}
            - {name: settings, mountPath: /etc/yoda, readOnly: true}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: "1", memory: 3Gi}
            limits: {memory: 4608Mi}
          startupProbe:
            httpGet: {path: /metrics, port: http}
            periodSeconds: 2
            failureThreshold: 60
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /metrics, port: http}
            periodSeconds: 10
            failureThreshold: 6
            timeoutSeconds: 5
