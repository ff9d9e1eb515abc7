# Holds Ray's state, so that workers go on serving while the head restarts.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: thoughtbeam-redis
spec:
  serviceName: thoughtbeam-redis
  selector:
    matchLabels: {thoughtbeam: redis}
  template:
    metadata:
      labels: {thoughtbeam: redis}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:7.2
          args: [--appendonly, "yes", --requirepass, $(PASSWORD)]
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {name: thoughtbeam, key: redis-password}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          readinessProbe:
            tcpSocket: {port: 6379}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 512Mi}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: thoughtbeam-redis
spec:
  selector: {thoughtbeam: redis}
  ports:
    - port: 6379
