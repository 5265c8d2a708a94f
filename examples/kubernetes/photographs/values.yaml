# Gives the workers the example's photographs, at the path that the trainers use.
# Helm replaces lists, so add any volumes of your own here.
volumes:
  - name: photographs
    persistentVolumeClaim:
      claimName: photographs
      readOnly: true
volumeMounts:
  - name: photographs
    mountPath: /photographs
    readOnly: true
