// What joins a rank's GPU to those of the other ranks of its replica. It is made once, and serves
// each back end that the rank has in turn.
#pragma once

#include "ops/comm.h"

namespace sapwood {

class Backend;

class Link {
 public:
  virtual ~Link() = default;

  // The Comm whose calls go to this back end's queue, and which lives as long as that does.
  virtual Comm& bind(Backend& backend) = 0;
};

}  // namespace sapwood
