#!/bin/bash
# The first process of a node, started by node.sh: containerd, the kubelet and kube-proxy.
set -euo pipefail
. "$(dirname "$0")/env.sh"
[ $$ = 1 ] || die "node_init.sh is run by node.sh, in namespaces of its own"

NODE=$1
FOLDER=$RUN/$NODE
mkdir -p "$FOLDER"/{lib,log,cni,sysctl}

set_up_network() {
  hostname "$NODE"
  wait_for 60 test -e "$FOLDER/connected"
  ip link set lo up
  ip address add "$(node_ip "$NODE")/24" dev eth0
  ip link set eth0 up
  ip route add default via "$HUB_IP"
  for peer in "${NODES[@]}"; do
    [ "$peer" = "$NODE" ] || ip route add "$(pod_subnet "$peer")" via "$(node_ip "$peer")"
  done
  echo 1 >/proc/sys/net/ipv4/ip_forward # belongs to the network namespace
}

set_up_mounts() {
  mount -t tmpfs tmpfs /run
  mount --bind "$FOLDER/lib" /var/lib
  mount --bind "$FOLDER/log" /var/log

  # Mounted again from inside the cgroup namespace, the hierarchies show the node's cgroup as their root.
  umount -R /sys/fs/cgroup
  mount -t sysfs -o ro sysfs /sys
  mount -t tmpfs tmpfs /sys/fs/cgroup
  while IFS=/ read -r _ _ _ _ name _; do
    mkdir "/sys/fs/cgroup/$name"
    case $name in
      unified) mount -t cgroup2 cgroup2 "/sys/fs/cgroup/$name" ;;
      systemd) mount -t cgroup -o none,name=systemd cgroup "/sys/fs/cgroup/$name" ;;
      *) mount -t cgroup -o "$name" cgroup "/sys/fs/cgroup/$name" ;;
    esac
  done <"$FOLDER/cgroups"

  # The kubelet would set these for the whole machine. It gets plain files with the values that it wants.
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$FOLDER/sysctl/$(basename "${setting%=*}")
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
  done

  # The kubelet needs shared mounts. unshare made them all private first, so none is shared with the host.
  mount --make-rshared /
}

start_containerd() {
  cat >"$FOLDER/containerd.toml" <<EOF
version = 2
disabled_plugins = [
  "io.containerd.internal.v1.opt",
  "io.containerd.snapshotter.v1.aufs",
  "io.containerd.snapshotter.v1.btrfs",
  "io.containerd.snapshotter.v1.devmapper",
  "io.containerd.snapshotter.v1.zfs",
]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:lab"
  restrict_oom_score_adj = true # a negative score takes CAP_SYS_RESOURCE, which a sandboxed root may lack
  disable_apparmor = true
  disable_hugetlb_controller = true
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "$LAB/tools/lib/cni"
  conf_dir = "$FOLDER/cni"
EOF
  cat >"$FOLDER/cni/10-lab.conflist" <<EOF
{
  "cniVersion": "1.0.0",
  "name": "lab",
  "plugins": [{
    "type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
    "ipam": {"type": "host-local", "dataDir": "/run/cni-ipam", "subnet": "$(pod_subnet "$NODE")"}
  }]
}
EOF
  containerd --config "$FOLDER/containerd.toml" >>"$FOLDER/containerd.log" 2>&1 &
  wait_for 60 test -S /run/containerd/containerd.sock
  ctr -n k8s.io images import "$CACHE/pause.tar"
}

start_kubelet() {
  cat >"$FOLDER/kubelet.yaml" <<EOF
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {x509: {clientCAFile: "$RUN/pki/ca.crt"}}
tlsCertFile: "$RUN/pki/$NODE.crt"
tlsPrivateKeyFile: "$RUN/pki/$NODE.key"
clusterDNS: [$HUB_IP]
clusterDomain: cluster.local
resolvConf: ""
volumePluginDir: /var/lib/kubelet/volumeplugins
# Take the machine as it is.
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
# The disk is the host's, however full, and a collected image could not be pulled again.
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: "0%", imagefs.available: "0%", nodefs.inodesFree: "0%"}
# Often enough for the controller manager's short grace period.
nodeLeaseDurationSeconds: 8
nodeStatusUpdateFrequency: 2s
EOF
  "$TOOLS/kubelet" --config "$FOLDER/kubelet.yaml" --kubeconfig "$RUN/$NODE.conf" \
    --hostname-override "$NODE" --node-ip "$(node_ip "$NODE")" >>"$FOLDER/kubelet.log" 2>&1 &
}

# The zeros keep it from changing the machine's conntrack settings.
start_proxy() {
  "$TOOLS/kube-proxy" --kubeconfig "$RUN/proxy.conf" --hostname-override "$NODE" \
    --proxy-mode iptables --cluster-cidr 10.244.0.0/16 --oom-score-adj 0 --conntrack-max-per-core 0 \
    --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 >>"$FOLDER/proxy.log" 2>&1 &
}

set_up_network
set_up_mounts
start_containerd
start_kubelet
start_proxy
reap_forever
