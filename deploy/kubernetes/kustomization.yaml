apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - worker.yml
  - compaction.yml

images:
  - name: yoda-stream
    newName: yoda-stream # Where you pushed the image.
    newTag: 0.1.0

configMapGenerator:
  - name: yoda-settings
    files: [yoda.toml]
    # With one lasting name, edited rules reach running workers without a restart.
    options: {disableNameSuffixHash: true}
