// Usage: without-call [--kill] CALL COMMAND...
// Runs a command as a container's seccomp profile would: the call fails, or kills its caller.
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "../seccomp.h"

static const struct {
  const char* name;
  uint32_t number;
} kCalls[] = {
    {"memfd_create", SYS_memfd_create},
    {"process_vm_readv", SYS_process_vm_readv},
    {"sendmsg", SYS_sendmsg},
};

int main(int count, char** arguments) {
  const bool kills = count > 1 && strcmp(arguments[1], "--kill") == 0;
  const uint32_t fate = kills ? SECCOMP_RET_KILL_PROCESS : SECCOMP_RET_ERRNO | EPERM;
  char** rest = arguments + 1 + kills;
  errno = EINVAL;
  for (size_t i = 0; count > 2 + kills && i < sizeof kCalls / sizeof *kCalls; ++i) {
    if (strcmp(rest[0], kCalls[i].name) == 0 &&
        filter_system_call(kCalls[i].number, fate, SECCOMP_RET_ALLOW) == 0) {
      execvp(rest[1], rest + 1);
    }
  }
  perror("without-call");
  return 127;
}
