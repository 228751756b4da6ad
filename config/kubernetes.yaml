# One pod with two replicas of a model, on a GPU each. docs/containers.md explains it.
# Before `kubectl apply -f`, set the image and create the secret `lockstep-keys`, with the files api-keys and metrics-keys.

apiVersion: v1
kind: ConfigMap
metadata:
  name: lockstep
data:
  lockstep.ini: |
    [model]
    path = Qwen/Qwen3-8B

    [server]
    listen = 0.0.0.0:8000
    api_key_file = /etc/lockstep-keys/api-keys
    metrics_key_file = /etc/lockstep-keys/metrics-keys
    # Open requests get this long after SIGTERM. Keep terminationGracePeriodSeconds above it.
    drain_seconds = 120
    # New requests are still taken for this long, while the pod is being removed from the Service.
    drain_notice_seconds = 10

    [world]
    backend = cuda
    # The pod's GPUs are divided among them.
    replicas = 2

    [log]
    format = json
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lockstep
spec:
  replicas: 1
  # The first start downloads the model.
  progressDeadlineSeconds: 3600
  strategy:
    # The new pod is ready before the old one stops, which needs free GPUs for both. Without those, swap the two numbers.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: lockstep}
  template:
    metadata:
      labels: {app.kubernetes.io/name: lockstep}
    spec:
      terminationGracePeriodSeconds: 150
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: lockstep
          image: registry.example.com/lockstep:latest
          args: [-c, /etc/lockstep/lockstep.ini]
          env:
            # For a gated model.
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: lockstep-keys, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: "2"}
          # /live answers from the start, also while the model loads, recovers or sleeps. The daemon restarts failed
          # ranks by itself, and killing the pod for them would end every stream.
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 3
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/lockstep, readOnly: true}
            - {name: keys, mountPath: /etc/lockstep-keys, readOnly: true}
            - {name: cache, mountPath: /var/cache/lockstep}
            - {name: state, mountPath: /var/lib/lockstep}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: lockstep}
        - name: keys
          secret: {secretName: lockstep-keys, defaultMode: 0440}
        # With a persistent volume here, a new pod does not download the model again.
        - name: cache
          emptyDir: {}
        # The record of the adapters that the API has loaded. No two pods may share it.
        - name: state
          emptyDir: {}
        # NCCL needs up to 320 MiB for each rank, and the default is 64 MiB in all.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 4Gi}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: lockstep
  labels: {app.kubernetes.io/name: lockstep}
spec:
  selector: {app.kubernetes.io/name: lockstep}
  ports:
    - {name: http, port: 8000, targetPort: http}
