# A pod to run the GPU kit in. See docs/gpu-kit.md.
apiVersion: v1
kind: Pod
metadata:
  name: kit
spec:
  terminationGracePeriodSeconds: 1
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: kit
      image: TRAINER_IMAGE
      command: [sleep, infinity]
      resources:
        requests: {cpu: 16}
        limits: {nvidia.com/gpu: 1, memory: 128Gi}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: volume, mountPath: /mnt/volume}
        - {name: shm, mountPath: /dev/shm}
  volumes:
    - name: volume
      persistentVolumeClaim: {claimName: training-data}
    - name: shm
      emptyDir: {medium: Memory}
