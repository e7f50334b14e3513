// Address handles and multicast groups.
#pragma once

#include <infiniband/verbs.h>

namespace softnic {

struct Ah : ibv_ah {
  ibv_ah_attr route;
};

/// Links this process with all others that use multicast, so that each can see the others' groups.
/// It waits for them, so control() must not be held.
void meet_multicast_users();

}  // namespace softnic
