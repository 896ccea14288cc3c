apiVersion: v1
kind: Service
metadata: {name: ingestion}
spec:
  clusterIP: None
  selector: {app: ingestion}
  ports: [{name: http, port: 8000}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: ingestion}
spec:
  serviceName: ingestion
  replicas: 2
  selector: {matchLabels: {app: ingestion}}
  template:
    metadata: {labels: {app: ingestion}}
    spec:
      containers:
        - name: leafwise
          args: [serve, ingestion]
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 1Gi}
      volumes: [{name: data, emptyDir: {}}]
