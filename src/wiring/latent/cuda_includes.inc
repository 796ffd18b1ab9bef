#include "backend/cuda/latent.h"
