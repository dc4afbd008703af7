# A sweep as a KubeRay job on EKS, with an MLflow server that outlives it. docs/aws.md explains it.
# First replace YOUR_IMAGE, ACCOUNT and BUCKET.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sweep
  annotations: {eks.amazonaws.com/role-arn: "arn:aws:iam::ACCOUNT:role/sweep"}
---
# The head has its own, because KubeRay gives that one the autoscaler's rights over pods.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sweep-head
  annotations: {eks.amazonaws.com/role-arn: "arn:aws:iam::ACCOUNT:role/sweep"}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: mlflow}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 20Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: mlflow}
spec:
  replicas: 1
  strategy: {type: Recreate}  # one server at a time for one SQLite file
  selector: {matchLabels: {app: mlflow}}
  template:
    metadata: {labels: {app: mlflow}}
    spec:
      serviceAccountName: sweep
      enableServiceLinks: false  # they would set MLFLOW_PORT to an address
      securityContext: {fsGroup: 1000}  # so that an image's user other than root can write to the volume
      volumes: [{name: data, persistentVolumeClaim: {claimName: mlflow}}]
      containers:
        - name: mlflow
          image: YOUR_IMAGE
          command: [mlflow, server]
          args:
            - --host=0.0.0.0
            - --port=5000
            - --workers=2
            - --allowed-hosts=mlflow:5000,localhost:*,127.0.0.1:*  # the driver, and `kubectl port-forward`
            - --backend-store-uri=sqlite:////data/mlflow.db
            - --artifacts-destination=s3://BUCKET/mlflow
          env:
            - {name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"}
            - {name: MLFLOW_DISABLE_TELEMETRY, value: "true"}
          volumeMounts: [{name: data, mountPath: /data}]
          readinessProbe: {httpGet: {path: /health, port: 5000}}
          resources: {limits: {cpu: "1", memory: 2Gi}}
---
apiVersion: v1
kind: Service
metadata: {name: mlflow}
spec:
  selector: {app: mlflow}
  ports: [{port: 5000}]
---
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: emotion}
spec:
  entrypoint: python -m orchestrator run /app/sweeps/emotion.yaml resources.accelerator=gpu
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    env_vars:
      SWEEP_STORE: s3://BUCKET/sweeps
      MLFLOW_TRACKING_URI: http://mlflow:5000
      MLFLOW_DISABLE_TELEMETRY: "true"
  rayClusterSpec:
    rayVersion: 2.61.0  # KubeRay refuses token authentication without it
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2}
    # KubeRay mounts a /dev/shm as large as each Ray container's memory limit.
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          serviceAccountName: sweep-head
          containers:
            - name: head
              image: YOUR_IMAGE
              resources: {limits: {cpu: "4", memory: 16Gi}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: sweep
            terminationGracePeriodSeconds: 110  # above the drain, and within EC2's two minutes of notice
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: worker
                image: YOUR_IMAGE
                env: [{name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "100"}]  # for a step and a checkpoint
                resources: {limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}}
