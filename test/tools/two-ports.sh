#!/bin/bash
# Discovery and weft-info against the kernel, with a second Soft-RoCE device that the test can spoil.
# shellcheck disable=SC2317 # check calls the functions.
# shellcheck source=test/tools/weft-info-checks.sh
source "$WEFT_SOURCE/test/tools/weft-info-checks.sh"
PATH=$PATH:/usr/sbin:/sbin
if [[ -z ${WEFT_GUEST-} ]]; then
  skip "discovery with two devices" "adds and removes devices, so it runs only in a test guest"
  finish
fi

trap 'rdma link delete rxe1; ip link delete second; rm -rf "$scratch"' EXIT
add_device() {
  ip link add second address 02:00:00:00:00:02 type dummy && ip link set second addrgenmode none &&
    rdma link add rxe1 type rxe netdev second
}
prepare "a second device" add_device

# offers EXPECTED [OPTION...]: the domains and sources of fi_info's RDM entries, in order.
offers() {
  equal "$1" "$(fi_info -p weft -t FI_EP_RDM -v "${@:2}" | awk '
    $1 == "src_addr:" { sub(/.*:\/\//, "", $2); source = $2 }
    $1 == "name:" && last ~ /^domain:/ { printf "%s%s=%s", gap, $2, source; gap = " " }
    { last = $1 }')"
}

check "a port that is down is a warning beside a usable one" \
  diagnoses 0 warning 'rxe1 is not active' 'ip link set'
ip link set second up
check "so is a port with no address" diagnoses 0 warning 'no IP address leads to rxe1' 'ip address add'
check "neither is offered" offers "rxe0=$WEFT_ADDRESS:0"

ip address add fe80::ff:fe00:2/64 dev second nodad
check "so is a port with only a link-local address" \
  diagnoses 0 warning 'rxe1 has only link-local' 'ip address add'
check "such a port is offered last" offers "rxe0=$WEFT_ADDRESS:0 rxe1=[fe80::ff:fe00:2]:0"
check "a zone selects the port" offers 'rxe1=[fe80::ff:fe00:2]:0' -n 'fe80::7%second'

ip address add 198.51.100.1/24 dev second
ip route add 203.0.113.0/24 via 198.51.100.9
check "a neighbour is reached from its own subnet" offers rxe1=198.51.100.1:0 -n 198.51.100.7
check "a far host is reached by the routing table" offers rxe1=198.51.100.1:0 -n 203.0.113.7
check "a domain name selects its device" offers rxe1=198.51.100.1:0 -d rxe1
FI_WEFT_IFACE=SECOND check "FI_WEFT_IFACE selects by interface" offers rxe1=198.51.100.1:0
check "an entry of the second device opens that device" connect_to_listener 198.51.100.1
check "a link-local address with a zone connects" connect_to_listener 'fe80::ff:fe00:2%second'

check "a domain name is read in any letter case" offers rxe1=198.51.100.1:0 -d RXE1:1
ip address add 198.51.100.2/24 dev second label second:1
FI_WEFT_IFACE=second:1 check "FI_WEFT_IFACE selects by label" offers rxe1=198.51.100.2:0
FI_WEFT_IFACE=second check "an interface includes its labelled addresses" \
  offers rxe1=198.51.100.2:0 -s 198.51.100.2
check "weft-run selects by label too" equal 198.51.100.2 \
  "$(WEFT_ADDRESS='' FI_WEFT_IFACE=Second:1 "$WEFT_BUILD/util/run/weft-run" printenv WEFT_ADDRESS)"

# second_rank_starts_at DOMAIN ACCEPT_LOCAL RP_FILTER
second_rank_starts_at() {
  local folder=/proc/sys/net/ipv4/conf
  trap 'ip address delete 192.0.2.9/24 dev second; echo 0 >/proc/sys/net/ipv4/conf/eth0/accept_local' EXIT
  ip address add 192.0.2.9/24 dev second && echo 1 >"$folder/eth0/accept_local" &&
    echo "$2" >"$folder/second/accept_local" && echo "$3" >"$folder/second/rp_filter" &&
    equal "$1" "$(SLURM_LOCALID=1 fi_info -p weft -f 192.0.2.0/24 | awk '$1 == "domain:" && !n++ { print $2 }')"
}
check "ranks don't spread over ports that ignore their own host" second_rank_starts_at rxe0 0 0
check "nor over ports with a strict reverse-path filter" second_rank_starts_at rxe0 1 1
check "they spread over ports that can reach each other" second_rank_starts_at rxe1 1 2

lists_gids() {
  "$info" --json | holds '{"gid": "::ffff:198.51.100.1", "type": "RoCE v2", "interface": "second",
    "mac": "02:00:00:00:00:02", "vlan": None} in [{k: v for k, v in gid.items() if k != "index"}
    for port in ports for gid in port["gids"]]'
}
check "GIDs are listed with their RoCE version and MAC" lists_gids

# spoiling COMMAND PROGRAM: runs PROGRAM without root's privileges, after COMMAND has spoilt a
# private copy of /dev/infiniband.
spoiling() {
  # shellcheck disable=SC2016 # The inner shell expands these.
  unshare --mount sh -c 'copy=$(mktemp -dp /dev) && cp -a /dev/infiniband/. "$copy" &&
    mount --bind "$copy" /dev/infiniband && (cd /dev/infiniband && eval "$0") &&
    exec setpriv --bounding-set=-all --inh-caps=-all "$@"' "$@"
}
check "diagnoses device files that may not be opened" \
  diagnoses 1 error 'may not read and write /dev/infiniband/uverbs' chmod spoiling 'chmod 0 uverbs*'
check "diagnoses an rdma_cm that may not be opened" \
  diagnoses 1 error 'may not read and write /dev/infiniband/rdma_cm' chmod spoiling 'chmod 0 rdma_cm'
check "diagnoses a missing rdma_cm" \
  diagnoses 1 error 'rdma_cm does not exist' 'modprobe rdma_ucm' spoiling 'rm rdma_cm'
check "one missing device file leaves the other device usable" \
  diagnoses 0 warning 'uverbs1 does not exist' container spoiling 'rm uverbs1'
check "diagnoses a missing user-space driver" diagnoses 1 error "libibverbs can't open rxe0" \
  ibverbs-providers spoiling 'mount -t tmpfs none /etc/libibverbs.d'
finish
