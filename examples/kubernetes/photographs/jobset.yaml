# job.yaml as a JobSet. It has only been rendered: no JobSet controller has run it.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: photographs
spec:
  # If a rank fails, both start again, from the checkpoint.
  failurePolicy:
    maxRestarts: 10
  replicatedJobs:
    - name: ranks
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          completions: 2
          parallelism: 2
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
                - name: trainer
                  image: training:stoker
                  command: [dumb-init, --single-child, --, torchrun]
                  args:
                    - --nnodes=2
                    - --nproc-per-node=1
                    - --node-rank=$(JOB_COMPLETION_INDEX)
                    - --master-addr=photographs-ranks-0-0.photographs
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
