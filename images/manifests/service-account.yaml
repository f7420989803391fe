# On Argo, the pipeline's steps run as this account. The training pods do not: they need no rights.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kfp-rlhf
