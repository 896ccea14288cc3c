apiVersion: v1
kind: Service
metadata: {name: analysis}
spec:
  clusterIP: None
  selector: {app: analysis}
  ports: [{name: http, port: 8000}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: analysis}
spec:
  serviceName: analysis
  replicas: 1
  selector: {matchLabels: {app: analysis}}
  template:
    metadata: {labels: {app: analysis}}
    spec:
      containers:
        - name: leafwise
          args: [serve, analysis]
          resources:
            requests: {cpu: 500m, memory: 3Gi}
            limits: {memory: 6Gi}  # a report on 10 million units that are all different
  volumeClaimTemplates:
    - metadata: {name: data}  # the ledger
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 20Gi}}
