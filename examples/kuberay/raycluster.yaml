# A CPU head and 0 to 8 MI300X worker pods. It needs KubeRay 1.6 or later, AMD's device plugin, and the
# image of the Dockerfile beside it. It has not been launched on real MI300 nodes. See docs/cloud.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: rayreplay
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}  # Ray does not start without a token: the operator makes one, in a Secret
  enableInTreeAutoscaling: true
  autoscalerOptions:
    idleTimeoutSeconds: 300
    upscalingMode: Aggressive
  headGroupSpec:
    serviceType: ClusterIP  # reach the job API with `kubectl port-forward`
    rayStartParams: {}
    template:
      spec:
        containers:
          - name: head
            image: REGISTRY/rayreplay
            env:  # or Ray Client connections fail at random: see docs/notebook.md
              - {name: GRPC_ENABLE_FORK_SUPPORT, value: "0"}
            resources:
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs:
    - groupName: mi300x
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          tolerations:
            - {key: amd.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: worker
              image: REGISTRY/rayreplay
              securityContext:
                capabilities: {add: [IPC_LOCK]}
              resources:
                limits:
                  cpu: "88"
                  memory: 1024Gi
                  amd.com/gpu: "8"
                  # For InfiniBand, add the resource that your RDMA device plugin offers, such as
                  # rdma/ib: "8"
