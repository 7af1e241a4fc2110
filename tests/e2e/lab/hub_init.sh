#!/bin/bash
# The first process of the hub, started by up.sh: the control plane, DNS, and the bridge between the nodes.
# Its network namespace has no link to the host's, so nothing in the lab can reach anything outside.
set -euo pipefail
. "$(dirname "$0")/env.sh"
[ $$ = 1 ] || die "hub_init.sh is run by up.sh, in namespaces of its own"

PKI=$RUN/pki

ip link set lo up
# A bridge with no address of its own takes a port's, and would change it whenever a node goes.
ip link add br0 address 02:00:00:00:00:01 type bridge
ip address add "$HUB_IP/24" dev br0
ip link set br0 up

# In memory, because on a disk its requests stall while images are unpacked.
mkdir "$RUN/etcd"
mount -t tmpfs -o mode=700 tmpfs "$RUN/etcd"
"$TOOLS/etcd" --data-dir "$RUN/etcd" \
  --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
  --listen-peer-urls http://127.0.0.1:2380 >"$RUN/etcd.log" 2>&1 &

# OwnerReferencesPermissionEnforcement is off in most clusters but on in OpenShift. The operator's
# permissions have to suffice in both.
"$TOOLS/kube-apiserver" \
  --etcd-servers http://127.0.0.1:2379 \
  --advertise-address "$HUB_IP" --bind-address "$HUB_IP" \
  --service-cluster-ip-range 10.96.0.0/16 \
  --authorization-mode Node,RBAC \
  --enable-admission-plugins NodeRestriction,OwnerReferencesPermissionEnforcement \
  --client-ca-file "$PKI/ca.crt" \
  --tls-cert-file "$PKI/apiserver.crt" --tls-private-key-file "$PKI/apiserver.key" \
  --service-account-issuer https://kubernetes.default.svc.cluster.local \
  --service-account-key-file "$PKI/service-accounts.key" \
  --service-account-signing-key-file "$PKI/service-accounts.key" \
  --kubelet-client-certificate "$PKI/admin.crt" --kubelet-client-key "$PKI/admin.key" \
  --kubelet-certificate-authority "$PKI/ca.crt" \
  --kubelet-preferred-address-types InternalIP >"$RUN/apiserver.log" 2>&1 &
wait_for 120 curl --silent --fail --noproxy '*' --cacert "$PKI/ca.crt" "https://$HUB_IP:6443/readyz"

# A silent node is NotReady after 8 seconds instead of 50, to keep the tests of node loss short.
# A claim that the binder sees before its volume waits for the next sync, by default 15 seconds away.
"$TOOLS/kube-controller-manager" \
  --kubeconfig "$RUN/controller-manager.conf" --leader-elect=false --secure-port 0 \
  --use-service-account-credentials --service-account-private-key-file "$PKI/service-accounts.key" \
  --root-ca-file "$PKI/ca.crt" --flex-volume-plugin-dir "$RUN/flex-volumes" \
  --node-monitor-period 1s --node-monitor-grace-period 8s \
  --node-eviction-rate 10 --pvclaimbinder-sync-period 1s >"$RUN/controller-manager.log" 2>&1 &

"$TOOLS/kube-scheduler" \
  --kubeconfig "$RUN/scheduler.conf" --leader-elect=false --secure-port 0 >"$RUN/scheduler.log" 2>&1 &

cat >"$RUN/Corefile" <<EOF
.:53 {
  bind $HUB_IP
  errors
  kubernetes cluster.local in-addr.arpa ip6.arpa {
    kubeconfig $RUN/admin.conf lab
    pods insecure
  }
}
EOF
"$TOOLS/coredns" -conf "$RUN/Corefile" >"$RUN/coredns.log" 2>&1 &

reap_forever
