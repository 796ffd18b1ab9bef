#include "backend/cuda/recurrence.h"
