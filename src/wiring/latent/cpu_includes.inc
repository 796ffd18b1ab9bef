#include "backend/cpu/latent.h"
