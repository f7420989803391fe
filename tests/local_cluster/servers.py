"""The cluster's programs, and the files that configure them."""

import json
import os
import secrets
import shlex
import shutil
from pathlib import Path

from tests.cluster.client import Client
from tests.cluster.control_plane import new_key, write_kubeconfig
from tests.local_cluster import images
from tests.local_cluster.sandbox import BRIDGE, NODE_IP, POD_RANGE, SERVICE_RANGE
from tests.s3_server import TOOLS

API_PORT, S3_PORT = 6443, 9000
_ETCD = "http://127.0.0.1:2379"
_CNI_PLUGINS = Path("/usr/lib/cni")
_PATH = os.pathsep.join([str(TOOLS), os.environ["PATH"], "/usr/sbin", "/sbin"])


def missing():
    programs = ["unshare", "findmnt", "ip", "nft", "containerd", "ctr", "runc", "busybox", _CNI_PLUGINS / "bridge"]
    programs += ["etcd", "kube-apiserver", "kubelet", "kube-proxy", "kubectl", "coredns", "minio"]
    return [str(each) for each in programs if not shutil.which(each, path=_PATH)]


def configure(folder, outside):
    """Writes the files, and gives each server's command. `outside` has the machine's port for each port inside."""
    token, s3_key = secrets.token_hex(), secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    (folder / "accounts.key").write_bytes(new_key())
    authority = folder / "apiserver.crt"
    inside = write_kubeconfig(folder / "inside.kubeconfig", Client(f"https://{NODE_IP}:{API_PORT}", authority, token))
    kubeconfig = write_kubeconfig(
        folder / "kubeconfig", Client(f"https://localhost:{outside[API_PORT]}", authority, token)
    )
    variables = {
        "KUBECONFIG": kubeconfig,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{outside[S3_PORT]}",
        "AWS_ACCESS_KEY_ID": "tests",
        "AWS_SECRET_ACCESS_KEY": s3_key,
        "AWS_EC2_METADATA_DISABLED": "true",
        "E2E_KUBECONFIG": kubeconfig,
        "E2E_ROOT": "s3://tests",
        "E2E_S3_ENDPOINT": f"http://{NODE_IP}:{S3_PORT}",
    }
    exports = [f"export {name}={shlex.quote(str(value))}\n" for name, value in variables.items()]
    (folder / "env").write_text(
        "".join(
            [
                "unset AWS_SESSION_TOKEN AWS_ENDPOINT_URL_S3\n",
                *exports,
                f'export PATH="$PATH":{shlex.quote(str(TOOLS))}\n',
            ]
        )
    )
    return _control_plane(folder, inside) | _node(folder, inside) | _s3(folder, s3_key)


def _control_plane(folder, kubeconfig):
    follower = {"kubeconfig": kubeconfig, "secure-port": 0, "leader-elect": "false"}
    server = {
        "etcd-servers": _ETCD,
        "advertise-address": NODE_IP,
        "secure-port": API_PORT,
        "cert-dir": folder,
        "token-auth-file": folder / "tokens.csv",
        "authorization-mode": "RBAC",
        "service-account-issuer": "https://kubernetes.default.svc",
        "service-account-key-file": folder / "accounts.key",
        "service-account-signing-key-file": folder / "accounts.key",
        "service-cluster-ip-range": SERVICE_RANGE,
        "enable-admission-plugins": "OwnerReferencesPermissionEnforcement",
        "kubelet-preferred-address-types": "InternalIP",
        "feature-gates": "WatchList=false",  # With conda-forge's etcd 3.4, it breaks the watches of Argo's controller.
    }
    controllers = {"root-ca-file": folder / "apiserver.crt", "flex-volume-plugin-dir": "/run/volume-plugins"}
    return _commands(
        {
            "etcd": {"data-dir": folder / "etcd", "unsafe-no-fsync": "true"},
            "kube-apiserver": server,
            "kube-controller-manager": follower | controllers,
            "kube-scheduler": follower,
        }
    )


def _node(folder, kubeconfig):
    """With no cgroups, limits on memory and CPU are accepted and not enforced."""
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "featureGates": {"KubeletInUserNamespace": True},
        "containerRuntimeEndpoint": f"unix://{folder / images.SOCKET}",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "makeIPTablesUtilChains": False,
        "failSwapOn": False,
        "evictionHard": {"nodefs.available": "1Gi"},
        "imageGCHighThresholdPercent": 100,  # An image that it removed could not be pulled again.
        "clusterDNS": [NODE_IP],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "volumePluginDir": "/run/volume-plugins",
    }
    proxy = {
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": str(kubeconfig)},
        "mode": "nftables",
        "nftables": {"masqueradeAll": True},  # Or an answer would cross the bridge without being translated back.
        "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
    }
    addresses = {"type": "host-local", "subnet": POD_RANGE, "routes": [{"dst": "0.0.0.0/0"}]}
    bridge = {"type": "bridge", "bridge": BRIDGE, "isGateway": True, "hairpinMode": True, "ipam": addresses}
    (folder / "cni").mkdir()
    files = {
        "kubelet.json": json.dumps(kubelet),
        "proxy.json": json.dumps(proxy),
        "cni/pods.conflist": json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}),
        "Corefile": f"""
            . {{
                bind {NODE_IP}
                kubernetes cluster.local in-addr.arpa {{
                    kubeconfig "{kubeconfig}" test
                }}
            }}""",
        "containerd.toml": f"""
            version = 2
            root = "{folder}/containerd"
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            grpc.address = "{folder / images.SOCKET}"
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{images.PAUSE}"
            disable_cgroup = true
            disable_apparmor = true
            restrict_oom_score_adj = true
            disable_hugetlb_controller = true
            cni.bin_dir = "{_CNI_PLUGINS}"
            cni.conf_dir = "{folder}/cni"
            """,
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    own = {"kubeconfig": kubeconfig, "root-dir": folder / "kubelet", "node-ip": NODE_IP}
    return _commands(
        {
            "containerd": {"config": folder / "containerd.toml"},
            "kubelet": own | {"config": folder / "kubelet.json"},
            "kube-proxy": {"config": folder / "proxy.json"},
            "coredns": {"conf": folder / "Corefile"},
        }
    )


def _s3(folder, key):
    (folder / "s3" / "tests").mkdir(parents=True)  # A folder is a bucket.
    variables = ["MINIO_ROOT_USER=tests", f"MINIO_ROOT_PASSWORD={key}", "MINIO_UPDATE=off", "MINIO_BROWSER=off"]
    minio = shutil.which("minio", path=_PATH)
    return {"s3": ["env", *variables, minio, "server", folder / "s3", f"--address={NODE_IP}:{S3_PORT}"]}


def _commands(options):
    return {
        program: [shutil.which(program, path=_PATH), *(f"--{name}={value}" for name, value in given.items())]
        for program, given in options.items()
    }
