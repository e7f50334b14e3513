#!/bin/bash
# weft-run sets what it promises, and otherwise stays out of the way.
# shellcheck disable=SC2016 # Inner shells expand the quoted text.
# shellcheck source=test/tap.sh
source "$WEFT_SOURCE/test/tap.sh"

weft_run=$WEFT_BUILD/util/run/weft-run
fresh() { env -i PATH="$PATH" "$@"; }

keeps_arguments() {
  local words=('' 'two  words' '$HOME' '*' "it's" '--soft' $'new\nline')
  equal "$(printf '<%s>' "${words[@]}")" "$(fresh "$weft_run" printf '<%s>' "${words[@]}")"
}

becomes_the_command() {
  "$weft_run" sh -c 'echo $$' >"$scratch/pid" &
  wait $! && equal $! "$(<"$scratch/pid")"
}

announces_softnic_once() {
  fresh "$weft_run" --soft "$weft_run" printenv LD_PRELOAD >"$scratch/out" 2>"$scratch/err" &&
    equal "$WEFT_BUILD/util/softnic/.libs/libweft-softnic.so" "$(<"$scratch/out")" &&
    equal 1 "$(wc -l <"$scratch/err")" && grep softnic "$scratch/err"
}

keeps_user_settings() {
  equal "ob1 /mine:$WEFT_BUILD/prov/.libs weft" \
    "$(fresh OMPI_MCA_pml=ob1 FI_PROVIDER_PATH=/mine FI_PROVIDER=tcp "$weft_run" \
      sh -c 'echo $OMPI_MCA_pml $FI_PROVIDER_PATH $FI_PROVIDER')"
}

refuses() { exits_with 125 "$weft_run" "${@:2}" 2>"$scratch/err" && grep -F -e "$1" "$scratch/err"; }

finds_the_device() {
  local found
  found=$(fresh "$weft_run" sh -c 'echo "$WEFT_DEVICE $WEFT_ADDRESS ${LD_PRELOAD-}"' 2>&1)
  equal "$WEFT_DEVICE $WEFT_ADDRESS " "$found"
}

warns_without_an_address() {
  fresh FI_WEFT_IFACE=absent0 "$weft_run" true 2>&1 | grep 'no active RDMA port has an IP address'
}

check "arguments stay text" keeps_arguments
check "the exit status is the command's" exits_with 42 "$weft_run" sh -c 'exit 42'
check "the command keeps the process, and so gets its signals" becomes_the_command
check "a missing command gives 127" exits_with 127 "$weft_run" "$scratch/absent"
check "softnic is announced in one line, and preloaded once" announces_softnic_once
check "another provider can be selected" \
  equal 'verbs;ofi_rxm' "$(fresh "$weft_run" --provider 'verbs;ofi_rxm' printenv FI_PROVIDER)"
check "the user's settings are kept, except the provider" keeps_user_settings
check "Open MPI's refusal of root is left alone" \
  exits_with 1 fresh "$weft_run" printenv OMPI_ALLOW_RUN_AS_ROOT
check "an unknown option is refused" refuses 'unknown option --fast' --fast true
check "a missing provider name is refused" refuses 'needs a name' --provider
check "an empty command line is refused" refuses 'no command' --soft
if [[ $WEFT_DEVICE != softnic ]]; then
  check "a real device is used without a word, and its address found" finds_the_device
  check "a device without a usable address is reported" warns_without_an_address
fi
finish
