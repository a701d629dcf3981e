# The manifests of ../kubernetes, with compactions that run on Dask: kubectl apply -k deploy/dask
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../kubernetes
  - dask.yml

patches:
  - path: compaction.yml

images:
  - name: yoda-stream
    newName: yoda-stream # The same image as in ../kubernetes.
    newTag: 0.1.0
