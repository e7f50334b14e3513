// Works through every provider, operation and size that the options name.
#pragma once

#include "plan.hpp"
#include "report.hpp"
#include "session.hpp"

namespace weft::perf {

/// Returns false if some workload couldn't run. It has then said why, and has run the others.
bool survey(const Options& options, Session& session, Report& report);

}  // namespace weft::perf
