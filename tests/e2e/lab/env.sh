# shellcheck shell=bash disable=SC2034
# Paths and functions that the lab's scripts share. Source it to get `kubectl` and `helm` for the lab.

HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
LAB=${LAB:-$HOME/.cache/steadytune-lab}
TOOLS=$LAB/tools/bin
CACHE=$LAB/cache # images and their layers; outlives the cluster
RUN=$LAB/run     # certificates, logs, volumes and the nodes' disks; removed by down.sh

# The hub is the control plane. Node N has the address $SUBNET.1N, and its pods 10.244.N.0/24.
SUBNET=10.200.0
HUB_IP=$SUBNET.1
NODES=(node1 node2 node3)
SYSTEM_PATH=/usr/sbin:/usr/bin:/sbin:/bin

node_ip() { echo "$SUBNET.1${1#node}"; }
pod_subnet() { echo "10.244.${1#node}.0/24"; }

die() {
  echo "lab: $*" >&2
  exit 1
}

# wait_for SECONDS COMMAND...
wait_for() {
  local deadline=$((SECONDS + $1))
  shift
  until "$@" >/dev/null 2>&1; do
    if ((SECONDS >= deadline)); then
      echo "lab: timed out waiting for: $* (logs are in $RUN)" >&2
      return 1
    fi
    sleep 0.2
  done
}

# The hub and each node are hosts: sets of namespaces that live as long as their first process.

# PIDs are reused, so a process is known by its boot and its start time too.
identity() { echo "$(cat /proc/sys/kernel/random/boot_id) $(sed 's/.*) //' "/proc/$1/stat" | cut -d' ' -f20)"; }
pid_of() { cat "$RUN/$1.pid"; }
is_alive() { [ -f "$RUN/$1.pid" ] && [ "$(identity "$(pid_of "$1")" 2>/dev/null)" = "$(cat "$RUN/$1.id")" ]; }
is_dead() { ! is_alive "$1"; }

# record_host HOST PID_OF_UNSHARE
record_host() {
  local pid
  wait_for 30 pgrep -P "$2"
  pid=$(pgrep -P "$2")
  identity "$pid" >"$RUN/$1.id"
  echo "$pid" >"$RUN/$1.pid"
}

# The kernel ends all that runs in a PID namespace along with its first process.
kill_host() {
  if is_alive "$1"; then
    kill -KILL "$(pid_of "$1")"
    wait_for 60 is_dead "$1"
  fi
  rm -f "$RUN/$1.pid"
}

# A host's first process stays to reap orphans.
reap_forever() {
  while true; do
    sleep 3600 &
    wait $! || true
  done
}

# on_host HOST NSENTER_ARGUMENTS...
on_host() {
  if is_dead "$1"; then
    echo "lab: $1 is not running" >&2
    return 1
  fi
  nsenter --target "$(pid_of "$1")" "${@:2}"
}
on_hub() { on_host hub --net "$@"; }
on_node() { on_host "$1" --mount --net --pid --uts --ipc --cgroup "${@:2}"; }

kubectl() { KUBECACHEDIR=$RUN/kubecache on_hub "$TOOLS/kubectl" --kubeconfig "$RUN/admin.conf" "$@"; }
helm() { KUBECACHEDIR=$RUN/kubecache on_hub "$TOOLS/helm" --kubeconfig "$RUN/admin.conf" "$@"; }
