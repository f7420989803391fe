# The training operator adds an init container to each PyTorchJob worker, and the `restricted` Pod Security level
# refuses the stock one. The operator reads this template in its place. See docs/images.md.
- name: init-pytorch
  image: "{{.InitContainerImage}}"
  command:
    - sh
    - -c
    - |
      tries={{.MaxTries}}
      until nslookup {{.MasterAddr}}; do
        tries=$((tries - 1))
        [ "$tries" -gt 0 ] || exit 1
        sleep 2
      done
  resources:
    requests: {cpu: 50m, memory: 20Mi}
    limits: {cpu: 100m, memory: 20Mi}
  securityContext:
    runAsNonRoot: true
    runAsUser: 65534
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}
    seccompProfile: {type: RuntimeDefault}
