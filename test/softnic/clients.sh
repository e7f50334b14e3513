#!/bin/bash
# Other projects' verbs programs, unmodified, on softnic and as an ordinary user. With the argument
# "conda" it runs the clients that come from conda-forge instead of the system's.
[[ -v WEFT_ISOLATED ]] || WEFT_ISOLATED=1 exec "$WEFT_SOURCE/test/isolated" "$0" "$@"
# shellcheck source=test/tap.sh
source "$WEFT_SOURCE/test/tap.sh"
# shellcheck source=test/pair.sh
source "$WEFT_SOURCE/test/pair.sh"

softnic=$WEFT_BUILD/util/softnic/.libs/libweft-softnic.so
export WEFT_SOFTNIC_FABRIC=clients-$$ # Some of these programs have fixed rdma_cm ports.
as_user=(timeout 60)

# Root's build tree may be closed to others, so nobody gets a copy.
drop_root() {
  ((EUID == 0)) && setpriv --reuid=65534 true 2>/dev/null || return 0
  chmod 755 "$scratch" && install -m 755 "$softnic" "$scratch" && cd "$scratch" || return
  as_user+=(env -u LD_PRELOAD -u FI_PROVIDER_PATH setpriv --reuid=65534 --regid=65534 --clear-groups
    env "LD_PRELOAD=$scratch/${softnic##*/}")
}

# Root's cache may be closed too. Prints the prefix of a copy of that conda environment.
copy_environment() {
  local prefix copy=$scratch/$1
  prefix=$("$WEFT_SOURCE/test/conda" "$1") || return
  mkdir "$copy" && cp -RP "$prefix"/{bin,lib} "$copy" && chmod -R a+rX "$copy" && echo "$copy"
}

# pair SERVER'S-COMMAND... -- CLIENT'S-FURTHER-ARGUMENTS...
pair() {
  local command=() client=0
  while [[ $1 != -- ]]; do command+=("$1") && shift; done
  start_server "$scratch/server" "${as_user[@]}" "${command[@]}" "${server_only[@]}" || return
  "${as_user[@]}" "${command[@]}" "${@:2}" >"$scratch/client" 2>&1 || client=$?
  # The pingpongs report bad data, but still exit with 0.
  await_server "$client" && ((client == 0)) && ! grep -q 'invalid data' "$scratch"/{server,client} &&
    return
  tail -n 20 "$scratch"/{server,client}
  return 1
}

# client BEHAVIOUR PROGRAM ARGUMENTS-AS-FOR-PAIR...
client() {
  if command -v "$2" >/dev/null; then
    check "${2##*/} $1" pair "${@:2}"
  else
    skip "$2 $1" "$2 is missing"
  fi
  server_only=()
}

upstream_providers() {
  local version port provider
  version=$(fi_info --version | sed -n 's/^libfabric: //p')
  for provider in verbs:msg 'verbs;ofi_rxm:rdm'; do
    port=$(free_port)
    server_only=(-B "$port")
    FI_PROVIDER=${provider%:*} client "checks its data over ${provider%:*} from libfabric $version" \
      fi_pingpong -c -I 3 -p "${provider%:*}" -e "${provider#*:}" -- -P "$port" "$WEFT_ADDRESS"
  done
}

# Prints the symbols that could hand one of softnic's objects to the real libraries.
missed_imports() {
  local harmless='_str$|^ibv_(rate_to_|read_sysfs_file$|get_sysfs_path$)'
  names() { awk '{ sub(/@.*/, "", $NF); print $NF }' | grep -E '^_?(ibv|rdma)_' | sort -u; }
  nm -D -u "$@" | names >"$scratch/imports" || echo 'nothing imports any verb'
  comm -23 "$scratch/imports" <(nm -D --defined-only "$softnic" | names) | grep -vE "$harmless"
}

exports_all() { equal '' "$(missed_imports "$@")"; }

libfabric() { ldd "$(command -v fi_info)" | awk '$1 == "libfabric.so.1" { print $3 }'; }

server_only=()
if [[ ${1-} == conda ]]; then
  drop_root
  prepare "conda-forge's UCX" copy_environment ucx
  check "softnic exports all that UCX imports" exports_all "$prepared"/lib/ucx/libuct_{ib,rdmacm}.so.0
  for size in 8 1000000; do
    UCX_TLS=rc_verbs,ud_verbs client "sends tagged messages of $size bytes over rc_verbs" \
      "$prepared/bin/ucx_perftest" -p "$(free_port)" -- "$WEFT_ADDRESS" -t tag_bw -s "$size" -n 50 -w 5
  done
  prepare "conda-forge's libfabric" copy_environment libfabric
  export LD_LIBRARY_PATH=$prepared/lib
  check "softnic exports all that conda-forge's libfabric imports" exports_all "$(libfabric)"
  check "the clients' user loads that libfabric, not the system's" \
    equal "$(fi_info --version)" "$("${as_user[@]}" fi_info --version)"
  upstream_providers
  finish
fi

mapfile -t programs < <(command -v rping ucmatose udaddy mckey ibv_{rc,srq,ud}_pingpong ibv_devinfo \
  ib_{send_lat,write_bw,read_bw,atomic_lat})
check "softnic exports all that these programs and weft import" \
  exports_all "${programs[@]}" "$(libfabric)" "$WEFT_BUILD"/prov/.libs/libweft-fi.so

bad_setting_is_named() {
  ! WEFT_SOFTNIC_MAX_SGE=many ibv_devinfo 2>"$scratch/error" &&
    grep -F 'WEFT_SOFTNIC_MAX_SGE=many: expected a number from 0 to 32' "$scratch/error"
}
setting_takes_effect() { WEFT_SOFTNIC_MAX_SGE=3 ibv_devinfo -v | grep -E 'max_sge:\s+3$'; }
if command -v ibv_devinfo >/dev/null; then
  check "a bad setting in the environment is named, and leaves no device" bad_setting_is_named
  check "a setting in the environment takes effect" setting_takes_effect
else
  skip "settings in the environment" "ibv_devinfo is missing"
fi

drop_root
for address in "$WEFT_ADDRESS" ::1; do
  server_only=(-s)
  client "checks its data over $address" rping -a "$address" -C 20 -V -S 5000 -- -c
done
client "connects and sends" ucmatose -c 4 -- -s "$WEFT_ADDRESS"
client "resolves and sends" udaddy -c 4 -- -s "$WEFT_ADDRESS"
for type in rc srq ud; do
  client "checks its data" "ibv_${type}_pingpong" -c -n 200 -p "$(free_port)" -- "$WEFT_ADDRESS"
done
client "sleeps on completion events" ibv_rc_pingpong -c -e -n 200 -p "$(free_port)" -- "$WEFT_ADDRESS"
for program in ib_send_lat ib_write_bw ib_read_bw ib_atomic_lat; do
  client runs "$program" -F -n 100 -p "$(free_port)" -- "$WEFT_ADDRESS"
done
upstream_providers

# The receiver ends only once it has had every datagram.
client "reaches a group's member" mckey -m 239.77.0.1 -b "$WEFT_ADDRESS" -- -s
finish
