# A team's pool: helm install stoker charts/stoker --namespace ml --values examples/kubernetes/values.yaml
image:
  repository: training
  tag: stoker

# A module of that image.
preload: ["vision.imagenet:train"]

resources:
  requests:
    cpu: "15"
    memory: 48Gi
  limits:
    memory: 48Gi

autoscaling:
  enabled: true
  minReplicas: 4
  maxReplicas: 16

volumes:
  - name: data
    persistentVolumeClaim:
      claimName: imagenet
      readOnly: true
volumeMounts:
  - name: data
    mountPath: /data
    readOnly: true

nodeSelector:
  pool: cpu
