# kubectl apply --namespace NAMESPACE --kustomize images/manifests
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs:
      app.kubernetes.io/name: kfp-rlhf
resources:
  - service-account.yaml
  - role.yaml
  - role-binding.yaml
