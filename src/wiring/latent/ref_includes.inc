#include "backend/ref/latent.h"
