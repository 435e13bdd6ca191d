# UNTESTED: this has never been applied to a cluster. Set `image` to your build of the Dockerfile, and make the key:
#   kubectl create secret generic octavo --from-literal=api-key="$(openssl rand -hex 32)"
apiVersion: v1
kind: ConfigMap
metadata:
  name: octavo
data:
  octavo.toml: |
    format = 1
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    host = "0.0.0.0"
    port = 8000
    api_key_file = "/etc/octavo-key/api-key"
    device = "cuda"
    drain_timeout_s = 30
    log_format = "json"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: octavo
spec:
  replicas: 1
  progressDeadlineSeconds: 7500
  selector:
    matchLabels: {app: octavo}
  template:
    metadata:
      labels: {app: octavo}
    spec:
      # The Service below would otherwise set OCTAVO_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The pause in preStop, then drain_timeout_s, then 15 s or more.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        # Otherwise each mount changes every file's status, and the weight cache takes the checkpoint for a new one.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: octavo
          image: octavo:0.1.0
          args: [--config, /etc/octavo/octavo.toml]
          ports:
            - {name: http, containerPort: 8000}
          resources:
            # tensor_parallel times pipeline_parallel times replicas, as octavo.toml gives them.
            limits: {nvidia.com/gpu: 1}
          # Two hours to download and load.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 1440
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # It passes through a recovery and a drain, which a restart of the container would cut short.
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # A drain refuses new requests, so the Service must stop sending them first.
            preStop:
              exec: {command: [sleep, "10"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/octavo, readOnly: true}
            - {name: key, mountPath: /etc/octavo-key, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: config, configMap: {name: octavo}}
        - {name: key, secret: {secretName: octavo, defaultMode: 0440}}
        # With a persistent volume here, a new pod does not download the model again, nor round it again on a CPU.
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        # NCCL needs more than a container's usual 64 MB.
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: octavo
spec:
  selector: {app: octavo}
  ports:
    - {name: http, port: 8000, targetPort: http}
