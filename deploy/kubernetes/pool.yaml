# The replicas as an InferencePool, and the endpoint picker that chooses one of them for each completion.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: pavio
  namespace: pavio
spec:
  selector:
    matchLabels: {app: pavio}
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: pavio-picker
    port: {number: 9002}
    # Any replica can answer any request, so a picker that is down costs only an even load.
    failureMode: FailOpen
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: pavio-picker
  namespace: pavio
data:
  # The default parser would write each body anew with its keys sorted, which reorders a schema's properties, and would
  # refuse a prompt of tokens. This one forwards the bytes. The scorers read the vllm:* gauges of /metrics; none that
  # needs the prompt, such as prefix-cache-scorer, can be added.
  plugins.yaml: |
    apiVersion: inference.networking.x-k8s.io/v1alpha1
    kind: EndpointPickerConfig
    plugins:
      - type: queue-scorer
      - type: kv-cache-utilization-scorer
      - type: passthrough-parser
    parser:
      pluginRef: passthrough-parser
    schedulingProfiles:
      - name: default
        plugins:
          - {pluginRef: queue-scorer, weight: 2}
          - {pluginRef: kv-cache-utilization-scorer, weight: 1}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pavio-picker
  namespace: pavio
spec:
  replicas: 1
  selector:
    matchLabels: {app: pavio-picker}
  template:
    metadata:
      labels: {app: pavio-picker}
    spec:
      serviceAccountName: pavio-picker
      # Replies stream through it, so it gets as long as a replica.
      terminationGracePeriodSeconds: 70
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: picker
          image: registry.k8s.io/gateway-api-inference-extension/epp:v1.5.0
          args:
            - --pool-name=pavio
            - --pool-namespace=pavio
            - --config-file=/etc/picker/plugins.yaml
            - --grpc-port=9002
            - --grpc-health-port=9003
            - --zap-encoder=json
            - --tracing=false
            # Checking a scraper's token would take a ClusterRole. The profiler shares that open port, so it is off.
            - --metrics-endpoint-auth=false
            - --enable-pprof=false
          ports:
            - {name: grpc, containerPort: 9002}
            - {name: grpc-health, containerPort: 9003}
            - {name: metrics, containerPort: 9090}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          readinessProbe:
            grpc: {port: 9003, service: inference-extension}
            periodSeconds: 5
          livenessProbe:
            grpc: {port: 9003, service: inference-extension}
            initialDelaySeconds: 15
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/picker, readOnly: true}
      volumes:
        - name: config
          configMap: {name: pavio-picker}
---
apiVersion: v1
kind: Service
metadata:
  name: pavio-picker
  namespace: pavio
spec:
  selector: {app: pavio-picker}
  ports:
    - {name: grpc, port: 9002, targetPort: grpc, appProtocol: http2}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: pavio-picker
  namespace: pavio
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: pavio-picker
  namespace: pavio
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    verbs: [get, list, watch]
  # It watches these kinds too, though none is used here.
  - apiGroups: [inference.networking.x-k8s.io]
    resources: [inferenceobjectives, inferencemodelrewrites]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: pavio-picker
  namespace: pavio
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: pavio-picker}
subjects:
  - {kind: ServiceAccount, name: pavio-picker, namespace: pavio}
