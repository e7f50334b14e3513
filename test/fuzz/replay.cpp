// Runs a fuzz target over its corpus without libFuzzer: each input, each of its prefixes, and each
// input that differs from it in one bit. The corpus has the program's name, and an input a line.
#include <cerrno>
#include <cstring>
#include <string>
#include <vector>

#include "target.hpp"

namespace {

using Input = std::vector<uint8_t>;

void run_prefix(const Input& input, size_t size) {
  const Input exact(input.data(), input.data() + size);  // So that ASan sees a read past its end.
  LLVMFuzzerTestOneInput(exact.data(), exact.size());
}

void run_with_neighbours(Input input) {
  for (size_t size = 0; size <= input.size(); ++size) run_prefix(input, size);
  for (size_t bit = 0; bit < 8 * input.size(); ++bit) {
    input[bit / 8] ^= 1 << bit % 8;
    run_prefix(input, input.size());
    input[bit / 8] ^= 1 << bit % 8;
  }
}

Input from_hexadecimal(const char* line) {
  Input input;
  for (uint8_t byte = 0; sscanf(line, "%2hhx", &byte) == 1; line += 2) input.push_back(byte);
  require(strcmp(line, "\n") == 0, "a line of the corpus is pairs of hexadecimal digits");
  return input;
}

}  // namespace

int main() {
  const char* source = getenv("WEFT_SOURCE");
  require(source != nullptr, "WEFT_SOURCE names the source tree");
  const char* target = program_invocation_short_name;
  FILE* corpus = fopen((std::string(source) + "/test/fuzz/" + target + ".corpus").c_str(), "re");
  require(corpus != nullptr, "the corpus can be read");
  size_t count = 0;
  for (char line[1024]; fgets(line, sizeof line, corpus) != nullptr; ++count) {
    run_with_neighbours(from_hexadecimal(line));
  }
  fclose(corpus);
  require(count > 0, "the corpus has inputs");
  printf("ok - the %s parser keeps its promises around the %zu inputs of its corpus\n", target,
         count);
}
