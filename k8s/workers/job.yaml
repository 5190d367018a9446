# Edit the spec, not this file. Rendered in this folder by: tflaunch render k8s -o job.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: workers
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: workers
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: workers
---
apiVersion: v1
kind: Service
metadata:
  name: workers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: workers
---
apiVersion: batch/v1
kind: Job
metadata:
  name: workers
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimitPerIndex: 2
  maxFailedIndexes: 0
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
      - action: FailJob
        onExitCodes:
          operator: In
          values: [65, 78, 124, 126, 127]
      - action: Ignore
        onExitCodes:
          operator: In
          values: [79]
  template:
    metadata:
      labels:
        app.kubernetes.io/name: workers
    spec:
      restartPolicy: Never
      subdomain: workers
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - key: nvidia.com/gpu.slices.gi
                    operator: DoesNotExist
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: workers
          image: tflaunch:latest
          env:
            - name: TFLAUNCH_SPEC_YAML
              value: |
                # replaces devices.yaml
                gpus:
                  count: 1
                strategy:
                  all_reduce: nccl
                workers:
                  count: 2
                checkpoint:
                  dir: outputs/checkpoints
            - name: TFLAUNCH_WORKERS
              value: workers-0.workers,workers-1.workers
            - name: TFLAUNCH_KUBERNETES_JOB
              value: "1"
            - name: TFLAUNCH_SUBMISSION
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['controller-uid']
          resources:
            requests:
              cpu: "500m"
              memory: 2Gi
            limits:
              nvidia.com/gpu: 1
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: shm
              mountPath: /dev/shm
            - name: claim-0
              mountPath: /app/outputs
      volumes:
        - name: shm
          emptyDir:
            medium: Memory
            sizeLimit: 1Gi
        - name: claim-0
          persistentVolumeClaim:
            claimName: results
