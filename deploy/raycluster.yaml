# A Ray cluster on GKE that grows to two v6e-16 slices. Replace IMAGE with an image from the Dockerfile beside this.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: slices
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    # A slice's first pods are idle while the others still pull the image. Removing one would remove the slice.
    idleTimeoutSeconds: 600
    env:
      # Ray asks for only 10 hosts at a time, and then rounds down to whole slices. Larger slices would never come.
      - name: AUTOSCALER_MAX_CONCURRENT_LAUNCHES
        value: "1000"
  headGroupSpec:
    rayStartParams: {}
    template:
      spec:
        containers:
          - name: head
            image: IMAGE
            env:
              # Ray forks a server for each ray:// client. With gRPC's fork handlers, that server sometimes dies.
              - name: GRPC_ENABLE_FORK_SUPPORT
                value: "0"
              # Ray's memory monitor would kill tpunb's controller, or an agent with its copies of the weights.
              - name: RAY_memory_monitor_refresh_ms
                value: "0"
            resources:
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs:
    # For another type, change the label, numOfHosts and the two selectors together.
    - groupName: v6e-16
      labels:
        ray.io/tpu-pod-type: v6e-16  # by which the autoscaler finds the group that tpunb asks for
      replicas: 0
      minReplicas: 0
      maxReplicas: 2
      numOfHosts: 4
      rayStartParams: {}
      template:
        spec:
          nodeSelector:
            cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
            cloud.google.com/gke-tpu-topology: 4x4
          containers:
            - name: worker
              image: IMAGE
              env:
                - name: RAY_memory_monitor_refresh_ms
                  value: "0"
              resources:
                limits: {google.com/tpu: "4", cpu: "100", memory: 400Gi}
