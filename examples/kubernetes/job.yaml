# A trainer for the release `stoker` in the namespace `ml`: kubectl apply --kustomize examples/kubernetes
apiVersion: batch/v1
kind: Job
metadata:
  name: train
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
        - name: trainer
          image: training:stoker
          command: [dumb-init, --single-child, --, python3, /example/train.py]
          env:
            - name: STOKER_ADDRESS
              value: k8s://ml/stoker
            - name: STOKER_TOKEN
              valueFrom:
                secretKeyRef:
                  name: stoker
                  key: token
          resources:
            requests:
              cpu: 100m
              memory: 256Mi
            # limits:
            #   nvidia.com/gpu: 1
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: example
              mountPath: /example
      volumes:
        - name: example
          configMap:
            name: train
