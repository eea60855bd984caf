# A job with an agent of its own, for clusters that allow no hostPath or hostPID.
# It needs Kubernetes 1.29, the Secret of node-agent.yaml, and one with AWS_* variables.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    metadata:
      labels: { kinestream/scrape: "true" }
    spec:
      restartPolicy: Never
      shareProcessNamespace: true # to read the job's stacks
      terminationGracePeriodSeconds: 60
      initContainers:
        - name: agent
          image: my-job:1-kinestream
          restartPolicy: Always # which makes it a sidecar, stopped once the job has ended
          command: [kinestream, serve]
          args:
            - --budget=1
            - --socket=/run/kinestream/agent.sock
            - --trace-dir=/var/lib/kinestream
            - --listen=0.0.0.0:9477
            - --upload=s3://my-bucket/kinestream
          envFrom:
            - secretRef: { name: s3-credentials, optional: true }
          env:
            - name: KINESTREAM_TOKEN
              valueFrom:
                secretKeyRef: { name: kinestream, key: token }
          ports:
            - { name: kinestream, containerPort: 9477 }
          # No start-up or readiness probe, either of which would hold up the job.
          livenessProbe:
            httpGet: { path: /healthz, port: kinestream }
            initialDelaySeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: { cpu: 500m, memory: 500Mi }
            limits: { cpu: "2", memory: 1500Mi }
          volumeMounts:
            - { name: socket, mountPath: /run/kinestream }
            - { name: traces, mountPath: /var/lib/kinestream }
      containers:
        - name: train
          image: my-job:1-kinestream
          command: [kinestream, run, --attach=/run/kinestream/agent.sock, --join-later]
          args: [--job=train, --, python, train.py]
          env:
            - name: KINESTREAM_TOKEN
              valueFrom:
                secretKeyRef: { name: kinestream, key: token }
          resources:
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: socket, mountPath: /run/kinestream }
      volumes:
        - name: socket
          emptyDir: {}
        - name: traces
          emptyDir: { sizeLimit: 6Gi }
