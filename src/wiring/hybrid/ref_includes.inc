#include "backend/ref/recurrence.h"
