- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "4", memory: 12Gi}
    limits: {memory: 12Gi}
- op: remove
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/tolerations
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/rayStartParams/resources
  value: '"{\"engine\": 1}"'
- op: replace
  path: /spec/serveConfigV2
  value: |
    proxy_location: EveryNode
    http_options:
      host: 0.0.0.0
      port: 8000
    grpc_options:
      port: 9000
      grpc_servicer_functions:
        - thoughtbeam.protos.search_pb2_grpc.add_SearchServicer_to_server
    applications:
      - name: thoughtbeam
        import_path: thoughtbeam.cluster.application:build
        args:
          model: HuggingFaceTB/SmolLM2-360M-Instruct
          device: cpu
          threads: 4
          engines: 1
          max_engines: 8
          max_deadline: 1800
        deployments:
          - name: gateway
            num_replicas: 2
            max_replicas_per_node: 1
            ray_actor_options: {num_cpus: 0, resources: {front: 1}}
          - name: coordinator
            ray_actor_options: {num_cpus: 0, resources: {front: 1}}
          - name: engine
            ray_actor_options: {num_cpus: 0, resources: {engine: 1}}
