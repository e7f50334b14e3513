// The plug-in's entry point.
#include "base/log.hpp"

extern "C" [[gnu::visibility("default")]] fi_provider* fi_prov_ini() {
  weft::provider.fi_version = fi_version();
  return &weft::provider;
}
