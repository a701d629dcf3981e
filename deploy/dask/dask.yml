# The directory of running jobs, whose files the trainer writes and Dask's workers map.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: yoda-jobs
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 50Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: yoda-dask-scheduler
spec:
  selector:
    app.kubernetes.io/name: yoda-stream
    app.kubernetes.io/component: dask-scheduler
  ports:
    - {name: scheduler, port: 8786}
---
# Dask runs any code that it is sent, and tasks carry Kafka's secrets.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: yoda-dask
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: yoda-stream}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [dask-scheduler, dask-worker]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: yoda-stream}
            matchExpressions:
              - key: app.kubernetes.io/component
                operator: In
                values: [compaction, dask-scheduler, dask-worker]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: yoda-dask-scheduler
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: yoda-stream
      app.kubernetes.io/component: dask-scheduler
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: cache, emptyDir: {}}
      containers:
        - name: scheduler
          image: yoda-stream
          command: [dask, scheduler, --port=8786, --no-dashboard, "--dashboard-address=127.0.0.1:8787"]
          ports:
            - {name: scheduler, containerPort: 8786}
          volumeMounts:
            - {name: cache, mountPath: /var/cache/yoda}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 2Gi}
          readinessProbe:
            tcpSocket: {port: scheduler}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: yoda-dask-worker
spec:
  replicas: 4
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: yoda-stream
      app.kubernetes.io/component: dask-worker
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: jobs, persistentVolumeClaim: {claimName: yoda-jobs}}
      containers:
        - name: worker
          image: yoda-stream
          # Without a memory limit of its own, Dask writes no visitor data to disk.
          command:
            - sh
            - -c
            - >-
              cp -R /opt/yoda/kernels "$NUMBA_CACHE_DIR";
              exec dask worker tcp://yoda-dask-scheduler:8786
              --nthreads=1 --memory-limit=0 --no-dashboard
          env:
            - {name: POLARS_MAX_THREADS, value: "1"}
          volumeMounts:
            - {name: cache, mountPath: /var/cache/yoda}
            - {name: jobs, mountPath: /var/cache/yoda/models}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 3Gi}
