#include "backend/cpu/recurrence.h"
