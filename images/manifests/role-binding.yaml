apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kfp-rlhf
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: kfp-rlhf
subjects:
  # With no namespace given, it is the binding's own.
  - kind: ServiceAccount
    name: kfp-rlhf
  # KFP runs the steps as the first of these, or in a Kubeflow profile as the second.
  - kind: ServiceAccount
    name: pipeline-runner
  - kind: ServiceAccount
    name: default-editor
