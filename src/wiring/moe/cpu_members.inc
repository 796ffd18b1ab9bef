  std::unique_ptr<ActivationOp> bind_activation(const Activation& activation) override {
    return make_activation(workers_, activation);
  }
  std::unique_ptr<RouteOp> bind_route(const RouteSpec& spec) override {
    return make_route(workers_, spec);
  }
  std::unique_ptr<ExpertsOp> bind_experts(const ExpertsSpec& spec) override {
    return make_experts(*this, workers_, spec);
  }
