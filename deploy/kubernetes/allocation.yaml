apiVersion: v1
kind: Service
metadata: {name: allocation}
spec:
  clusterIP: None
  selector: {app: allocation}
  ports: [{name: http, port: 8000}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: allocation}
spec:
  serviceName: allocation
  replicas: 2
  selector: {matchLabels: {app: allocation}}
  template:
    metadata: {labels: {app: allocation}}
    spec:
      containers:
        - name: leafwise
          args: [serve, allocation]
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 1Gi}
  volumeClaimTemplates:
    - metadata: {name: data}  # the outage spool
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 2Gi}}
