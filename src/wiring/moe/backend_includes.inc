#include "ops/moe.h"
