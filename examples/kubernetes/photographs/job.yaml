# Two ranks for the release `stoker` in the namespace `ml`: kubectl apply --kustomize examples/kubernetes/photographs
# It needs the claims `photographs` and `checkpoints`, and an image with torch and Pillow: see docs/kubernetes.md.
apiVersion: batch/v1
kind: Job
metadata:
  name: photographs
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # A rank fails when the other goes. Both then start again, from the checkpoint.
  backoffLimit: 10
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
  template:
    spec:
      restartPolicy: Never
      subdomain: photographs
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
            - --master-addr=photographs-0.photographs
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
                  fieldPath: metadata.labels['batch.kubernetes.io/job-name']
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
# It gives the first rank the name photographs-0.photographs.
apiVersion: v1
kind: Service
metadata:
  name: photographs
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: photographs
