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
