# An agent on each GPU node, which that node's jobs join. Make its token first:
#   kubectl create secret generic kinestream --from-literal=token="$(openssl rand -hex 16)"
# The image is one built by deploy/Dockerfile.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kinestream
spec:
  selector:
    matchLabels: { app: kinestream }
  template:
    metadata:
      labels: { app: kinestream, kinestream/scrape: "true" }
    spec:
      hostPID: true # to read the jobs' stacks
      runtimeClassName: nvidia # or GPU Operator 25.10 and later ignore NVIDIA_VISIBLE_DEVICES
      nodeSelector: { nvidia.com/gpu.present: "true" }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      terminationGracePeriodSeconds: 60
      containers:
        - name: agent
          image: my-job:1-kinestream
          # With this umask, jobs of any user can join.
          command: [sh, -c, 'umask 0 && exec kinestream serve "$@"', "-"]
          args:
            - --budget=1
            - --socket=/run/kinestream/agent.sock
            - --trace-dir=/var/lib/kinestream
            - --listen=0.0.0.0:9477
          env:
            - name: KINESTREAM_TOKEN
              valueFrom:
                secretKeyRef: { name: kinestream, key: token }
            # NVML for all GPUs, without taking one from the jobs.
            - { name: NVIDIA_VISIBLE_DEVICES, value: all }
          ports:
            - { name: kinestream, containerPort: 9477, hostPort: 9477 }
          readinessProbe:
            httpGet: { path: /healthz, port: kinestream }
          livenessProbe:
            httpGet: { path: /healthz, port: kinestream }
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: { cpu: "1", memory: 600Mi }
            limits: { cpu: "2", memory: 1500Mi }
          securityContext:
            runAsUser: 0
            capabilities: { drop: [ALL], add: [SYS_PTRACE, DAC_READ_SEARCH] }
          volumeMounts:
            - { name: socket, mountPath: /run/kinestream }
            - { name: traces, mountPath: /var/lib/kinestream }
      volumes:
        - name: socket
          hostPath: { path: /run/kinestream, type: DirectoryOrCreate }
        - name: traces
          hostPath: { path: /var/lib/kinestream, type: DirectoryOrCreate }
---
# A job that joins its node's agent.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: train
          image: my-job:1-kinestream
          command: [kinestream, run, --attach=/run/kinestream/agent.sock, --join-later]
          args: [--job=train, --, python, train.py]
          env:
            - name: NODE
              valueFrom:
                fieldRef: { fieldPath: status.hostIP }
            - { name: KINESTREAM_URL, value: "http://$(NODE):9477/" }
            - name: KINESTREAM_TOKEN
              valueFrom:
                secretKeyRef: { name: kinestream, key: token }
          resources:
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: socket, mountPath: /run/kinestream, readOnly: true }
      volumes:
        - name: socket
          hostPath: { path: /run/kinestream, type: DirectoryOrCreate }
