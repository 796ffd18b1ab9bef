#include "ops/latent.h"
