#!/bin/bash
# An ordinary user, who may pin 8 MiB, sends 1 GiB each way.
WEFT_TEST_FULL=1 exec "$WEFT_BUILD/test/api/lock_limit" 'a_message_larger_than_both_*'
