# Mounts initContainer.yaml where the training operator looks for it.
spec:
  template:
    spec:
      containers:
        - name: training-operator
          volumeMounts:
            - {name: init-container, mountPath: /etc/config, readOnly: true}
      volumes:
        - name: init-container
          configMap: {name: pytorch-init-container}
