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
