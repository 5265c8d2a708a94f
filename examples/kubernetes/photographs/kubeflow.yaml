# job.yaml for Kubeflow Trainer 2. It has only been rendered: no Kubeflow has run it.
# Kubeflow gives torchrun its rank and the first rank's address, in PET_* variables.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: photographs
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      # If a rank fails, both start again, from the checkpoint.
      failurePolicy:
        maxRestarts: 10
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimit: 0
              template:
                spec:
                  restartPolicy: Never
                  securityContext:
                    runAsNonRoot: true
                    runAsUser: 10001
                    seccompProfile:
                      type: RuntimeDefault
                  containers:
                    - name: node
                      image: training:stoker
                      command: [dumb-init, --single-child, --, torchrun]
                      args:
                        - /example/train.py
                        - /photographs
                        - /checkpoints/$(STOKER_RUN).pt
                      env:
                        - name: STOKER_ADDRESS
                          value: k8s://ml/stoker
                        - name: STOKER_TOKEN
                          valueFrom:
                            secretKeyRef:
                              name: stoker
                              key: token
                        # The dashboard shows both ranks as one run of this name.
                        - name: STOKER_RUN
                          valueFrom:
                            fieldRef:
                              fieldPath: metadata.labels['jobset.sigs.k8s.io/jobset-name']
                        # torch asks for the user's name, which the image does not know.
                        - name: USER
                          value: trainer
                        - name: OMP_NUM_THREADS
                          value: "1"
                      resources:
                        requests:
                          cpu: 100m
                          memory: 512Mi
                        # limits:
                        #   nvidia.com/gpu: 1
                      securityContext:
                        allowPrivilegeEscalation: false
                        capabilities:
                          drop: [ALL]
                      volumeMounts:
                        - name: example
                          mountPath: /example
                        - name: photographs
                          mountPath: /photographs
                          readOnly: true
                        - name: checkpoints
                          mountPath: /checkpoints
                  volumes:
                    - name: example
                      configMap:
                        name: photographs
                    - name: photographs
                      persistentVolumeClaim:
                        claimName: photographs
                        readOnly: true
                    - name: checkpoints
                      persistentVolumeClaim:
                        claimName: checkpoints
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: photographs
spec:
  runtimeRef:
    kind: TrainingRuntime
    name: photographs
  trainer:
    numNodes: 2
    numProcPerNode: 1
