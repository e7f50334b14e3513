// Filters on system calls. Each holds for good, in the calling thread and in whatever it starts.
// The functions return 0, or -1 with errno.
#pragma once

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static inline int filter_system_call(uint32_t number, uint32_t its_fate, uint32_t fate_of_others) {
  struct sock_filter rules[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, its_fate),
      BPF_STMT(BPF_RET | BPF_K, fate_of_others),
  };
  const struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0) return -1;
  return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter);
}

/// Makes this call fail with EPERM, as a container's profile does.
static inline int deny_system_call(uint32_t number) {
  return filter_system_call(number, SECCOMP_RET_ERRNO | EPERM, SECCOMP_RET_ALLOW);
}

/// Makes any other call kill the process.
static inline int allow_only_system_call(uint32_t number) {
  return filter_system_call(number, SECCOMP_RET_ALLOW, SECCOMP_RET_KILL_PROCESS);
}
