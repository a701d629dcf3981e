apiVersion: apps/v1
kind: Deployment
metadata:
  name: yoda-compaction
spec:
  template:
    spec:
      securityContext: {fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      volumes:
        - {name: jobs, persistentVolumeClaim: {claimName: yoda-jobs}}
      containers:
        - name: compaction
          env:
            - {name: YODA_COMPACTION__DASK_SCHEDULER, value: "tcp://yoda-dask-scheduler:8786"}
          volumeMounts:
            - {name: jobs, mountPath: /var/cache/yoda/models}
