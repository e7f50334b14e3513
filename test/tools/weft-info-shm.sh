#!/bin/bash
# weft-info: which ways are open between the processes of this host, and why not.
# shellcheck disable=SC2317 # check calls the functions.
# shellcheck source=test/tools/weft-info-checks.sh
source "$WEFT_SOURCE/test/tools/weft-info-checks.sh"
unset FI_WEFT_SHM
without=test/tools/without-call

# ways SHARED_MEMORY SINGLE_COPY [WRAPPER...]
ways() {
  holds "report['local']['shared_memory'] is $1 and report['local']['single_copy'] is $2" \
    < <("${@:3}" "$info" --json)
}

says() { "${@:2}" "$info" >"$scratch/report" && grep -E "$1" "$scratch/report"; }

check "says that peers share memory" says '^ok .*share memory.* [0-9]{3,} ranks' prlimit --nofile=1024
check "says that the setting turns it off" says '^ok .*FI_WEFT_SHM turns' env FI_WEFT_SHM=0
check "no way is open with that setting" ways False False env FI_WEFT_SHM=0
# softnic needs memfd too, so there the device gives an error.
status=0
[[ $WEFT_DEVICE != softnic ]] || status=1
check "warns that memfd is forbidden" \
  diagnoses "$status" warning 'no shared memory.*memfd.*not permitted' seccomp "$without" memfd_create
check "no way is open without memfd" ways False False "$without" memfd_create
check "warns that a socket can't pass descriptors" \
  diagnoses 0 warning 'no shared memory.*abstract Unix socket' AF_UNIX "$without" sendmsg
check "warns of a descriptor limit too low for a full host" \
  diagnoses 0 warning 'shared memory for about [0-9]+ ranks' 'ulimit -n' prlimit --nofile=256

check "names seccomp when it forbids the single copy" \
  diagnoses 0 warning 'two copies: a seccomp filter' profile "$without" process_vm_readv
check "shared memory stays open without the single copy" ways True False "$without" process_vm_readv
check "survives a filter that kills the caller, and warns of it" \
  diagnoses 0 warning 'seccomp filter kills' FI_WEFT_SHM=0 "$without" --kill process_vm_readv

scope=$(cat /proc/sys/kernel/yama/ptrace_scope 2>/dev/null)
if ((${scope:-0} == 0)); then
  check "both ways are open" ways True True
  check "they are found with SIGCHLD ignored" ways True True env --ignore-signal=CHLD
  skip "names Yama when it forbids the single copy" "Yama restricts nothing here"
else
  unprivileged=()
  ((EUID != 0)) || unprivileged=(setpriv --bounding-set=-sys_ptrace --inh-caps=-sys_ptrace)
  check "names Yama when it forbids the single copy" \
    diagnoses 0 warning "Yama.*ptrace_scope is $scope" ptrace_scope=0 "${unprivileged[@]}"
fi
finish
