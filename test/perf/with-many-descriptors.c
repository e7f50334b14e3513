// Runs a command with many descriptors allowed. Under valgrind a program can't raise its own limit.
#include <stdio.h>
#include <unistd.h>

#include "../descriptors.h"

int main(int count, char** arguments) {
  if (count > 1 && allow_many_descriptors() == 0) execvp(arguments[1], arguments + 1);
  perror(count > 1 ? arguments[1] : arguments[0]);
  return 127;
}
