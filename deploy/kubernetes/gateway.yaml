# TLS and routes. Keep the gateway's access log off: a query can name a person, and a path can hold a response's secret.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: pavio
  namespace: pavio
spec:
  # Any class that supports InferencePool. With another, leave istio.yaml out.
  gatewayClassName: istio
  listeners:
    - name: https
      hostname: llm.example.com
      port: 443
      protocol: HTTPS
      tls:
        mode: Terminate
        certificateRefs:
          - name: pavio-tls
---
# /metrics needs no key, so no rule matches it, and none may be a catch-all.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: pavio
  namespace: pavio
spec:
  parentRefs:
    - name: pavio
  rules:
    - matches:
        - {method: POST, path: {type: Exact, value: /v1/chat/completions}}
        - {method: POST, path: {type: Exact, value: /v1/completions}}
        - {method: POST, path: {type: Exact, value: /v1/responses}}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: pavio}
      # No limit: some gateways would cut a reply after 15 s.
      timeouts: {request: 0s}
    # These go to any replica. Of them only /v1/messages waits for the engine, and the picker has not been tried with it.
    - matches:
        - path: {type: PathPrefix, value: /v1}
        - path: {type: PathPrefix, value: /admin}
        - path: {type: PathPrefix, value: /console}
        - path: {type: Exact, value: /tokenize}
        - path: {type: Exact, value: /detokenize}
        - path: {type: Exact, value: /health}
      backendRefs:
        - {name: pavio, port: 8000}
      timeouts: {request: 0s}
