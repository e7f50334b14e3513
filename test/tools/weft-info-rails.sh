#!/bin/bash
# The rails that weft-info shows for each of softnic's devices.
# shellcheck disable=SC2317 # check calls the functions.
# shellcheck source=test/tools/weft-info-checks.sh
source "$WEFT_SOURCE/test/tools/weft-info-checks.sh"
export WEFT_SOFTNIC_DEVICES=3

# shows PORT RAILS PER_PEER LEFT_OUT: devices are given by their numbers, and LEFT_OUT is a Python
# dictionary of the reasons.
shows() {
  "$info" --json | holds "[int(rail['name'][-1]) for rail in ports[$1]['rails']] == [$2] and
    ports[$1]['rails_per_peer'] == $3 and
    {int(port['name'][-1]): port['reason'] for port in ports[$1]['not_rails']} == $4"
}

WEFT_SOFTNIC_DEVICES=1 check "a lone port is its own only rail" shows 0 0 1 {}
check "a port's rails start with itself, and two serve a peer" shows 1 1,2,0 2 {}
WEFT_SOFTNIC_SPEED_1=25 check "a much slower port comes last" shows 0 0,2,1 2 {}
FI_WEFT_RAILS=8 check "no more serve a peer than there are" shows 0 0,1,2 3 {}
FI_WEFT_RAILS=1 check "one rail leaves the others out" \
  shows 0 0 1 '{1: "FI_WEFT_RAILS is 1", 2: "FI_WEFT_RAILS is 1"}'
FI_WEFT_RAILS=softnic0,softnic2 check "a list leaves out what it doesn't name" \
  shows 0 0,2 2 "{1: \"FI_WEFT_RAILS doesn't name it\"}"
FI_WEFT_IFACE=softnic0,softnic1 check "so does the list of interfaces" \
  shows 0 0,1 2 "{2: \"FI_WEFT_IFACE doesn't name it\"}"

down_port_has_no_part() {
  export WEFT_SOFTNIC_PORT_1=down
  shows 0 0,2 2 '{1: "the port is not active"}' && "$info" --json | holds 'ports[1]["rails"] is None'
}
check "a port that is down is no rail, and has none" down_port_has_no_part

text_says_the_same() {
  equal "  rails             softnic0, speed mbit 100000
                    softnic2, speed mbit 25000
  rails per peer    2
  not rails         softnic1, reason FI_WEFT_RAILS doesn't name it" \
    "$(WEFT_SOFTNIC_SPEED_2=25 FI_WEFT_RAILS=softnic0,softnic2 "$info" | grep -m 1 -A 3 '^  rails')"
}
check "the text says the same" text_says_the_same

check "warns of a wrong name in the list of rails" \
  diagnoses 0 warning 'FI_WEFT_RAILS names "ib9"' unset env FI_WEFT_RAILS=softnic1,ib9
finish
