# Two replicas on one PostgreSQL ledger. docs/deploy.md makes the namespace, the Secret and the first key.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pavio
  namespace: pavio
spec:
  replicas: 2
  # Above the start-up probe's limit.
  progressDeadlineSeconds: 2400
  strategy:
    # A third pod would wait for a third GPU.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: pavio}
  template:
    metadata:
      labels: {app: pavio}
    spec:
      # The Service named pavio would set PAVIO_PORT=tcp://…, which Pavio reads as --port.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The pause before stopping, PAVIO_DRAIN, and more than 10 s to record the requests that were cut.
      terminationGracePeriodSeconds: 70
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: pavio}
      containers:
        - name: pavio
          # Build Dockerfile.cuda, and push it to a registry of yours.
          image: registry.example.com/pavio:cuda
          args: [serve]
          env:
            # Keep a commit after the @: each new pod downloads anew, and replicas would otherwise come to differ.
            - {name: PAVIO_MODEL, value: qwen3-8b@b968826d9c46dd6066d109eabc6255188de91218}
            - name: PAVIO_LEDGER
              valueFrom:
                secretKeyRef: {name: pavio, key: ledger-url}
            - {name: PAVIO_SIGNING_KEY, value: /etc/pavio/signing.key}
            - {name: PAVIO_DRAIN, value: 30s}
            - {name: PAVIO_LOG_FORMAT, value: json}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "2", memory: 16Gi, ephemeral-storage: 30Gi}
            limits: {nvidia.com/gpu: 1}
          # A new pod downloads the model, and gets 30 minutes for it.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          # Ten minutes, since /health also fails while PostgreSQL is away. A restart does not mend that, and loses
          # the records that wait to be written. After a device error Pavio exits by itself.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 30
            timeoutSeconds: 5
            failureThreshold: 20
          lifecycle:
            # Pavio stops accepting at SIGTERM, so the gateway and the picker must have dropped the pod by then.
            preStop:
              sleep: {seconds: 10}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /home/pavio}
            - {name: tmp, mountPath: /tmp}
            - {name: signing-key, mountPath: /etc/pavio, readOnly: true}
      volumes:
        # Models and compiled kernels, which a new pod can get again.
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - name: signing-key
          secret:
            secretName: pavio
            # 0440: the file belongs to root, and Pavio reads it through fsGroup.
            defaultMode: 288
            items:
              - {key: signing.key, path: signing.key}
---
# For the routes that do not go through the picker.
apiVersion: v1
kind: Service
metadata:
  name: pavio
  namespace: pavio
spec:
  selector: {app: pavio}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pavio
  namespace: pavio
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: pavio}
