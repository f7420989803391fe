"""What executes a recipe: this machine, Kubeflow Pipelines or Argo."""
