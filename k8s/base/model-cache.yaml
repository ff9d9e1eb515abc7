# Every pod mounts it, so that a model is downloaded once.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: thoughtbeam-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
