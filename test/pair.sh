# shellcheck shell=bash
# Runs another project's server and client. Such a client gives up at once if it comes too early.

# Everything that listens: TCP sockets, softnic's Unix sockets and the kernel's rdma_cm ids.
listeners() {
  if [[ $WEFT_DEVICE == softnic ]]; then
    # softnic also has sockets that merely name a process and a node.
    ss -Hltx | grep -vE '/(process|node)/[0-9]+ '
  else
    ss -Hlt
    PATH=$PATH:/usr/sbin:/sbin rdma resource show cm_id | grep 'state LISTEN'
  fi
}

ready_or_gone() { ! kill -0 "$1" 2>/dev/null || grep -qvxFf <(echo "$2") <(listeners); }

# start_server LOG COMMAND...
# Returns once COMMAND listens or has ended, with its process id in $server.
start_server() {
  local log=$1 before
  shift
  before=$(listeners)
  "$@" >"$log" 2>&1 &
  server=$!
  eventually ready_or_gone "$server" "$before"
}

# await_server CLIENT-STATUS
# Returns the server's status. A server whose client has failed gets a moment to say why.
await_server() {
  if (($1 != 0)); then
    timeout 3 tail --pid="$server" -s 0.02 -f /dev/null || kill "$server" 2>/dev/null
  fi
  wait "$server"
}

# pingpong SERVER'S-PROVIDER CLIENT'S-PROVIDER OPTION...
# libfabric's fi_pingpong, with its data checks on. Its two sides meet on a TCP port.
pingpong() {
  local port log client=0 command=(timeout 120 fi_pingpong -c "${@:3}")
  port=$(free_port)
  log=${scratch:?}/server
  FI_PROVIDER=$1 "${command[@]}" -p "$1" -B "$port" >"$log" 2>&1 &
  server=$!
  eventually listening "$port" &&
    FI_PROVIDER=$2 "${command[@]}" -p "$2" -P "$port" "$WEFT_ADDRESS" || client=$?
  await_server "$client" || { cat "$log" && return 1; }
  return "$client"
}
