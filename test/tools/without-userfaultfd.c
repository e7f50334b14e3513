// Runs a command as a container's seccomp profile would: with userfaultfd forbidden.
#include <stdio.h>
#include <unistd.h>

#include "../seccomp.h"

int main(int count, char** arguments) {
  if (count > 1 && deny_system_call(SYS_userfaultfd) == 0) execvp(arguments[1], arguments + 1);
  perror("without-userfaultfd");
  return 127;
}
