// One call into XGrammar's compiler, guarded so that no constraint can harm the process.
#pragma once

#include <xgrammar/compiler.h>

#include "base/error.h"
#include "grammar/compiler.h"

namespace sapwood {

// Fails if any part of the constraint would not be enforced. After a failure, `compiler` may be in
// any state, and must not be used again.
Result<xgrammar::CompiledGrammar> compile_guarded(xgrammar::GrammarCompiler& compiler,
                                                  const Constraint& constraint,
                                                  const GrammarLimits& limits);

}  // namespace sapwood
