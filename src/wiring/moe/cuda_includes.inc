#include "backend/cuda/moe.h"
