# A pod to copy files to and from the volume, and to make a report. See docs/first-job.md.
apiVersion: v1
kind: Pod
metadata:
  name: files
spec:
  terminationGracePeriodSeconds: 1
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: files
      image: TRAINER_IMAGE
      command: [sleep, infinity]
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: volume, mountPath: /mnt/volume}
  volumes:
    - name: volume
      persistentVolumeClaim: {claimName: training-data}
