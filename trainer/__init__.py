"""The training library that every stage runs. It knows nothing of Kubernetes or KFP."""
