#include "backend/ref/moe.h"
