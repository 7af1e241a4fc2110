#!/bin/bash
# node.sh ACTION NODE
#
#   kill    like a power cut: the kubelet and all pods die, and the disk stays
#   start   boots the node if it is down, connects it, and waits until it is Ready
#   cut     pulls its cable: the pods keep running, and keep writing to the volumes
#   heal    plugs the cable back in, and waits until the node is Ready
set -euo pipefail
. "$(dirname "$0")/env.sh"

NODE=${2:-}
[[ " ${NODES[*]} " == *" $NODE "* ]] || die "there is no node '$NODE'; choose from ${NODES[*]}"
FOLDER=$RUN/$NODE

# Nested under the caller's cgroup in each hierarchy, so that the caller's limits still apply.
make_cgroups() {
  local controllers path cgroup
  while IFS=: read -r _ controllers path; do
    controllers=${controllers#name=}
    cgroup=/sys/fs/cgroup/${controllers:-unified}${path%/}
    [ -d "$cgroup" ] || continue
    mkdir -p "$cgroup/steadytune-$NODE"
    echo "$cgroup/steadytune-$NODE"
    if [ "$controllers" = cpuset ]; then
      cat "$cgroup/cpuset.cpus" >"$cgroup/steadytune-$NODE/cpuset.cpus"
      cat "$cgroup/cpuset.mems" >"$cgroup/steadytune-$NODE/cpuset.mems"
    fi
  done </proc/self/cgroup >"$FOLDER/cgroups"
}

remove_cgroups() {
  local cgroup
  [ -f "$FOLDER/cgroups" ] || return 0
  while read -r cgroup; do
    [ ! -d "$cgroup" ] || wait_for 30 find "$cgroup" -depth -type d -delete
  done <"$FOLDER/cgroups"
  rm "$FOLDER/cgroups"
}

power_off() {
  kill_host "$NODE"
  # The kernel removes the link too, but possibly only after the next boot has asked for its name.
  on_hub ip link delete "$NODE" 2>/dev/null || true
  remove_cgroups
}

boot() {
  local cgroup
  mkdir -p "$FOLDER"
  rm -f "$FOLDER/connected"
  make_cgroups
  (
    while read -r cgroup; do echo $BASHPID >"$cgroup/cgroup.procs"; done <"$FOLDER/cgroups"
    exec setsid env -i LAB="$LAB" PATH=$SYSTEM_PATH \
      unshare --mount --pid --net --uts --ipc --cgroup --fork --mount-proc bash "$HERE/node_init.sh" "$NODE"
  ) >"$FOLDER/init.log" 2>&1 </dev/null &
  record_host "$NODE" $!

  # The same hardware address at each boot keeps the other hosts' ARP caches right.
  on_hub ip link add "$NODE" type veth \
    peer name eth0 address "02:00:00:00:00:1${NODE#node}" netns "$(pid_of "$NODE")"
  on_hub ip link set "$NODE" master br0 up
  on_hub ip route replace "$(pod_subnet "$NODE")" via "$(node_ip "$NODE")"
  touch "$FOLDER/connected"
}

# A node that was away only briefly still reads Ready, so its lease must have been renewed since, too.
is_ready_since() {
  [[ $(kubectl -n kube-node-lease get lease "$NODE" -o 'jsonpath={.spec.renewTime}') > $1 ]] &&
    kubectl get --raw "/api/v1/nodes/$NODE/proxy/healthz" &&
    kubectl get node "$NODE" -o json | jq -e '
      any(.status.conditions[]; .type == "Ready" and .status == "True")
      and all(.spec.taints[]?; .key | test("^node.kubernetes.io/(not-ready|unreachable)$") | not)'
}

connect() {
  on_hub ip link set "$NODE" up
  wait_for 120 is_ready_since "$(date -u +%FT%T.%6NZ)"
}

case $1 in
  kill) power_off ;;
  start)
    if is_dead "$NODE"; then
      power_off
      boot
    fi
    connect
    ;;
  cut | heal)
    is_alive "$NODE" || die "$NODE is down; start it first"
    if [ "$1" = cut ]; then on_hub ip link set "$NODE" down; else connect; fi
    ;;
  *) die "there is no action '$1'; choose kill, start, cut or heal" ;;
esac
