namespace: ml
# Or jobset.yaml, or kubeflow.yaml.
resources: [job.yaml]
configMapGenerator:
  - name: photographs
    files: [train.py, photographs.py]
    options:
      # Kustomize would not put the longer name into those two.
      disableNameSuffixHash: true
