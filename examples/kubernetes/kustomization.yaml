namespace: ml
resources: [job.yaml]
configMapGenerator:
  - name: train
    files: [train.py]
