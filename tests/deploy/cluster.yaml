apiVersion: v1
kind: Namespace
metadata:
  name: restricted
  labels: {pod-security.kubernetes.io/warn: restricted} # `enforce` looks at pods only, not at Deployments
---
# Stands in for the Prometheus operator's definition, with only the fields that the chart uses.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: servicemonitors.monitoring.coreos.com
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: ServiceMonitor, plural: servicemonitors}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [selector, endpoints]
              properties:
                selector:
                  type: object
                  properties:
                    matchLabels: {type: object, additionalProperties: {type: string}}
                endpoints:
                  type: array
                  items:
                    type: object
                    properties:
                      port: {type: string}
                      path: {type: string}
                      interval: {type: string}
                      params: {type: object, additionalProperties: {type: array, items: {type: string}}}
                      authorization:
                        type: object
                        properties:
                          credentials: {type: object, properties: {name: {type: string}, key: {type: string}}}
                      relabelings:
                        type: array
                        items: {type: object, properties: {targetLabel: {type: string}, replacement: {type: string}}}
---
# Likewise for the Gateway API.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: httproutes.gateway.networking.k8s.io
  annotations: {api-approved.kubernetes.io: "unapproved, a stand-in for tests"}
spec:
  group: gateway.networking.k8s.io
  scope: Namespaced
  names: {kind: HTTPRoute, plural: httproutes}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                parentRefs:
                  type: array
                  items: {type: object, required: [name], properties: {name: {type: string}}}
                hostnames: {type: array, items: {type: string}}
                rules:
                  type: array
                  items:
                    type: object
                    properties:
                      matches:
                        type: array
                        items:
                          type: object
                          properties:
                            path:
                              type: object
                              properties: {type: {type: string, enum: [Exact, PathPrefix]}, value: {type: string}}
                      timeouts:
                        type: object
                        properties:
                          request: {type: string, pattern: "^([0-9]{1,5}(h|m|s|ms)){1,4}$"}
                      backendRefs:
                        type: array
                        items: {type: object, properties: {name: {type: string}, port: {type: integer}}}
