# Where kustomize finds the images of a RayService.
images:
  - kind: RayService
    path: spec/rayClusterConfig/headGroupSpec/template/spec/containers[]/image
  - kind: RayService
    path: spec/rayClusterConfig/workerGroupSpecs[]/template/spec/containers[]/image
