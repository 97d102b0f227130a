# Only for Istio, which must be told that the picker speaks TLS, with a certificate that it signs itself at each start.
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata:
  name: pavio-picker
  namespace: pavio
spec:
  host: pavio-picker.pavio.svc.cluster.local
  trafficPolicy:
    tls:
      mode: SIMPLE
      insecureSkipVerify: true
---
# Pavio closes a connection after 40 idle seconds, and a request sent at that moment would get a 503.
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata:
  name: pavio
  namespace: pavio
spec:
  # Istio reaches an InferencePool through a Service whose name it makes up.
  host: "*.pavio.svc.cluster.local"
  trafficPolicy:
    connectionPool:
      http: {idleTimeout: 30s}
