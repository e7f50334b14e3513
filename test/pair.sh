# shellcheck shell=bash
# Runs another project's server and client. Such a client gives up at once if it comes too early.

# Everything that listens: TCP sockets, softnic's Unix sockets and the kernel's rdma_cm ids.
listeners() {
  if [[ $WEFT_DEVICE == softnic ]]; then
    ss -Hltx
  else
    ss -Hlt
    PATH=$PATH:/usr/sbin:/sbin rdma resource show cm_id | grep 'state LISTEN'
  fi
}

ready_or_gone() { ! kill -0 "$1" 2>/dev/null || listeners | grep -qvxFf <(echo "$2"); }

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
