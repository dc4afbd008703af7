# A sweep as a KubeRay job on EKS, with an MLflow server that outlives it. docs/aws.md explains it.
# First replace YOUR_IMAGE, ACCOUNT and BUCKET, and make MLflow's login, without which no pod starts:
#   kubectl create secret generic mlflow-login --from-literal=password="$(openssl rand -hex 24)" --from-literal=csrf-key="$(openssl rand -hex 24)"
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
          # The one user is made anew from the Secret at each start, so a restart takes up a new password.
          command:
            - bash
            - -ec
            - |
              folder=`mktemp -d`
              export MLFLOW_AUTH_CONFIG_PATH=$folder/auth.ini
              cat > $MLFLOW_AUTH_CONFIG_PATH <<END
              [mlflow]
              default_permission = NO_PERMISSIONS
              database_uri = sqlite:///$folder/users.db
              admin_username = sweep
              admin_password = ${PASSWORD:?}
              auth_cache_ttl_seconds = 60
              END
              exec mlflow server "$@"
            - mlflow
          args:
            - --app-name=basic-auth
            - --host=0.0.0.0
            - --port=5000
            - --workers=2
            - --allowed-hosts=mlflow:5000,localhost:*,127.0.0.1:*  # the driver, and `kubectl port-forward`
            - --backend-store-uri=sqlite:////data/mlflow.db
            - --artifacts-destination=s3://BUCKET/mlflow
          env:
            - {name: PASSWORD, valueFrom: {secretKeyRef: {name: mlflow-login, key: password}}}
            - {name: MLFLOW_FLASK_SERVER_SECRET_KEY, valueFrom: {secretKeyRef: {name: mlflow-login, key: csrf-key}}}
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
# Where the network plugin enforces this, other pods cannot even try the login. EKS's does not, by default.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: mlflow}
spec:
  podSelector: {matchLabels: {app: mlflow}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {mlflow-client: "true"}}}]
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
        metadata: {labels: {mlflow-client: "true"}}
        spec:
          serviceAccountName: sweep-head
          containers:
            - name: head
              image: YOUR_IMAGE
              env:  # only the driver writes to MLflow. In runtimeEnvYAML, these would reach every trial too
                - {name: MLFLOW_TRACKING_URI, value: "http://mlflow:5000"}
                - {name: MLFLOW_TRACKING_USERNAME, value: sweep}
                - {name: MLFLOW_TRACKING_PASSWORD, valueFrom: {secretKeyRef: {name: mlflow-login, key: password}}}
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
