#include "backend/cpu/moe.h"
