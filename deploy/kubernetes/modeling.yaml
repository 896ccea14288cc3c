apiVersion: v1
kind: Service
metadata: {name: modeling}
spec:
  clusterIP: None
  selector: {app: modeling}
  ports: [{name: http, port: 8000}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: modeling}
spec:
  serviceName: modeling
  replicas: 1
  selector: {matchLabels: {app: modeling}}
  template:
    metadata: {labels: {app: modeling}}
    spec:
      containers:
        - name: leafwise
          args: [serve, modeling]
          resources:
            requests: {cpu: "1", memory: 3Gi}
            limits: {memory: 3Gi}
  volumeClaimTemplates:
    - metadata: {name: data}  # the ledger
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 20Gi}}
