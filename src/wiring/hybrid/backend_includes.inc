#include "ops/output_gate.h"
#include "ops/recurrence.h"
#include "ops/streams.h"
